"""The one seam that changes how a vision transformer's blocks are computed."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils.checkpoint import checkpoint

from apmg_fast.nn.plain import alteration, block_refusal, drop_probability, is_standard
from apmg_fast.ops import int8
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
    dtype: torch.dtype
    qkv: Weight | int8.Rounded
    out: Weight | int8.Rounded
    out_bias: Tensor
    up: Weight | int8.Rounded
    down: Weight | int8.Rounded
    down_bias: Tensor


def _is_rounded(layer: nn.Module) -> bool:
    return "levels" in layer._buffers


def _weight(layer: Any, dtype: torch.dtype, gamma: Tensor | None = None) -> Weight | int8.Rounded:
    if _is_rounded(layer):
        return int8.Rounded(layer.levels, layer.steps if gamma is None else layer.steps * gamma)
    return Weight.of(layer.weight if gamma is None else layer.weight * gamma[:, None], dtype)


def _scaled(layer: nn.Linear, scale: Any, dtype: torch.dtype) -> tuple[Weight | int8.Rounded, Tensor]:
    if type(scale) is nn.Identity:
        return _weight(layer, dtype), layer.bias
    return _weight(layer, dtype, scale.gamma), layer.bias * scale.gamma


def _layer(block: Any, dtype: torch.dtype) -> _Layer:
    out, down = _scaled(block.attn.proj, block.ls1, dtype), _scaled(block.mlp.fc2, block.ls2, dtype)
    return _Layer(block, dtype, _weight(block.attn.qkv, dtype), *out, _weight(block.mlp.fc1, dtype), *down)


def _is_plain(block: Any) -> bool:
    return block_refusal(block) is None and is_standard(block) and block.attn.scale > 0


def _has_gelu(block: Any) -> bool:
    return type(block.mlp.act) is nn.GELU and block.mlp.act.approximate == "none"


def _has_quick_gelu(block: Any) -> bool:
    from timm.layers.activations import QuickGELU

    return type(block.mlp.act) is QuickGELU


def _is_understood(block: Any) -> bool:
    return _is_plain(block) and (_has_gelu(block) or _has_quick_gelu(block) or _is_rounded(block.mlp.fc1))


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
    block, dtype = layer.block, layer.dtype

    def project(x: Tensor, weight: Weight | int8.Rounded, bias: Tensor | None = None) -> Tensor:
        return linear(x, weight, bias) if isinstance(weight, Weight) else int8.linear(x, weight, bias, backend)

    def attend(x: Tensor) -> Tensor:
        qkv = project(x, layer.qkv, block.attn.qkv.bias).unflatten(2, (3, block.attn.num_heads, -1))
        return project(packed_attention(qkv, block.attn.scale, backend), layer.out)

    def widen(x: Tensor) -> Tensor:
        if isinstance(layer.up, Weight):
            assert isinstance(layer.down, Weight)
            return mlp(x, layer.up, block.mlp.fc1.bias, layer.down, backend, _has_quick_gelu(block))
        hidden = int8.linear(x, layer.up, block.mlp.fc1.bias, backend, gelu=_has_gelu(block))
        return project(hidden if _has_gelu(block) else block.mlp.act(hidden), layer.down)

    with without_autocast(stream):
        stream, x = add_norm(stream, branch, block.norm1.weight, block.norm1.bias, block.norm1.eps, dtype, backend)
        branch = Branch(_on_kept(attend, x, first), layer.out_bias, first)
        stream, x = add_norm(stream, branch, block.norm2.weight, block.norm2.bias, block.norm2.eps, dtype, backend)
        return stream, Branch(_on_kept(widen, x, second), layer.down_bias, second)


def _pieces(x: Tensor, values: int) -> Sequence[Tensor]:
    # A compiler would have to fix the batch size to unroll them.
    if not x.is_cpu or not has_static_value(x.shape[0]):
        return [x]
    count = -(-x.shape[0] // max(1, values // (x.shape[1] * x.shape[2])))
    return x.chunk(count) if count > 1 else [x]


def _through(blocks: list[Any], x: Tensor, dtype: torch.dtype, backend: str, checkpointing: bool) -> Tensor:
    layers = [_layer(block, dtype) for block in blocks]
    factors = [[_factors(drop, x, dtype) for drop in (block.drop_path1, block.drop_path2)] for block in blocks]
    pieces, start = [], 0
    widens = isinstance(layers[0].up, int8.Rounded)  # to fp32, to round its inputs
    for stream in _pieces(x, _CPU_VALUES // 2 if widens else _CPU_VALUES):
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


@torch.no_grad()
def _round_weights(blocks: Any, _: Any = None) -> None:
    for block in filter(_is_plain, blocks):
        layers = block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2
        if all(layer.in_features % int8.GROUP == 0 for layer in layers):
            for layer in layers:
                for name, tensor in int8.rounded(layer.weight)._asdict().items():
                    layer.register_buffer(name, tensor, persistent=False)


class FastBlocks(nn.Sequential):
    """timm Blocks with the same `state_dict` and, up to rounding, the same outputs and gradients.

    Blocks with adapters, hooks or unusual parts run as they are. So do all in fp32, except in a CPU's eager inference.
    """

    def __init__(self, *blocks: Any, backend: str = "auto") -> None:
        super().__init__(*blocks)
        require_choice("backend", backend, ("auto", "reference", "torch", "triton"))
        self.backend, self.int8 = backend, False

    def use_int8(self) -> None:
        """From now on multiply in 8-bit integers, which pass no gradient. The `state_dict` stays as it is."""
        _round_weights(self)
        if not any(map(_is_rounded, self.modules())):
            raise ValueError("int8 needs a shared layer that is a standard timm block with no adapters or hooks")
        self.register_load_state_dict_post_hook(_round_weights)
        self.backend, self.int8 = "torch" if self.backend == "reference" else self.backend, True

    def forward(self, x: Tensor, checkpointing: bool = False) -> Tensor:
        """(n, L, C) -> (n, L, C). With `checkpointing`, each block's activations are computed again when needed."""
        kind = x.device.type
        dtype = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype
        )
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        gains = dtype in HALVES or (dtype == torch.float32 and x.is_cpu and not (torch.is_grad_enabled() or traced))
        fast = self.int8 or (self.backend != "reference" and gains and not is_exporting())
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
