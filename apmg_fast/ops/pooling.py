"""Temporal cosine pooling in time linear in the clip's length."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apmg_fast.ops.arguments import accumulator, dense, require_shape
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.record import Op, normal
from apmg_fast.ops.registration import operator
from apmg_fast.reference import pooling as reference

_MIN_NORM = 1e-8  # a shorter vector has no direction: its cosines are 0 and pass no gradient


class PoolSizes(NamedTuple):
    groups: int
    width: int


def _outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], *x.shape[2:]), x.new_empty(x.shape[:3], dtype=torch.float32)


def _gradient(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator("cosine_pool_backward", _gradient)
def _pool_backward(x: Tensor, logits: Tensor, grad_out: Tensor, variant: str) -> Tensor:
    grad_x = _gradient(x)
    if x.numel():
        kernels(variant).cosine_pool_gradient(*map(dense, (x, logits, grad_out)), grad_x, _MIN_NORM)
    return grad_x


def _save(ctx: Any, inputs: tuple[Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.variant = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, output[1])


def _backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor, None]:
    x, logits = ctx.saved_tensors
    return _pool_backward(x, logits, grad_out, ctx.variant), None


@operator("cosine_pool", _outputs, _save, _backward)
def _pool(x: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    out, logits = _outputs(x)
    if x.numel():
        kernels(variant).cosine_pool(dense(x), out, logits, _MIN_NORM)
    return out, logits


def frame_weights(x: Tensor) -> Tensor:
    """The weights of Eq. 10-12, in at least fp32: (B, T, G, C) -> (B, T, G)."""
    x = x.to(accumulator(x.dtype))
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    unit = x * norm.masked_fill(norm <= _MIN_NORM, torch.inf).reciprocal()
    return (unit * (unit.sum(1, keepdim=True) - unit)).sum(-1).softmax(1)


def _run(variant: str, sizes: PoolSizes, dtype: torch.dtype, x: Tensor) -> tuple[Tensor]:
    return ((frame_weights(x)[..., None] * x).sum(1).to(dtype) if variant == "torch" else _pool(x, variant)[0],)


def _inputs(sizes: PoolSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    clips = max(1, frames // 8)
    return [(normal(generator, clips, 8, *sizes) + normal(generator, clips, 1, *sizes)).requires_grad_()]


COSINE_POOL = Op("temporal_cosine_pool", PoolSizes(7, 768), lambda dtype: (dtype,), _inputs, _run)


def temporal_cosine_pool(x: Tensor, *, backend: str = "auto") -> Tensor:
    """Eq. 10-16: sum frames, weighted by a softmax of their summed cosine to the other frames.

    (B, T, G, C) -> (B, G, C) in the dtype of `x`. Each of the G tokens has its own weights.
    """
    require_shape("x", x, "B", "T", "G", "C")
    if x.shape[1] == 0:
        raise ValueError(f"x needs at least one frame, got shape {tuple(x.shape)}")
    if backend == "reference":
        return reference.temporal_cosine_pool(x)
    sizes = PoolSizes(x.shape[2], x.shape[3])
    return _run(choose(COSINE_POOL, backend, sizes, x.dtype, x), sizes, x.dtype, x)[0]
