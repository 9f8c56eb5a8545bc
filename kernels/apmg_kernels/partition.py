"""CAP's forward pass: summarise each clip's mean frame; then score, rank and write every frame's patches in order."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import dot, load_tile, relu, slot_offset, store_tile
from apmg_kernels.launch import Tiles, block, cover, launch, steps, tiles


@triton.jit
def _load_values(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty == tl.uint8:
        values = (tl.load(pointers, mask=inside, other=128).to(tl.float32) - 128) * (1 / 128)
    else:
        values = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
    return values


@triton.jit
def _load_patches(
    corners: tl.tensor,
    live: tl.tensor,
    value: tl.tensor,
    averaged: int,
    VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PATCH_H: tl.constexpr,
    PATCH_W: tl.constexpr,
) -> tl.tensor:
    """The patches at `corners` in the order channel, row, column; or their mean over `averaged` frames."""
    line = value // PATCH_W
    offset = (line // PATCH_H * HEIGHT + line % PATCH_H) * WIDTH + value % PATCH_W
    offset = tl.max_contiguous(tl.multiple_of(offset, PATCH_W & -PATCH_W), PATCH_W & -PATCH_W)
    pointers, inside = corners[:, None] + offset[None, :], live[:, None] & (value < VALUES)[None, :]
    patches = _load_values(pointers, inside)
    if averaged is not None:
        for _ in tl.range(1, averaged, loop_unroll_factor=4):
            pointers += CHANNELS * HEIGHT * WIDTH
            patches += _load_values(pointers, inside)
        patches /= averaged
    return patches


@triton.jit
def _ranks(score: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Each patch's place in a stable descending sort with NaN first: the number of patches ahead of it."""
    mine, theirs = score[:, :, None], score[:, None, :]
    me, they = tl.arange(0, SPAN)[None, :, None], tl.arange(0, SPAN)[None, None, :]
    mine_nan, theirs_nan = mine != mine, theirs != theirs
    tied = (theirs == mine) | (mine_nan & theirs_nan)
    ahead = (theirs > mine) | (theirs_nan & (mine == mine)) | (tied & (they < me))
    return tl.sum((ahead & (they < SIZE)).to(tl.int32), axis=2)


@triton.jit(do_not_specialize=["length", "averaged"])
def partition_kernel(
    frames: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    summary: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    scores: tl.tensor,
    length: int,
    averaged: int,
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
    """A program takes GROUP windows of one frame, each padded to SPAN patches.

    Without `order`, that frame is the mean of `averaged` ones: its patches keep their places, and `summary` is written.
    """
    SIZE: tl.constexpr = WINDOW_H * WINDOW_W
    CHANNELS: tl.constexpr = VALUES // (PATCH_H * PATCH_W)
    ACROSS: tl.constexpr = WIDTH // (WINDOW_W * PATCH_W)
    GROUPS: tl.constexpr = (WINDOWS + GROUP - 1) // GROUP
    frame = (tl.program_id(0) // GROUPS).to(tl.int64)
    first = tl.program_id(0) % GROUPS * GROUP
    index = tl.arange(0, GROUP * SPAN)
    window, patch = first + index // SPAN, index % SPAN
    live = (window < WINDOWS) & (patch < SIZE)
    top = (window // ACROSS * WINDOW_H + patch // WINDOW_W) * PATCH_H
    left = (window % ACROSS * WINDOW_W + patch % WINDOW_W) * PATCH_W
    source = frame if averaged is None else frame * averaged
    corners = frames + source * (WINDOWS * SIZE * VALUES) + top * WIDTH + left
    summary += frame // length * (WINDOWS * HIDDEN)

    # Pixel patches fit one tile, which then stays in registers from the scores to the store.
    value = tl.arange(0, BLOCK_K)
    dtype: tl.constexpr = rows.dtype.element_ty
    head = _load_patches(corners, live, value, averaged, VALUES, CHANNELS, HEIGHT, WIDTH, PATCH_H, PATCH_W).to(dtype)
    terms = tl.zeros((BLOCK_D, GROUP, SPAN), tl.float32)
    for unit_start in range(0, HIDDEN, BLOCK_D):
        unit, own = unit_start + tl.arange(0, BLOCK_D), first + tl.arange(0, GROUP)
        hidden = tl.zeros((BLOCK_D, GROUP * SPAN), tl.float32)
        hidden = dot(load_tile(weight, unit, value, HIDDEN, VALUES), tl.trans(head), hidden)
        for start in range(BLOCK_K, VALUES, BLOCK_K):
            part = start + value
            tail = _load_patches(corners, live, part, averaged, VALUES, CHANNELS, HEIGHT, WIDTH, PATCH_H, PATCH_W)
            hidden = dot(load_tile(weight, unit, part, HIDDEN, VALUES), tl.trans(tail.to(dtype)), hidden)
        hidden = relu(hidden + tl.load(bias + unit, mask=unit < HIDDEN, other=0.0)[:, None])
        if order is None:
            totals = tl.sum(tl.reshape(tl.where(live[None, :], hidden, 0.0), (BLOCK_D, GROUP, SPAN)), axis=2)
            store_tile(summary, own, unit, tl.trans(totals), WINDOWS, HIDDEN)
        else:
            hidden = tl.where((unit < HIDDEN)[:, None], hidden, 0.0)  # an infinite pixel times padding is NaN
            compared = load_tile(summary, own, unit, WINDOWS, HIDDEN)
            terms += tl.reshape(hidden, (BLOCK_D, GROUP, SPAN)) * tl.trans(compared)[:, :, None]

    # Each patch writes itself to its rank, so nothing has to be gathered.
    place, rank = (frame * WINDOWS + window) * SIZE, patch
    if order is not None:
        score = tl.sum(terms, axis=0)
        rank = tl.reshape(_ranks(score, SIZE, SPAN), (GROUP * SPAN,))
        tl.store(scores + place + patch, tl.reshape(score, (GROUP * SPAN,)), mask=live)
        tl.store(order + place + rank, patch.to(tl.int64), mask=live)
    ranked = rows + place * (PATHS * VALUES) + slot_offset(rank, SLOTS, PATHS, VALUES)
    raster = rows + place * (PATHS * VALUES) + slot_offset(patch, SLOTS, PATHS, VALUES) + SLOTS * VALUES
    for start in range(0, VALUES, BLOCK_K):
        part = start + value
        if VALUES <= BLOCK_K:
            values = head
        else:
            values = _load_patches(corners, live, part, averaged, VALUES, CHANNELS, HEIGHT, WIDTH, PATCH_H, PATCH_W)
        inside = live[:, None] & (part < VALUES)[None, :]
        tl.store(ranked[:, None] + part[None, :], values.to(dtype), mask=inside)
        if PATHS == 2:
            tl.store(raster[:, None] + part[None, :], values.to(dtype), mask=inside)


def _launch(
    tile: Tiles, frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, rows: Tensor,
    order: Tensor | None, scores: Tensor | None, **sides: Any,
) -> None:  # fmt: skip
    clips, length, windows, parts, paths, slots, values = rows.shape
    span, hidden = cover(parts * slots), weight.shape[0]
    group = max(1, tile.outer // span)
    launch(
        partition_kernel, (clips * length * steps(windows, group),),
        frames, weight, bias, summary, rows, order, scores, length, frames.shape[1] if order is None else None,
        HEIGHT=frames.shape[3], WIDTH=frames.shape[4], **sides, WINDOWS=windows, VALUES=values, HIDDEN=hidden,
        SLOTS=slots, PATHS=paths, GROUP=group, SPAN=span,
        BLOCK_D=block(hidden, tile.across), BLOCK_K=block(values, tile.inner),
        num_warps=tile.warps, num_stages=tile.stages,
        maxnreg=255 if weight.element_size() == 4 else None,  # left to itself, ptxas spills in fp32
    )  # fmt: skip


def summarise(
    frames: Tensor, weight: Tensor, bias: Tensor, means: Tensor, summary: Tensor,
    patch_height: int, patch_width: int, window_height: int, window_width: int,
) -> None:  # fmt: skip
    _launch(
        tiles("summarise", weight.dtype), frames, weight, bias, summary, means, None, None,
        PATCH_H=patch_height, PATCH_W=patch_width, WINDOW_H=window_height, WINDOW_W=window_width,
    )  # fmt: skip


def partition(
    frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, rows: Tensor, order: Tensor, scores: Tensor,
    patch_height: int, patch_width: int, window_height: int, window_width: int, tiling: int = 0,
) -> None:  # fmt: skip
    _launch(
        tiles("partition", weight.dtype, tiling), frames, weight, bias, summary, rows, order, scores,
        PATCH_H=patch_height, PATCH_W=patch_width, WINDOW_H=window_height, WINDOW_W=window_width,
    )  # fmt: skip
