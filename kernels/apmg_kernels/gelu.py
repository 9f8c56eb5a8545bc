"""The MLP's wide products, with GELU or its gradient applied to each tile before it leaves the chip."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from apmg_kernels.blocks import LOG2_E
from apmg_kernels.launch import launch, steps, tiles

# The columns that are finished at a time. A whole tile's temporaries would not fit the registers.
_STRIP = tl.constexpr(32)


@triton.jit
def gelu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """GELU and its slope. Abramowitz and Stegun's 26.2.17 is within 1e-7 of the normal distribution, and
    shares its exponential with the density."""
    density = tl.exp2(x * x * (-0.5 * LOG2_E)) * 0.3989422804
    t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def _quick_gelu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gate = tl.fdiv(1.0, 1 + tl.exp2(x * (-1.702 * LOG2_E)))
    return x * gate, gate + 1.702 * x * gate * (1 - gate)


@triton.jit
def _finish(
    total: tl.tensor, bias: tl.tensor, hidden: tl.tensor, active: tl.tensor, grad_hidden: tl.tensor, shares: tl.tensor,
    top: tl.tensor, left: tl.tensor, HIDDEN: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = total.shape[1] // 2
    if HALF >= _STRIP:
        first, second = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        _finish(first, bias, hidden, active, grad_hidden, shares, top, left, HIDDEN, QUICK)
        _finish(second, bias, hidden, active, grad_hidden, shares, top, left + HALF, HIDDEN, QUICK)
    else:
        column = left + tl.arange(0, _STRIP)
        if grad_hidden is None:
            x = (total + tl.load(bias + column, mask=column < HIDDEN, other=0.0).to(tl.float32)[None, :]).to(
                active.dtype
            )
            if hidden is not None:
                hidden.store([top, left], x)
        else:
            x = hidden.load([top, left])
        value, slope = _quick_gelu_and_slope(x.to(tl.float32)) if QUICK else gelu_and_slope(x.to(tl.float32))
        active.store([top, left], value.to(active.dtype))
        if grad_hidden is not None:
            grad = total * slope
            grad_hidden.store([top, left], grad.to(active.dtype))
            tl.store(shares + column, tl.sum(grad, axis=0), mask=column < HIDDEN)


@triton.jit
def gelu_product_kernel(
    bias: tl.tensor,
    shares: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    active: tl.tensor,
    grad_hidden: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    QUICK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """x @ weight^T in the forward pass, and x @ weight in the backward one. Matrices are tensor descriptors."""
    ACROSS: tl.constexpr = (HIDDEN + BLOCK_H - 1) // BLOCK_H
    band, left = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK_H
    total = tl.zeros((BLOCK_R, BLOCK_H), tl.float32)
    for start in range(0, WIDTH, BLOCK_C):
        right = tl.trans(weight.load([left, start])) if grad_hidden is None else weight.load([start, left])
        total = tl.dot(x.load([band * BLOCK_R, start]), right, total)
    if shares is not None:
        shares += band.to(tl.int64) * HIDDEN
    _finish(total, bias, hidden, active, grad_hidden, shares, band * BLOCK_R, left, HIDDEN, QUICK)


def _launch(
    name: str, tiling: int, bias: Tensor | None, shares: Tensor | None, x: Tensor, weight: Tensor,
    hidden: Tensor | None, active: Tensor, grad_hidden: Tensor | None, quick: bool,
) -> None:  # fmt: skip
    tile, (rows, units) = tiles(name, x.dtype, tiling), active.shape
    weight_tile = [tile.across, tile.inner] if grad_hidden is None else [tile.inner, tile.across]
    strips = [
        None if matrix is None else TensorDescriptor.from_tensor(matrix, [tile.outer, _STRIP.value])
        for matrix in (hidden, active, grad_hidden)
    ]
    operands = (
        TensorDescriptor.from_tensor(x, [tile.outer, tile.inner]),
        TensorDescriptor.from_tensor(weight, weight_tile),
    )
    # With two programs on a multiprocessor, one's GELU runs during the other's products.
    registers = 128 if tile.outer * tile.across <= 2048 * tile.warps else None
    launch(
        gelu_product_kernel, (steps(rows, tile.outer) * steps(units, tile.across),), bias, shares, *operands, *strips,
        HIDDEN=units, WIDTH=x.shape[1], QUICK=quick, BLOCK_R=tile.outer, BLOCK_H=tile.across, BLOCK_C=tile.inner,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
    )  # fmt: skip


def linear_gelu(
    x: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor | None, active: Tensor, quick: bool, tiling: int = 0
) -> None:
    _launch("linear_gelu", tiling, bias, None, x, weight, hidden, active, None, quick)


def gelu_gradient(
    grad_out: Tensor,
    weight: Tensor,
    hidden: Tensor,
    active: Tensor,
    grad_hidden: Tensor,
    shares: Tensor,
    quick: bool,
    tiling: int = 0,
) -> None:
    """`shares` comes zeroed, with a row for every 64 of `hidden`. Each band sums its gradient in one."""
    _launch("gelu_gradient", tiling, None, shares, grad_out, weight, hidden, active, grad_hidden, quick)
