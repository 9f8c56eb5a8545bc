"""Add a branch to the residual stream and layer-normalise the sum, in one pass each way."""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.launch import cover, launch, steps, tiles


@triton.jit
def _load(base: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(base + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _normalised(x: tl.tensor, inside: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows without their mean and deviation, and 1 / that deviation as a column."""
    centred = tl.where(inside, x - (tl.sum(x, axis=1) / WIDTH)[:, None], 0.0)
    scale = (1 / tl.sqrt(tl.sum(centred * centred, axis=1) / WIDTH + eps))[:, None]
    return tl.where(inside, centred * scale, 0.0), scale


@triton.jit(do_not_specialize=["rows", "length"])
def add_norm_kernel(
    stream: tl.tensor,
    branch: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    eps: float,
    rows: int,
    length: int,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK_C)[None, :]
    offsets, inside = row.to(tl.int64) * WIDTH + channel, (row < rows) & (channel < WIDTH)
    x = _load(stream, offsets, inside)
    if branch is not None:
        added = _load(branch, offsets, inside) + _load(bias, channel, channel < WIDTH)
        x += added if factors is None else added * _load(factors, row // length, row < rows)
    rounded = x.to(summed.dtype.element_ty)
    tl.store(summed + offsets, rounded, mask=inside)
    normalised, _ = _normalised(rounded.to(tl.float32), inside, eps, WIDTH)
    result = normalised * _load(gain, channel, channel < WIDTH) + _load(shift, channel, channel < WIDTH)
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask=inside)


def _block_rows(width: int, values: int) -> int:
    return max(1, values // cover(width))


def add_norm(
    stream: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    factors: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    summed: Tensor,
    out: Tensor,
    eps: float,
    tiling: int = 0,
) -> None:
    (frames, length, width), tile = stream.shape, tiles("add_norm", out.dtype, tiling)
    block_r = _block_rows(width, tile.outer * tile.across)
    launch(
        add_norm_kernel, (steps(frames * length, block_r),),
        stream, branch, bias, factors, gain, shift, summed, out, eps, frames * length, length,
        WIDTH=width, BLOCK_R=block_r, BLOCK_C=cover(width), num_warps=tile.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "length"])
def add_norm_gradient_kernel(
    summed: tl.tensor,
    factors: tl.tensor,
    gain: tl.tensor,
    grad_summed: tl.tensor,
    grad_out: tl.tensor,
    grad_stream: tl.tensor,
    grad_branch: tl.tensor,
    shares: tl.tensor,
    eps: float,
    rows: int,
    length: int,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program sums its share of the rows into the gradients of the bias, the gain and the shift."""
    channel = tl.arange(0, BLOCK_C)[None, :]
    own_gain = _load(gain, channel, channel < WIDTH)
    bias_total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    gain_total, shift_total = tl.zeros_like(bias_total), tl.zeros_like(bias_total)
    for first in tl.range(tl.program_id(0) * BLOCK_R, rows, tl.num_programs(0) * BLOCK_R, num_stages=STAGES):
        row = first + tl.arange(0, BLOCK_R)[:, None]
        offsets, inside = row.to(tl.int64) * WIDTH + channel, (row < rows) & (channel < WIDTH)
        grad, onward = _load(grad_out, offsets, inside), _load(grad_summed, offsets, inside)
        x, scale = _normalised(_load(summed, offsets, inside), inside, eps, WIDTH)
        gain_total += grad * x
        shift_total += grad
        grad *= own_gain
        grad = grad - (tl.sum(grad, axis=1) / WIDTH)[:, None] - x * (tl.sum(grad * x, axis=1) / WIDTH)[:, None]
        grad = tl.where(inside, grad * scale + onward, 0.0)
        tl.store(grad_stream + offsets, grad.to(grad_stream.dtype.element_ty), mask=inside)
        if factors is not None:
            grad *= _load(factors, row // length, row < rows)
            tl.store(grad_branch + offsets, grad.to(grad_branch.dtype.element_ty), mask=inside)
        bias_total += grad
    shares += tl.program_id(0) * (3 * WIDTH) + channel
    tl.store(shares, tl.sum(bias_total, axis=0)[None, :], mask=channel < WIDTH)
    tl.store(shares + WIDTH, tl.sum(gain_total, axis=0)[None, :], mask=channel < WIDTH)
    tl.store(shares + 2 * WIDTH, tl.sum(shift_total, axis=0)[None, :], mask=channel < WIDTH)


def add_norm_gradient(
    summed: Tensor,
    factors: Tensor | None,
    gain: Tensor,
    grad_summed: Tensor,
    grad_out: Tensor,
    grad_stream: Tensor,
    grad_branch: Tensor | None,
    shares: Tensor,
    eps: float,
    tiling: int = 0,
) -> None:
    (frames, length, width), tile = summed.shape, tiles("add_norm_gradient", summed.dtype, tiling)
    launch(
        add_norm_gradient_kernel, (shares.shape[0],),
        summed, factors, gain, grad_summed, grad_out, grad_stream, grad_branch, shares, eps, frames * length, length,
        WIDTH=width, BLOCK_R=_block_rows(width, tile.outer * tile.across), BLOCK_C=cover(width), STAGES=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip
