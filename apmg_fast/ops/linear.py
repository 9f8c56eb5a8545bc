"""A 16-bit linear layer whose weight is rounded once a step, and gets its gradient unrounded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Weight(NamedTuple):
    master: Tensor  # gets the gradient, so that several uses add up in its dtype
    rounded: Tensor  # is multiplied

    @staticmethod
    def of(master: Tensor, dtype: torch.dtype) -> Weight:
        return Weight(master, master.detach().to(dtype))


def weight_gradient(grad_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """(..., out) and (..., in) -> (out, in)."""
    left, right = grad_out.flatten(0, -2).T, x.flatten(0, -2)
    if x.is_cuda and dtype == torch.float32 and not torch.compiler.is_compiling():
        return torch.mm(left, right, out_dtype=dtype)
    return (left @ right).to(dtype)


def column_sums(grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    # To sum into `dtype`, a CPU would copy all of it first.
    return grad_out.flatten(0, -2).sum(0, dtype=dtype if grad_out.is_cuda else None).to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor, rounded: Tensor, bias: Tensor | None) -> Tensor:
        ctx.dtype = master.dtype
        ctx.save_for_backward(x, rounded)
        return F.linear(x, rounded, None if bias is None else bias.to(x.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, rounded = ctx.saved_tensors
        for_x, for_weight, _, for_bias = ctx.needs_input_grad
        return (
            grad_out @ rounded if for_x else None,
            weight_gradient(grad_out, x, ctx.dtype) if for_weight else None,
            None,
            column_sums(grad_out, ctx.dtype) if for_bias else None,
        )


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled():
        return F.linear(x, weight.rounded, None if bias is None else bias.to(x.dtype))
    return _Linear.apply(x, weight.master, weight.rounded, bias)
