"""CAP's forward pass: cut frames into patches, score, rank and write them in order."""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import dot, load_tile, relu, slot_offset
from apmg_kernels.launch import block, launch, tiles


@triton.jit
def _load_patches(
    corners: tl.tensor,
    live: tl.tensor,
    value: tl.tensor,
    VALUES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PATCH_H: tl.constexpr,
    PATCH_W: tl.constexpr,
) -> tl.tensor:
    """Values of the patches at `corners`, in the order channel, row, column."""
    line = value // PATCH_W
    offset = (line // PATCH_H * HEIGHT + line % PATCH_H) * WIDTH + value % PATCH_W
    return tl.load(corners[:, None] + offset[None, :], mask=live[:, None] & (value < VALUES)[None, :], other=0.0)


@triton.jit
def _ranks(score: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Each patch's place in a stable descending sort with NaN first: the number of patches ahead of it."""
    mine, theirs = score[:, :, None], score[:, None, :]
    me, they = tl.arange(0, SPAN)[None, :, None], tl.arange(0, SPAN)[None, None, :]
    mine_nan, theirs_nan = mine != mine, theirs != theirs
    tied = (theirs == mine) | (mine_nan & theirs_nan)
    ahead = (theirs > mine) | (theirs_nan & (mine == mine)) | (tied & (they < me))
    return tl.sum((ahead & (they < SIZE)).to(tl.int32), axis=2)


@triton.jit(do_not_specialize=["length"])
def partition_kernel(
    frames: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    summary: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    scores: tl.tensor,
    length: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PATCH_H: tl.constexpr,
    PATCH_W: tl.constexpr,
    WINDOW_H: tl.constexpr,
    WINDOW_W: tl.constexpr,
    WINDOWS: tl.constexpr,
    VALUES: tl.constexpr,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    PATHS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes GROUP windows of one frame, each padded to SPAN patches."""
    SIZE: tl.constexpr = WINDOW_H * WINDOW_W
    ACROSS: tl.constexpr = WIDTH // (WINDOW_W * PATCH_W)
    GROUPS: tl.constexpr = (WINDOWS + GROUP - 1) // GROUP
    frame = (tl.program_id(0) // GROUPS).to(tl.int64)
    first = tl.program_id(0) % GROUPS * GROUP
    index = tl.arange(0, GROUP * SPAN)
    window, patch = first + index // SPAN, index % SPAN
    live = (window < WINDOWS) & (patch < SIZE)
    top = (window // ACROSS * WINDOW_H + patch // WINDOW_W) * PATCH_H
    left = (window % ACROSS * WINDOW_W + patch % WINDOW_W) * PATCH_W
    corners = frames + frame * (WINDOWS * SIZE * VALUES) + top * WIDTH + left
    summary += frame // length * (WINDOWS * HIDDEN)

    # Pixel patches fit one tile, which then stays in registers from the scores to the store.
    value = tl.arange(0, BLOCK_K)
    head = _load_patches(corners, live, value, VALUES, HEIGHT, WIDTH, PATCH_H, PATCH_W)
    terms = tl.zeros((BLOCK_D, GROUP, SPAN), tl.float32)
    for unit_start in range(0, HIDDEN, BLOCK_D):
        unit = unit_start + tl.arange(0, BLOCK_D)
        hidden = tl.zeros((BLOCK_D, GROUP * SPAN), tl.float32)
        hidden = dot(load_tile(weight, unit, value, HIDDEN, VALUES), tl.trans(head), hidden)
        for start in range(BLOCK_K, VALUES, BLOCK_K):
            tail = _load_patches(corners, live, start + value, VALUES, HEIGHT, WIDTH, PATCH_H, PATCH_W)
            hidden = dot(load_tile(weight, unit, start + value, HIDDEN, VALUES), tl.trans(tail), hidden)
        hidden = relu(hidden + tl.load(bias + unit, mask=unit < HIDDEN, other=0.0)[:, None])
        hidden = tl.where((unit < HIDDEN)[:, None], hidden, 0.0)  # an infinite pixel times padding is NaN
        compared = load_tile(summary, first + tl.arange(0, GROUP), unit, WINDOWS, HIDDEN)
        terms += tl.reshape(hidden, (BLOCK_D, GROUP, SPAN)) * tl.trans(compared)[:, :, None]
    score = tl.sum(terms, axis=0)

    # Each patch writes itself to its rank, so nothing has to be gathered.
    rank = tl.reshape(_ranks(score, SIZE, SPAN), (GROUP * SPAN,))
    place = (frame * WINDOWS + window) * SIZE
    tl.store(scores + place + patch, tl.reshape(score, (GROUP * SPAN,)), mask=live)
    tl.store(order + place + rank, patch.to(tl.int64), mask=live)
    ranked = rows + place * (PATHS * VALUES) + slot_offset(rank, SLOTS, PATHS, VALUES)
    raster = rows + place * (PATHS * VALUES) + slot_offset(patch, SLOTS, PATHS, VALUES) + SLOTS * VALUES
    for start in range(0, VALUES, BLOCK_K):
        if VALUES <= BLOCK_K:
            values = head
        else:
            values = _load_patches(corners, live, start + value, VALUES, HEIGHT, WIDTH, PATCH_H, PATCH_W)
        inside = live[:, None] & (start + value < VALUES)[None, :]
        tl.store(ranked[:, None] + (start + value)[None, :], values, mask=inside)
        if PATHS == 2:
            tl.store(raster[:, None] + (start + value)[None, :], values, mask=inside)


def partition(
    frames: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    rows: Tensor,
    order: Tensor,
    scores: Tensor,
    patch_height: int,
    patch_width: int,
    window_height: int,
    window_width: int,
) -> None:
    clips, length, windows, _, paths, slots, values = rows.shape
    tile = tiles("partition", frames.dtype)
    span = triton.next_power_of_2(order.shape[3])
    group = max(1, tile.outer // span)
    launch(
        partition_kernel, (clips * length * triton.cdiv(windows, group),),
        frames, weight, bias, summary, rows, order, scores, length,
        HEIGHT=frames.shape[3], WIDTH=frames.shape[4], PATCH_H=patch_height, PATCH_W=patch_width,
        WINDOW_H=window_height, WINDOW_W=window_width, WINDOWS=windows, VALUES=values, HIDDEN=len(weight),
        SLOTS=slots, PATHS=paths, GROUP=group, SPAN=span,
        BLOCK_D=block(len(weight), tile.across), BLOCK_K=block(values, tile.inner),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
