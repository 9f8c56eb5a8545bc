"""Temporal cosine pooling in time linear in the clip's length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apmg_fast.ops.arguments import dense, require_shape
from apmg_fast.ops.backends import choose, kernels
from apmg_fast.reference import pooling as reference


def _outputs(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], *x.shape[2:]), x.new_empty(x.shape[:3], dtype=torch.float32)


@torch.library.custom_op("apmg_fast::cosine_pool", mutates_args=())
def pool_op(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    out, logits = _outputs(x, backend)
    if x.numel():
        kernels(backend).cosine_pool(dense(x), out, logits, reference.MIN_NORM)
    return out, logits


def _gradient(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("apmg_fast::cosine_pool_backward", mutates_args=())
def pool_backward_op(x: Tensor, logits: Tensor, grad_out: Tensor, backend: str) -> Tensor:
    grad_x = _gradient(x)
    if x.numel():
        kernels(backend).cosine_pool_gradient(*map(dense, (x, logits, grad_out)), grad_x, reference.MIN_NORM)
    return grad_x


def _save(ctx: Any, inputs: tuple[Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, output[1])


def _backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return pool_backward_op(*ctx.saved_tensors, grad_out, ctx.backend), None


pool_op.register_fake(_outputs)
pool_op.register_autograd(_backward, setup_context=_save)
pool_backward_op.register_fake(_gradient)


def frame_weights(x: Tensor) -> Tensor:
    """The weights of Eq. 10-12, in at least fp32: (B, T, G, C) -> (B, T, G)."""
    unit = reference.directions(x)
    return (unit * (unit.sum(1, keepdim=True) - unit)).sum(-1).softmax(1)


def temporal_cosine_pool(x: Tensor, *, backend: str = "auto") -> Tensor:
    """Eq. 10-16: sum frames, weighted by a softmax of their summed cosine to the other frames.

    (B, T, G, C) -> (B, G, C) in the dtype of `x`. Each of the G tokens has its own weights.
    """
    require_shape("x", x, "B", "T", "G", "C")
    if x.shape[1] == 0:
        raise ValueError(f"x needs at least one frame, got shape {tuple(x.shape)}")
    backend = choose(backend, "temporal_cosine_pool", x.device, x.dtype, x.shape[3])
    if backend == "reference":
        return reference.temporal_cosine_pool(x)
    if backend == "torch":
        return (frame_weights(x)[..., None] * x).sum(1).to(x.dtype)
    return pool_op(x, backend)[0]
