"""A transformer's GELU MLP. It keeps only the hidden layer's input, and activates that again in the backward pass."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import dense
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.linear import Weight, column_sums, weight_gradient
from apmg_fast.ops.record import HALVES, Op, normal
from apmg_fast.ops.registration import operator

_QUICK = 1.702  # CLIP's QuickGELU is x * sigmoid(1.702 x)


class MLPSizes(NamedTuple):
    width: int
    hidden: int
    quick: bool


def _outputs(x: Tensor, up: Tensor, bias: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, keep, _ = rest
    return x.new_empty(x.shape[0], down.shape[0]), x.new_empty(x.shape[0] if keep else 0, up.shape[0])


def _gradients(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(hidden), torch.empty_like(hidden), hidden.new_empty(hidden.shape[1], dtype=torch.float32)


@operator("gelu_backward", _gradients)
def _gelu_backward(
    hidden: Tensor, grad_out: Tensor, down: Tensor, quick: bool, variant: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The activations; and the gradients of the hidden layer's input and of its bias."""
    if variant == "torch" or not hidden.numel():
        grad_hidden = grad_out @ down
        if quick:
            scaled = hidden * _QUICK
            torch.ops.aten.silu_backward(grad_hidden, scaled, grad_input=grad_hidden)
            active = scaled.sigmoid_().mul_(hidden)
        else:
            torch.ops.aten.gelu_backward(grad_hidden, hidden, grad_input=grad_hidden)
            active = F.gelu(hidden)
        return active, grad_hidden, column_sums(grad_hidden, torch.float32)
    active, grad_hidden, grad_bias = _gradients(hidden)
    shares = grad_bias.new_zeros((hidden.shape[0] + 63) // 64, hidden.shape[1])
    kernels(variant).gelu_gradient(*map(dense, (grad_out, down, hidden)), active, grad_hidden, shares, quick)
    return active, grad_hidden, torch.sum(shares, 0, out=grad_bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, master, _, _, up, down, ctx.quick, _, ctx.variant = inputs
    ctx.dtype = master.dtype
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, output[1], up, down)


def _backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, hidden, up, down = ctx.saved_tensors
    active, grad_hidden, grad_bias = _gelu_backward(hidden, grad_out, down, ctx.quick, ctx.variant)
    grad_down = weight_gradient(grad_out, active, ctx.dtype) if ctx.needs_input_grad[3] else None
    grad_up = weight_gradient(grad_hidden, x, ctx.dtype) if ctx.needs_input_grad[1] else None
    return grad_hidden @ up, grad_up, grad_bias, grad_down, None, None, None, None, None


@operator("mlp", _outputs, _save, _backward)
def _mlp(
    x: Tensor, up_master: Tensor, bias: Tensor, down_master: Tensor, up: Tensor, down: Tensor,
    quick: bool, keep: bool, variant: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if variant == "torch" or not x.numel():
        hidden = F.linear(x, up, bias.to(x.dtype))
        if quick:
            active = (hidden * _QUICK).sigmoid_().mul_(hidden)
        else:
            active = F.gelu(hidden) if keep else torch.ops.aten.gelu_(hidden)
    else:
        active = x.new_empty(x.shape[0], up.shape[0])
        hidden = torch.empty_like(active) if keep else active
        kernels(variant).linear_gelu(*map(dense, (x, up, bias)), hidden if keep else None, active, quick)
    return F.linear(active, down), hidden if keep else hidden.new_empty(0, up.shape[0])


def _run(
    variant: str,
    sizes: MLPSizes,
    dtype: torch.dtype,
    x: Tensor,
    up: Tensor,
    bias: Tensor,
    down: Tensor,
    *rounded: Tensor,
) -> tuple[Tensor]:
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, up, bias, down))
    rounded_up, rounded_down = rounded or (up.detach().to(dtype), down.detach().to(dtype))
    out = _mlp(x.flatten(0, -2), up, bias, down, rounded_up, rounded_down, sizes.quick, keep, variant)[0]
    return (out.view(*x.shape[:-1], down.shape[0]),)


def _inputs(sizes: MLPSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    width, hidden, _ = sizes
    up, down = normal(generator, hidden, width) * width**-0.5, normal(generator, width, hidden) * hidden**-0.5
    return [t.requires_grad_() for t in (normal(generator, frames, 257, width), up, normal(generator, hidden), down)]


MLP = Op("mlp", MLPSizes(768, 3072, quick=False), lambda dtype: (dtype, *[torch.float32] * 3), _inputs, _run, HALVES)


def mlp(x: Tensor, up: Weight, bias: Tensor, down: Weight, backend: str, quick: bool = False) -> Tensor:
    """GELU(x @ up^T + bias) @ down^T, or with `quick` CLIP's QuickGELU. Autocast must be off."""
    sizes, tensors = MLPSizes(x.shape[-1], bias.shape[0], quick), (x, up.master, bias, down.master)
    return _run(choose(MLP, backend, sizes, x.dtype, *tensors), sizes, x.dtype, *tensors, up.rounded, down.rounded)[0]
