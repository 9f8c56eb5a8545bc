"""A transformer's residual sum and the layer norm after it, on a 16-bit stream."""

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

# The small gradients are summed in this many fixed shares, so that they repeat bit for bit. An H100 runs all at once.
_SHARES = 528


class NormSizes(NamedTuple):
    width: int


class Branch(NamedTuple):
    """What a layer adds to the stream: (values + bias) * factors."""

    values: Tensor  # (n, L, C)
    bias: Tensor  # (C,)
    factors: Tensor | None  # (n,), from drop path

    def added_to(self, stream: Tensor) -> Tensor:
        values = self.values + self.bias.to(self.values.dtype)
        return stream + values if self.factors is None else torch.addcmul(stream, values, self.factors[:, None, None])


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else dense(tensor) for tensor in tensors]


def _outputs(stream: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, _, _ = rest
    return stream.new_empty(stream.shape, dtype=dtype), stream.new_empty(stream.shape, dtype=dtype)


def _gradients(summed: Tensor, factors: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, stream_dtype, _, _ = rest
    grad_branch = summed.new_empty(0 if factors is None else summed.shape)
    return (
        summed.new_empty(summed.shape, dtype=stream_dtype),
        grad_branch,
        summed.new_empty(3, summed.shape[2], dtype=torch.float32),
    )


@operator("add_norm_backward", _gradients)
def _add_norm_backward(
    summed: Tensor,
    factors: Tensor | None,
    gain: Tensor,
    grad_summed: Tensor,
    grad_out: Tensor,
    stream_dtype: torch.dtype,
    eps: float,
    variant: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_stream, grad_branch, totals = _gradients(summed, factors, stream_dtype, eps, variant)
    shares = totals.new_empty(min(_SHARES, summed.shape[0] * 8), *totals.shape)
    if summed.numel():
        inputs = _dense(summed, factors, gain, grad_summed, grad_out)
        kernels(variant).add_norm_gradient(*inputs, grad_stream, None if factors is None else grad_branch, shares, eps)
    return grad_stream, grad_branch, torch.sum(shares, 0, out=totals)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    stream, values, _, factors, gain, _, _, eps, variant = inputs
    ctx.options, ctx.has_branch = (stream.dtype, eps, variant), values is not None
    ctx.save_for_backward(output[0], factors, gain)


def _backward(ctx: Any, grad_summed: Tensor, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    summed, factors, gain = ctx.saved_tensors
    grad_stream, grad_branch, totals = _add_norm_backward(summed, factors, gain, grad_summed, grad_out, *ctx.options)
    grad_bias, grad_gain, grad_shift = totals.unbind()
    for_branch = (grad_stream if factors is None else grad_branch, grad_bias) if ctx.has_branch else (None, None)
    return grad_stream, *for_branch, None, grad_gain, grad_shift, None, None, None


@operator("add_norm", _outputs, _save, _backward)
def _add_norm(
    stream: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    factors: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    dtype: torch.dtype,
    eps: float,
    variant: str,
) -> tuple[Tensor, Tensor]:
    summed, out = _outputs(stream, dtype, eps, variant)
    if out.numel():
        kernels(variant).add_norm(*_dense(stream, values, bias, factors, gain, shift), summed, out, eps)
    return summed, out


class _CPUNorm(torch.autograd.Function):
    """On 16-bit input, a CPU's layer norm would sum its weights' gradients in 16 bits too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        out, mean, scale = torch.native_layer_norm(x, gain.shape, gain, shift, eps)
        ctx.save_for_backward(x, mean, scale, gain, shift)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale, gain, shift = ctx.saved_tensors
        arguments = grad_out.float(), x.float(), gain.shape, mean, scale, gain, shift, [True] * 3
        grad_x, grad_gain, grad_shift = torch.ops.aten.native_layer_norm_backward(*arguments)
        return grad_x.to(x.dtype), grad_gain, grad_shift, None


def _run(
    variant: str,
    sizes: NormSizes,
    dtype: torch.dtype,
    stream: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    factors: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    if variant != "torch":
        return _add_norm(stream, values, bias, factors, gain, shift, dtype, eps, variant)
    summed = (stream if values is None or bias is None else Branch(values, bias, factors).added_to(stream)).to(dtype)
    if summed.is_cpu and torch.is_grad_enabled():
        return summed, _CPUNorm.apply(summed, gain.float(), shift.float(), eps)
    weights = (gain, shift) if summed.is_cpu else (gain.to(dtype), shift.to(dtype))  # a GPU takes no wider ones
    return summed, F.layer_norm(summed, sizes, *weights, eps)


def _inputs(sizes: NormSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    stream, values = (normal(generator, frames, 257, sizes.width).add_(1).requires_grad_() for _ in range(2))
    bias, gain, shift = (normal(generator, sizes.width).requires_grad_() for _ in range(3))
    return [stream, values, bias, normal(generator, frames), gain, shift]


ADD_NORM = Op(
    "add_norm",
    NormSizes(768),
    lambda dtype: (dtype, dtype, torch.float32, dtype, torch.float32, torch.float32),
    _inputs,
    _run,
    HALVES,
)


def add_norm(
    stream: Tensor, branch: Branch | None, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    """`stream` (n, L, C) with `branch` added, and its layer norm, both in `dtype`. Autocast must be off."""
    values, bias, factors = (None, None, None) if branch is None else branch
    sizes, tensors = NormSizes(stream.shape[2]), (stream, values, bias, factors, gain, shift)
    return _run(choose(ADD_NORM, backend, sizes, dtype, *tensors), sizes, dtype, *tensors, eps)
