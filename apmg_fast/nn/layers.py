"""The one seam that changes how a vision transformer's blocks are computed."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils.checkpoint import checkpoint

from apmg_fast.nn.plain import alteration, block_refusal, drop_probability, is_standard
from apmg_fast.ops.add_norm import Branch, add_norm
from apmg_fast.ops.arguments import require_choice, without_autocast
from apmg_fast.ops.choice import is_exporting
from apmg_fast.ops.linear import Weight, linear
from apmg_fast.ops.mlp import mlp
from apmg_fast.ops.packed_attention import packed_attention
from apmg_fast.ops.record import HALVES

Model = TypeVar("Model", bound=nn.Module)

# A CPU takes about this many of the stream's values through all blocks at a time: 8 frames of ViT-B. Their
# activations then stay in the cache, and below the size for which the allocator asks the system for new pages.
_CPU_VALUES = 1_600_000


class _Layer(NamedTuple):
    """One call's weights for a block, with its layer scales folded in."""

    block: Any
    qkv: Weight
    out: Weight
    out_bias: Tensor
    up: Weight
    down: Weight
    down_bias: Tensor


def _scaled(layer: nn.Linear, scale: Any, dtype: torch.dtype) -> tuple[Weight, Tensor]:
    if type(scale) is nn.Identity:
        return Weight.of(layer.weight, dtype), layer.bias
    return Weight.of(layer.weight * scale.gamma[:, None], dtype), layer.bias * scale.gamma


def _layer(block: Any, dtype: torch.dtype) -> _Layer:
    qkv, up = Weight.of(block.attn.qkv.weight, dtype), Weight.of(block.mlp.fc1.weight, dtype)
    return _Layer(
        block, qkv, *_scaled(block.attn.proj, block.ls1, dtype), up, *_scaled(block.mlp.fc2, block.ls2, dtype)
    )


def _is_understood(block: Any) -> bool:
    if block_refusal(block) is not None or not is_standard(block):
        return False
    return type(block.mlp.act) is nn.GELU and block.mlp.act.approximate == "none" and block.attn.scale > 0


def _factors(drop_path: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """What drop path would multiply each frame by, from the same random numbers."""
    return drop_path(x.new_ones(x.shape[0], dtype=dtype)) if drop_probability(drop_path) else None


def _on_kept(compute: Any, x: Tensor, factors: Tensor | None) -> Tensor:
    """`compute(x)`, which a CPU leaves at zero for dropped frames. A GPU would have to wait to learn which they are."""
    if factors is None or not x.is_cpu or torch.compiler.is_compiling() or factors.all():
        return compute(x)
    kept = factors.nonzero()[:, 0]
    return torch.zeros_like(x).index_copy_(0, kept, compute(x.index_select(0, kept)))


def _step(
    layer: _Layer, first: Tensor | None, second: Tensor | None, backend: str, stream: Tensor, branch: Branch | None
) -> tuple[Tensor, Branch]:
    """One block. Its last branch is left for the next norm to add."""
    block, dtype = layer.block, layer.qkv.rounded.dtype

    def attend(x: Tensor) -> Tensor:
        qkv = linear(x, layer.qkv, block.attn.qkv.bias).unflatten(2, (3, block.attn.num_heads, -1))
        return linear(packed_attention(qkv, block.attn.scale, backend), layer.out)

    def widen(x: Tensor) -> Tensor:
        return mlp(x, layer.up, block.mlp.fc1.bias, layer.down, backend)

    with without_autocast(stream):
        stream, x = add_norm(stream, branch, block.norm1.weight, block.norm1.bias, block.norm1.eps, dtype, backend)
        branch = Branch(_on_kept(attend, x, first), layer.out_bias, first)
        stream, x = add_norm(stream, branch, block.norm2.weight, block.norm2.bias, block.norm2.eps, dtype, backend)
        return stream, Branch(_on_kept(widen, x, second), layer.down_bias, second)


def _through(blocks: list[Any], x: Tensor, dtype: torch.dtype, backend: str, checkpointing: bool) -> Tensor:
    layers = [_layer(block, dtype) for block in blocks]
    factors = [[_factors(drop, x, dtype) for drop in (block.drop_path1, block.drop_path2)] for block in blocks]
    # A compiler would have to fix the batch size to unroll the pieces.
    whole = not x.is_cpu or not has_static_value(x.shape[0])
    count = 1 if whole else -(-x.shape[0] // max(1, _CPU_VALUES // (x.shape[1] * x.shape[2])))
    pieces, start = [], 0
    for stream in x.chunk(count) if count > 1 else [x]:
        branch, frames = None, slice(start, start := start + stream.shape[0])
        for layer, pair in zip(layers, factors, strict=True):
            first, second = (None if factor is None else factor[frames] for factor in pair)
            if checkpointing:
                arguments = layer, first, second, backend, stream, branch
                stream, branch = checkpoint(_step, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                stream, branch = _step(layer, first, second, backend, stream, branch)
        assert branch is not None
        pieces.append(branch.added_to(stream))
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(x.dtype)


class FastBlocks(nn.Sequential):
    """timm Blocks with the same `state_dict` and, up to rounding, the same outputs and gradients.

    In fp32, and for blocks that have adapters, hooks or unusual parts, they run as they are.
    """

    def __init__(self, *blocks: Any, backend: str = "auto") -> None:
        super().__init__(*blocks)
        require_choice("backend", backend, ("auto", "reference", "torch", "triton"))
        self.backend = backend

    def forward(self, x: Tensor, checkpointing: bool = False) -> Tensor:
        """(n, L, C) -> (n, L, C). With `checkpointing`, each block's activations are computed again when needed."""
        kind = x.device.type
        dtype = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype
        )
        fast = self.backend != "reference" and dtype in HALVES and not is_exporting()
        checkpointing = checkpointing and torch.is_grad_enabled()
        run: list[Any] = []
        for block in self:
            if fast and _is_understood(block):
                run.append(block)
                continue
            x, run = _through(run, x, dtype, self.backend, checkpointing) if run else x, []
            x = checkpoint(block, x, use_reentrant=False) if checkpointing else block(x)
        return _through(run, x, dtype, self.backend, checkpointing) if run else x


def accelerate(vit: Model, backend: str = "auto") -> Model:
    """Make `vit.blocks` a `FastBlocks`, in place. `vit` is a timm VisionTransformer, or any module with such blocks."""
    blocks = getattr(vit, "blocks", None)
    if type(blocks) not in (nn.Sequential, FastBlocks):
        raise ValueError(f"accelerate needs a model whose `blocks` is an nn.Sequential, not {type(blocks).__name__}")
    assert isinstance(blocks, nn.Sequential)
    if reason := alteration(blocks):
        raise ValueError(f"`blocks` {reason}, which would be lost; accelerate the model first")
    fast = FastBlocks(OrderedDict(blocks._modules), backend=backend)
    fast.training = blocks.training
    vit.blocks = fast
    return vit
