"""CAP's backward pass: the softsort gradient of the scores, and from it that of the scoring weights.

Both kernels work on the sorted patches, where patch m has rank m.
"""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import dot, load_rows, load_tile, relu, slot_offset, store_tile
from apmg_kernels.launch import block, launch, steps, tiles


@triton.jit(do_not_specialize=["windows"])
def softsort_kernel(
    rows: tl.tensor,
    grad_rows: tl.tensor,
    order: tl.tensor,
    scores: tl.tensor,
    grad_scores: tl.tensor,
    temperature: float,
    windows: int,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    SLOTS: tl.constexpr,
    PATHS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes GROUP windows; its tensors are (window, slot, patch)."""
    window = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)
    slot = tl.arange(0, SPAN)
    live = (window < windows)[:, None] & (slot < SIZE)[None, :]
    place = window[:, None] * SIZE
    score = tl.load(scores + place + tl.load(order + place + slot[None, :], mask=live, other=0), mask=live, other=0.0)

    starts = place * (PATHS * VALUES) + slot_offset(slot, SLOTS, PATHS, VALUES)[None, :]
    grad_soft = tl.zeros((GROUP, SPAN, SPAN), tl.float32)
    for start in range(0, VALUES, BLOCK_K):
        value = start + tl.arange(0, BLOCK_K)
        offsets, inside = starts[:, :, None] + value[None, None, :], live[:, :, None] & (value < VALUES)[None, None, :]
        patches = tl.load(rows + offsets, mask=inside, other=0.0)
        grad_soft = dot(tl.load(grad_rows + offsets, mask=inside, other=0.0), tl.permute(patches, (0, 2, 1)), grad_soft)

    centred = tl.where(live, score - (tl.sum(score, axis=1) / SIZE)[:, None], 0.0)
    tau = temperature * tl.sqrt(tl.sum(centred * centred, axis=1) / (SIZE - 1)) + 1e-6
    row, column = slot[None, :, None], slot[None, None, :]
    slope = ((column > row).to(tl.float32) - (column < row).to(tl.float32)) * (1 / tau)[:, None, None]
    real = (row < SIZE) & (column < SIZE)
    # Sorted scores make every exponent at most 0, and 0 on the diagonal: no maximum is needed.
    soft = tl.exp(tl.where(real | (row == column), (score[:, None, :] - score[:, :, None]) * slope, float("-inf")))
    soft = soft / tl.sum(soft, axis=2)[:, :, None]
    # A shift of each row cancels below. This one makes flat windows, where the slope is 1e6, exactly 0.
    grad_soft -= tl.sum(tl.where(row == column, grad_soft, 0.0), axis=2)[:, :, None]
    grad_gaps = soft * (grad_soft - tl.sum(soft * grad_soft, axis=2)[:, :, None]) * slope
    tl.store(grad_scores + place + slot[None, :], tl.sum(grad_gaps, axis=1) - tl.sum(grad_gaps, axis=2), mask=live)


def softsort_gradient(
    rows: Tensor, grad_rows: Tensor, order: Tensor, scores: Tensor, grad_scores: Tensor, temperature: float
) -> None:
    paths, slots, values = rows.shape[4:]
    size = order.shape[3]
    windows, span = order.numel() // size, block(size, 64)
    group = 4 if span == 16 else 1
    launch(
        softsort_kernel, (steps(windows, group),),
        rows, grad_rows, order, scores, grad_scores, temperature, windows,
        SIZE=size, VALUES=values, SLOTS=slots, PATHS=paths, GROUP=group, SPAN=span, BLOCK_K=16,
        num_warps=8 if span == 64 else 4, num_stages=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["clips", "length"])
def score_gradient_kernel(
    rows: tl.tensor,
    grad_scores: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    summary: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_summary: tl.tensor,
    clips: int,
    length: int,
    WINDOWS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    PATHS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program sums one tile of the weight's gradient over its share of the clips' windows.

    The hidden layer is computed again, since storing it would take four times the video's memory.
    """
    share = tl.program_id(0)
    unit = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    value = tl.program_id(2) * BLOCK_K + tl.arange(0, BLOCK_K)
    is_first = tl.program_id(2) == 0
    own_weight = load_tile(weight, unit, value, HIDDEN, VALUES)
    own_bias = tl.load(bias + unit, mask=unit < HIDDEN, other=0.0)
    weight_total = tl.zeros((BLOCK_D, BLOCK_K), tl.float32)
    bias_total = tl.zeros((BLOCK_D,), tl.float32)

    for pair in range(share, clips * WINDOWS, tl.num_programs(0)):
        clip, window = tl.cast(pair // WINDOWS, tl.int64), pair % WINDOWS
        at = (clip * WINDOWS + window) * HIDDEN + unit
        compared = tl.load(summary + at, mask=unit < HIDDEN, other=0.0)
        summary_total = tl.zeros((BLOCK_D,), tl.float32)
        for first in range(0, length * SIZE, BLOCK_M):
            index = first + tl.arange(0, BLOCK_M)
            live, slot = index < length * SIZE, index % SIZE
            place = ((clip * length + index // SIZE) * WINDOWS + window) * SIZE
            starts = rows + place * (PATHS * VALUES) + slot_offset(slot, SLOTS, PATHS, VALUES)
            patches = load_rows(starts, live, value, VALUES)
            hidden = tl.zeros((BLOCK_D, BLOCK_M), tl.float32)
            if VALUES <= BLOCK_K:
                hidden = dot(own_weight, tl.trans(patches), hidden)
            else:
                for start in range(0, VALUES, BLOCK_K):
                    part = start + tl.arange(0, BLOCK_K)
                    part_weight = load_tile(weight, unit, part, HIDDEN, VALUES)
                    hidden = dot(part_weight, tl.trans(load_rows(starts, live, part, VALUES)), hidden)
            hidden = relu(hidden + own_bias[:, None])
            grad_score = tl.load(grad_scores + place + slot, mask=live, other=0.0)[None, :]
            summary_total += tl.sum(hidden * grad_score, axis=1)
            grad_hidden = tl.where(hidden > 0, grad_score * compared[:, None], 0.0)
            bias_total += tl.sum(grad_hidden, axis=1)
            weight_total = dot(grad_hidden.to(patches.dtype), patches, weight_total)
        tl.store(grad_summary + at, summary_total, mask=(unit < HIDDEN) & is_first)

    store_tile(grad_weight + share.to(tl.int64) * (HIDDEN * VALUES), unit, value, weight_total, HIDDEN, VALUES)
    tl.store(grad_bias + share * HIDDEN + unit, bias_total, mask=(unit < HIDDEN) & is_first)


def score_gradient(
    rows: Tensor,
    grad_scores: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_summary: Tensor,
    tiling: int = 0,
) -> None:
    clips, length, windows, parts, paths, slots, values = rows.shape
    tile = tiles("score_gradient", rows.dtype, tiling)
    block_d, block_k = block(len(weight), tile.outer), block(values, tile.inner)
    launch(
        score_gradient_kernel, (len(grad_weight), steps(len(weight), block_d), steps(values, block_k)),
        rows, grad_scores, weight, bias, summary, grad_weight, grad_bias, grad_summary, clips, length,
        WINDOWS=windows, SIZE=parts * slots, VALUES=values, HIDDEN=len(weight), SLOTS=slots, PATHS=paths,
        BLOCK_D=block_d, BLOCK_M=tile.across, BLOCK_K=block_k,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,  # left to itself, ptxas spills in fp32
    )  # fmt: skip
