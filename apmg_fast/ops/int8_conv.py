"""A CPU's convolution in 8-bit integers, for maps after a ReLU. Each frame has its own step.

Such maps are smooth and nowhere negative, so most of the error would be their mean times the weights' rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apmg_fast.ops.int8 import LEAST, as_bytes, packed, weight_steps


class RoundedKernel(NamedTuple):
    levels: Tensor  # int8, (out, in, height, width)
    steps: Tensor  # (out,)
    gains: Tensor  # (in,): the share of each input channel's weight that is moved into the maps
    missed: Tensor  # (in, out): what rounding loses of each channel's mean


def rounded_kernel(weight: Tensor) -> RoundedKernel:
    sizes = weight.square().mean((0, 2, 3)).sqrt()
    gains = (sizes + 0.05 * sizes.mean()).sqrt().clamp_min(LEAST)
    steps = weight_steps(weight / gains[:, None, None])
    exact = (weight / gains[:, None, None]).flatten(2) / steps[:, None, None]
    # The closest calls are rounded the other way, until each window's errors sum to half a step or less.
    errors = exact - exact.round()
    short = errors.sum(2, keepdim=True).round()
    levels = exact.round() + short.sign() * ((-errors * short.sign()).argsort(2).argsort(2) < short.abs())
    missed = (exact - levels).sum(2) * steps[:, None] * gains
    return RoundedKernel(levels.to(torch.int8).reshape(weight.shape).contiguous(), steps, gains, missed.T.contiguous())


def convolve(x: Tensor, kernel: RoundedKernel, bias: Tensor, *geometry: Sequence[int]) -> Tensor:
    """`x` is fp32, with its channels last in memory. `geometry` is the stride, padding and dilation."""
    options = *map(list, geometry), 1
    # Packed for no shape, the weights would be laid out again at every call.
    weights = packed(kernel.levels, lambda: torch.ops.onednn.qconv_prepack(*kernel[:2], 1.0, 0, *options, x.shape))
    cells = x.flatten(2).mT
    steps = (cells.amax(1) * kernel.gains).amax(1, keepdim=True).clamp_min(LEAST) / 255
    shifts = torch.addmm(bias, cells.mean(1), kernel.missed)
    levels = as_bytes(x * (kernel.gains / steps)[..., None, None], 0)
    out = torch.ops.onednn.qconv_pointwise(
        levels, 1.0, 0, weights.levels, kernel.steps, weights.zeros, None, *options, 1.0, 0, x.dtype, "none", [], ""
    )
    return out.mul_(steps[..., None, None]).add_(shifts[..., None, None])
