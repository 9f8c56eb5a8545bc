"""Products of 8-bit integers, for inference. Each token has its own step, whatever else is in its batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from apmg_fast.ops.arguments import dense
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.constants import constant
from apmg_fast.ops.record import HALVES, Op, normal
from apmg_fast.ops.registration import operator

GROUP = 16  # channels that are rotated together
LEAST = 1e-20  # so that a row of zeros has a step
_ROUNDER = 1.5 * 2**23  # added to a small fp32 number, it leaves the nearest integer in the lowest bits

_packed = WeakIdKeyDictionary()


class Rounded(NamedTuple):
    levels: Tensor  # int8, (out, in)
    steps: Tensor  # (out,)


class Packed(NamedTuple):
    levels: Tensor
    zeros: Tensor  # the level that stands for 0, for each output


class Int8Sizes(NamedTuple):
    width: int
    outputs: int
    gelu: bool


@constant
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthogonal, and its rows sum to 1, so that a group's mean does not gather in one channel."""
    signs = [[-1 if (i % 4 == j % 4) != (i // 4 == j // 4) else 1 for j in range(GROUP)] for i in range(GROUP)]
    return torch.tensor([[sign / 4 for sign in row] for row in signs], dtype=dtype, device=device)


def rotated(x: Tensor) -> Tensor:
    """(rows, width), with each outlier spread over its group. On both sides of a product, it cancels."""
    return (x.reshape(-1, GROUP) @ _hadamard(x.dtype, x.device)).view(x.shape)


def weight_steps(weight: Tensor) -> Tensor:
    """One for each output. A CPU without VNNI adds the products of two neighbouring input channels in 16 bits, where
    they would saturate. So the steps keep those pairs' sums within 8 bits too, which costs less than 7-bit weights."""
    pairs = weight.unflatten(1, (-1, 2)).sum(2)
    return torch.maximum(weight.abs().flatten(1).amax(1), pairs.abs().flatten(1).amax(1)).clamp_min(LEAST) / 127


def rounded(weight: Tensor) -> Rounded:
    weight = rotated(weight.float())
    steps = weight_steps(weight)
    return Rounded((weight / steps[:, None]).round_().to(torch.int8), steps)


def packed(levels: Tensor, pack: Callable[[], Tensor]) -> Packed:
    """oneDNN's layout can be neither copied nor saved, so it is kept here for as long as `levels` lives."""
    if levels not in _packed:
        _packed[levels] = Packed(pack(), torch.zeros(len(levels), dtype=torch.int64))
    return _packed[levels]


def as_bytes(x: Tensor, zero: int) -> Tensor:
    """round(x) + zero as uint8, in two passes that overwrite `x`."""
    return x.add_(_ROUNDER + zero).view(torch.int32).to(torch.uint8)


def _product(x: Tensor, levels: Tensor, steps: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """round(x) @ (levels * steps)^T. It overwrites `x`, which is fp32."""
    if x.is_cuda:
        rows = F.pad(x.round_().to(torch.int8), (0, 0, 0, max(0, 17 - len(x))))  # the fewest that PyTorch takes
        return torch._int_mm(rows, levels.T)[: len(x)] * steps
    # Without VNNI, a CPU's `_int_mm` is slower than fp32.
    weights = packed(levels, lambda: torch.ops.onednn.qlinear_prepack(levels, None))
    return torch.ops.onednn.qlinear_pointwise(
        as_bytes(x, 128), 1.0, 128, weights.levels, steps, weights.zeros, None, 1.0, 0, dtype, "none", [], ""
    )


def _output(x: Tensor, levels: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], levels.shape[0])


@operator("int8_product", _output)
def _traced_product(x: Tensor, levels: Tensor, steps: Tensor) -> Tensor:
    return _product(x.clone(), levels, steps)


@operator("int8_linear", _output)
def _linear(x: Tensor, levels: Tensor, steps: Tensor, bias: Tensor | None, gelu: bool, variant: str) -> Tensor:
    out = _output(x, levels)
    if out.numel():
        rows, own = levels.new_empty(x.shape), steps.new_empty(x.shape[0])
        kernels(variant).round_tokens(dense(x), rows, own)
        weights = dense(levels), dense(steps), None if bias is None else dense(bias)
        kernels(variant).int8_product(rows, own, *weights, out, gelu)
    return out


def _run(
    variant: str, sizes: Int8Sizes, dtype: torch.dtype, x: Tensor, levels: Tensor, steps: Tensor, bias: Tensor | None
) -> tuple[Tensor]:
    if variant != "torch":
        return (_linear(x, levels, steps, bias, sizes.gelu, variant),)
    traced = torch.compiler.is_compiling()
    between = dtype if x.is_cpu and dtype == torch.bfloat16 and not traced else torch.float32  # it has fp32's range
    x = rotated(x.to(between)).float()
    own = (torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_min(LEAST) / 127).to(between)
    x.mul_(own.float().reciprocal())
    out = (_traced_product(x, levels, steps) if traced else _product(x, levels, steps, between)).mul_(own)
    out = out if bias is None else out.add_(bias.to(between))
    return ((torch.ops.aten.gelu_(out) if sizes.gelu else out).to(dtype),)


def _inputs(sizes: Int8Sizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    weight = rounded(normal(generator, sizes.outputs, sizes.width) * sizes.width**-0.5)
    return [normal(generator, frames * 257, sizes.width), *weight, normal(generator, sizes.outputs)]


INT8_LINEAR = Op(
    "int8_linear",
    Int8Sizes(768, 3072, gelu=True),
    lambda dtype: (dtype, torch.int8, torch.float32, dtype),
    _inputs,
    _run,
    HALVES,
    differentiable=False,
)


def linear(x: Tensor, weight: Rounded, bias: Tensor | None, backend: str, gelu: bool = False) -> Tensor:
    """x @ w^T + bias, or its GELU, where `weight` is `rounded(w)`. Autocast must be off."""
    sizes, tensors = Int8Sizes(x.shape[-1], weight.levels.shape[0], gelu), (x.flatten(0, -2), *weight, bias)
    (out,) = _run(choose(INT8_LINEAR, backend, sizes, x.dtype, *tensors), sizes, x.dtype, *tensors)
    return out.unflatten(0, x.shape[:-1])
