"""The multi-granularity head, against the blocks run in full."""

import pytest
import torch
from timm.layers import RmsNorm, SwiGLU
from timm.models.vision_transformer import Block, ResPostBlock
from torch.nn.modules.module import register_module_forward_hook

from apmg_fast import nn, ops
from tests.harness.alterations import ALTERATIONS, mix_tokens, perturbed, results
from tests.harness.oracle import DEVICE, assert_accurate, dtypes


def blocks(count=3, depth=1, **options):
    branches = [perturbed(torch.nn.Sequential(*(Block(64, 4, **options) for _ in range(depth)))) for _ in range(count)]
    return [branch if depth > 1 else branch[0] for branch in branches]


@pytest.mark.parametrize(
    "options",
    [
        {"qkv_bias": True},
        {"qkv_bias": False, "proj_bias": False},
        {"qkv_bias": True, "init_values": 0.5, "drop_path": 0.4},
        {"qkv_bias": True, "scale_attn_norm": True},
        {"qkv_bias": True, "depth": 2},
        {"qkv_bias": True, "drop_path": 0.4},
        {"qkv_bias": True, "mlp_layer": SwiGLU},
    ],
    ids=str,
)
def test_head_is_exact(options):
    branches, tokens = blocks(**options), torch.randn(3, 17, 64, dtype=torch.float64, device=DEVICE)
    fast, literal = (
        nn.MultiGranularityHead(branches, 4, backend=name).double().to(DEVICE) for name in ("torch", "reference")
    )
    assert fast(tokens).shape == (3, 7, 64)
    torch.testing.assert_close(results(fast, tokens), results(literal, tokens), rtol=1e-9, atol=1e-10)


@dtypes
def test_head_on_each_backend(backend, dtype):
    branches, tokens = blocks(qkv_bias=True), torch.randn(4, 33, 64, device=DEVICE)
    fast, literal = (nn.MultiGranularityHead(branches, 4, backend=name).to(DEVICE) for name in (backend, "reference"))
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        got, plain = results(fast, tokens), results(literal, tokens)
    exact = results(literal.double(), tokens.double())
    for name, *tensors in zip(["output", "tokens", *dict(fast.named_parameters())], got, exact, plain, strict=True):
        assert_accurate(name, *tensors, dtype)


def test_head_takes_an_empty_batch():
    assert nn.MultiGranularityHead(blocks(), 4)(torch.zeros(0, 17, 64)).shape == (0, 7, 64)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: Block(64, 4, qk_norm=True), "qk_norm"),
        (lambda: Block(64, 4, attn_drop=0.1), "attention dropout"),
        (lambda: Block(64, 4, norm_layer=RmsNorm), "not a LayerNorm"),
        (lambda: ResPostBlock(64, 4), "pre-norm"),
    ],
)
def test_auto_runs_unusual_blocks_in_full_and_named_backends_refuse_them(block, reason):
    with pytest.raises(ValueError, match=reason):
        nn.MultiGranularityHead([block()], 4, (1,), "torch")
    branches, tokens = [block(), Block(64, 4)], torch.randn(2, 9, 64, dtype=torch.float64)
    fast, literal = (nn.MultiGranularityHead(branches, 4, (2, 1), name).double() for name in ("auto", "reference"))
    torch.testing.assert_close(results(fast, tokens), results(literal, tokens))


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_a_block_that_is_altered_later_gives_the_references_result_or_a_refusal(alteration):
    branches, tokens = blocks(qkv_bias=True), torch.randn(3, 17, 64, device=DEVICE)
    auto, named, literal = (
        nn.MultiGranularityHead(branches, 4, backend=name).to(DEVICE) for name in ("auto", "torch", "reference")
    )
    before = auto(tokens)
    ALTERATIONS[alteration](branches[1])
    assert not torch.allclose(literal(tokens), before, atol=0.1)
    torch.testing.assert_close(results(auto, tokens), results(literal, tokens), rtol=1e-3, atol=1e-3)
    with pytest.raises(ops.BackendError, match=r"blocks\[1\] needs backend='auto'"):
        named(tokens)


@pytest.mark.filterwarnings("ignore")
def test_quantised_layers_hooks_on_a_branch_and_global_hooks_count():
    branches, tokens = blocks(depth=2, qkv_bias=True), torch.randn(3, 17, 64)
    auto, literal = (nn.MultiGranularityHead(branches, 4, backend=name).eval() for name in ("auto", "reference"))
    with branches[0].register_forward_hook(mix_tokens):
        torch.testing.assert_close(auto(tokens), literal(tokens), rtol=1e-4, atol=1e-4)
    with register_module_forward_hook(lambda module, _, out: 2 * out if type(module) is torch.nn.Linear else out):
        torch.testing.assert_close(auto(tokens), literal(tokens))
    auto, literal = (torch.ao.quantization.quantize_dynamic(head, {torch.nn.Linear}) for head in (auto, literal))
    torch.testing.assert_close(auto(tokens), literal(tokens))


def test_attention_maps_follow_an_adapter():
    head, tokens = nn.MultiGranularityHead(blocks(qkv_bias=True), 4), torch.randn(2, 17, 64)
    before = head.attention(tokens)
    ALTERATIONS["qkv-adapter"](head.blocks[0])
    assert not torch.allclose(head.attention(tokens), before, atol=1e-3)
    for parameter in head.blocks[0].attn.qkv.update.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(head.attention(tokens), before)


def test_head_refuses_stripes_that_cut_a_row():
    with pytest.raises(ValueError, match=r"cut a row.*\[1, 2, 3, 6\]"):
        nn.MultiGranularityHead(blocks(), rows=6)
