"""Self-attention on the output of a qkv projection, as it lies."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import dense
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.record import HALVES, Op, normal
from apmg_fast.ops.registration import operator

# The library's bf16 attention is written for AMX. Without it, it takes 2.5 times as long as two products and a softmax.
_HAS_AMX = torch.cpu._is_amx_tile_supported()


class SelfAttentionSizes(NamedTuple):
    length: int
    heads: int
    head_width: int


def _outputs(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    frames, length, _three, heads, width = qkv.shape
    logs = qkv.new_empty(frames, heads, (length + 15) // 16 * 16, dtype=torch.float32)
    return qkv.new_empty(frames, length, heads * width), logs


def _gradient(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape)


@operator("packed_attention_backward", _gradient)
def _attend_backward(qkv: Tensor, out: Tensor, logs: Tensor, grad_out: Tensor, scale: float, variant: str) -> Tensor:
    grad_qkv = _gradient(qkv)
    if qkv.numel():
        arguments = (*map(dense, (qkv, out, logs, grad_out)), logs.new_empty(logs.shape), grad_qkv, scale)
        kernels(variant).query_gradient(*arguments)
        kernels(variant).key_gradient(*arguments)
    return grad_qkv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, *ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(qkv, *output)


def _backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    qkv, out, logs = ctx.saved_tensors
    return _attend_backward(qkv, out, logs, grad_out, *ctx.options), None, None


@operator("packed_attention", _outputs, _save, _backward)
def _attend(qkv: Tensor, scale: float, variant: str) -> tuple[Tensor, Tensor]:
    out, logs = _outputs(qkv)
    if out.numel():
        kernels(variant).packed_attention(dense(qkv), out, logs, scale)
    return out, logs


def _by_library(qkv: Tensor, scale: float) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(2)


def _heads(qkv: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scaled queries, keys, values and the attention's weights, each (n, heads, L, ...)."""
    query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous().unbind()
    query = query * scale
    return query, key, value, (query @ key.mT).softmax(-1)


def _on_cpu(qkv: Tensor, scale: float) -> Tensor:
    if qkv.dtype != torch.bfloat16 or _HAS_AMX:
        return _by_library(qkv, scale)
    *_, value, weights = _heads(qkv, scale)
    return (weights @ value).transpose(1, 2).flatten(2)


class _Recomputed(torch.autograd.Function):
    """On a CPU in bf16, the library's backward pass is slower than plain products and a softmax computed again."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(qkv)
        return _on_cpu(qkv, scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (qkv,) = ctx.saved_tensors
        query, key, value, weights = _heads(qkv, ctx.scale)
        grad = grad_out.unflatten(2, qkv.shape[3:]).transpose(1, 2).contiguous()
        grad_dots = torch._softmax_backward_data(grad @ value.mT, weights, -1, weights.dtype)
        parts = (grad_dots @ key).mul_(ctx.scale), grad_dots.mT @ query, weights.mT @ grad
        return torch.stack([part.transpose(1, 2) for part in parts], dim=2), None


def _run(
    variant: str, sizes: SelfAttentionSizes, dtype: torch.dtype, qkv: Tensor, scale: float = 0.125
) -> tuple[Tensor]:
    if variant != "torch":
        return (_attend(qkv, scale, variant)[0],)
    if not qkv.is_cpu:
        return (_by_library(qkv, scale),)
    return (_Recomputed.apply(qkv, scale) if qkv.requires_grad else _on_cpu(qkv, scale),)


def _inputs(sizes: SelfAttentionSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    return [normal(generator, frames, sizes.length, 3, sizes.heads, sizes.head_width).requires_grad_()]


PACKED_ATTENTION = Op(
    "packed_attention", SelfAttentionSizes(257, 12, 64), lambda dtype: (dtype,), _inputs, _run, HALVES
)


def packed_attention(qkv: Tensor, scale: float, backend: str) -> Tensor:
    """(n, L, 3, heads, D) -> (n, L, heads * D). `scale` is positive, and autocast must be off."""
    sizes = SelfAttentionSizes(qkv.shape[1], qkv.shape[3], qkv.shape[4])
    return _run(choose(PACKED_ATTENTION, backend, sizes, qkv.dtype, qkv), sizes, qkv.dtype, qkv, scale)[0]
