"""Grouped attention's matrix products. The first kernel normalises the tokens, and the others read its copy.

Matrices with a column per token are PADDED wide. In the dot products, column LENGTH holds each row's
sum over channels, which the layer norm's gradient needs.

A tile that a loop computes is always the right operand of `dot`. As the left one it stays in registers, which
Triton 3.6 and 3.8 overwrite while Hopper's `wgmma` still reads them.
"""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import TAIL, dot, load_tile, store_tile
from apmg_kernels.launch import block, cover, launch, steps, tiles


@triton.jit
def _moments(
    tokens: tl.tensor, token: tl.tensor, eps: float, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Mean and 1 / deviation in one pass, about the first tile's mean so that the squares do not cancel."""
    channel = tl.arange(0, BLOCK_C)
    first = load_tile(tokens, token, channel, LENGTH, WIDTH).to(tl.float32)
    shift = tl.sum(first, axis=1) / (BLOCK_C if BLOCK_C < WIDTH else WIDTH)
    total, squares = tl.zeros_like(first), tl.zeros_like(first)
    for start in tl.range(0, WIDTH, BLOCK_C, loop_unroll_factor=4):
        x = load_tile(tokens, token, start + channel, LENGTH, WIDTH).to(tl.float32)
        x = tl.where((start + channel < WIDTH)[None, :], x - shift[:, None], 0.0)
        total += x
        squares += x * x
    offset = tl.sum(total, axis=1) / WIDTH
    variance = tl.sum(squares, axis=1) / WIDTH - offset * offset
    return shift + offset, tl.where(token < LENGTH, 1 / tl.sqrt(variance + eps), 0.0)


@triton.jit
def _dots(
    tokens: tl.tensor,
    vectors: tl.tensor,
    normalised: tl.tensor,
    scales: tl.tensor,
    dots: tl.tensor,
    eps: float,
    token: tl.tensor,
    SUMS: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One frame's columns `token`. SUMS says whether they may include the column of sums."""
    row = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    stored = tl.where(tl.program_id(1) == 0, token, PADDED)
    if normalised is not None:
        mean, scale = _moments(tokens, token, eps, LENGTH, WIDTH, BLOCK_C)
        tl.store(scales + stored, scale, mask=stored < PADDED)
    total = tl.zeros((BLOCK_R, token.shape[0]), tl.float32)
    for start in range(0, WIDTH, BLOCK_C):
        channel = start + tl.arange(0, BLOCK_C)
        x = load_tile(tokens, token, channel, LENGTH, WIDTH)
        if normalised is not None:
            x = ((x.to(tl.float32) - mean[:, None]) * scale[:, None]).to(vectors.dtype.element_ty)
            store_tile(normalised, stored, channel, x, LENGTH, WIDTH)
        if SUMS:
            x = tl.where((token == LENGTH)[:, None], 1.0, x.to(tl.float32)).to(x.dtype)
        total = dot(load_tile(vectors, row, channel, ROWS, WIDTH), tl.trans(x), total)
    store_tile(dots, row, token, total, ROWS, PADDED)


@triton.jit
def token_dots_kernel(
    tokens: tl.tensor,
    vectors: tl.tensor,
    normalised: tl.tensor,
    scales: tl.tensor,
    dots: tl.tensor,
    eps: float,
    TILES: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program takes BLOCK_L tokens, and a frame's last one also the few that remain."""
    frame, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    tokens += frame * (LENGTH * WIDTH)
    vectors += frame * (ROWS * WIDTH)
    dots += frame * (ROWS * PADDED)
    if normalised is not None:
        normalised += frame * (LENGTH * WIDTH)
        scales += frame * PADDED
    END: tl.constexpr = TILES * BLOCK_L
    _dots(
        tokens, vectors, normalised, scales, dots, eps, tile * BLOCK_L + tl.arange(0, BLOCK_L),
        END > LENGTH, LENGTH, PADDED, WIDTH, ROWS, BLOCK_R, BLOCK_C,
    )  # fmt: skip
    if END < PADDED and tile == TILES - 1:
        _dots(
            tokens, vectors, normalised, scales, dots, eps, END + tl.arange(0, TAIL),
            True, LENGTH, PADDED, WIDTH, ROWS, BLOCK_R, BLOCK_C,
        )  # fmt: skip


def _launch_dots(
    kernel: str, tokens: Tensor, vectors: Tensor, normalised: Tensor | None, scales: Tensor | None, dots: Tensor,
    eps: float, tiling: int,
) -> None:  # fmt: skip
    (frames, length, width), (rows, padded) = tokens.shape, dots.shape[1:]
    tile = tiles(kernel, vectors.dtype, tiling)
    block_r, count = block(rows, tile.across), max(1, steps(padded - TAIL.value, tile.outer))
    launch(
        token_dots_kernel, (frames * count, steps(rows, block_r)),
        tokens, vectors, normalised, scales, dots, eps,
        TILES=count, LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows,
        BLOCK_L=tile.outer, BLOCK_R=block_r, BLOCK_C=block(width, tile.inner),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def score_tokens(
    tokens: Tensor, queries: Tensor, normalised: Tensor, scales: Tensor, scores: Tensor, eps: float, tiling: int = 0
) -> None:
    _launch_dots("score_tokens", tokens, queries, normalised, scales, scores, eps, tiling)


def token_dots(normalised: Tensor, vectors: Tensor, dots: Tensor, tiling: int = 0) -> None:
    _launch_dots("token_dots", normalised, vectors, None, None, dots, 0.0, tiling)


@triton.jit
def token_sums_kernel(
    normalised: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_L: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    frame = (tl.program_id(0) // TILES).to(tl.int64)
    channel = tl.program_id(0) % TILES * BLOCK_C + tl.arange(0, BLOCK_C)
    row = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for start in range(0, LENGTH, BLOCK_L):
        token = start + tl.arange(0, BLOCK_L)
        x = load_tile(normalised + frame * (LENGTH * WIDTH), token, channel, LENGTH, WIDTH)
        total = dot(load_tile(weights + frame * (ROWS * PADDED), row, token, ROWS, PADDED), x, total)
    store_tile(sums + frame * (ROWS * WIDTH), row, channel, total, ROWS, WIDTH)


def token_sums(normalised: Tensor, weights: Tensor, sums: Tensor, tiling: int = 0) -> None:
    (frames, length, width), (rows, padded) = normalised.shape, weights.shape[1:]
    tile = tiles("token_sums", weights.dtype, tiling)
    block_r, block_c = block(rows, tile.outer), block(width, tile.across)
    launch(
        token_sums_kernel, (frames * steps(width, block_c), steps(rows, block_r)),
        normalised, weights, sums,
        LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows, BLOCK_R=block_r, BLOCK_C=block_c, BLOCK_L=tile.inner,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _stacked_tile(
    upper: tl.tensor,
    lower: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    UPPER: tl.constexpr,
    LOWER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile of two matrices, one above the other."""
    starts = tl.where(row < UPPER, upper + row * COLUMNS, lower + (row - UPPER) * COLUMNS)
    inside = (row < UPPER + LOWER)[:, None] & (column < COLUMNS)[None, :]
    return tl.load(starts[:, None] + column[None, :], mask=inside, other=0.0)


@triton.jit
def token_gradient_kernel(
    normalised: tl.tensor,
    scales: tl.tensor,
    terms: tl.tensor,
    weights: tl.tensor,
    grad_scores: tl.tensor,
    grad_out: tl.tensor,
    queries: tl.tensor,
    grad_tokens: tl.tensor,
    grad_queries: tl.tensor,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    GRANULARITIES: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """A program takes some channels of a frame through one pass over its tokens, for both gradients."""
    TILES: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    frame = (tl.program_id(0) // TILES).to(tl.int64)
    channel = tl.program_id(0) % TILES * BLOCK_C + tl.arange(0, BLOCK_C)
    row, query = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_Q)
    weights += frame * (ROWS * PADDED)
    grad_scores += frame * (QUERIES * PADDED)
    grad_out += frame * (ROWS * WIDTH)
    queries += frame * (QUERIES * WIDTH)
    terms += frame * (GRANULARITIES * 2 * PADDED)
    # A token is used as a value and as a key. One product sums both terms.
    vectors = _stacked_tile(grad_out, queries, row, channel, ROWS, QUERIES, WIDTH)
    query_total = tl.zeros((BLOCK_Q, BLOCK_C), tl.float32)
    for start in range(0, LENGTH, BLOCK_L):
        token = start + tl.arange(0, BLOCK_L)
        x = load_tile(normalised + frame * (LENGTH * WIDTH), token, channel, LENGTH, WIDTH)
        query_total = dot(load_tile(grad_scores, query, token, QUERIES, PADDED), x, query_total)
        shares = _stacked_tile(weights, grad_scores, row, token, ROWS, QUERIES, PADDED)
        grad = dot(tl.trans(shares), vectors, tl.zeros((BLOCK_L, BLOCK_C), tl.float32))
        for first in range(BLOCK_R, ROWS + QUERIES, BLOCK_R):
            shares = _stacked_tile(weights, grad_scores, first + row, token, ROWS, QUERIES, PADDED)
            more = _stacked_tile(grad_out, queries, first + row, channel, ROWS, QUERIES, WIDTH)
            grad = dot(tl.trans(shares), more, grad)
        live = token < PADDED
        plain, along = tl.zeros((BLOCK_L,), tl.float32), tl.zeros((BLOCK_L,), tl.float32)
        for granularity in tl.static_range(GRANULARITIES):
            plain += tl.load(terms + 2 * granularity * PADDED + token, mask=live, other=0.0)
            along += tl.load(terms + (2 * granularity + 1) * PADDED + token, mask=live, other=0.0)
        scale = tl.load(scales + frame * PADDED + token, mask=live, other=0.0)
        grad = (grad - (plain / WIDTH)[:, None] - x.to(tl.float32) * (along / WIDTH)[:, None]) * scale[:, None]
        store_tile(grad_tokens + frame * (LENGTH * WIDTH), token, channel, grad, LENGTH, WIDTH)
    store_tile(grad_queries + frame * (QUERIES * WIDTH), query, channel, query_total, QUERIES, WIDTH)


def token_gradient(
    normalised: Tensor,
    scales: Tensor,
    terms: Tensor,
    weights: Tensor,
    grad_scores: Tensor,
    grad_out: Tensor,
    queries: Tensor,
    grad_tokens: Tensor,
    grad_queries: Tensor,
    tiling: int = 0,
) -> None:
    (frames, length, width), (rows, padded), count = normalised.shape, weights.shape[1:], queries.shape[1]
    tile = tiles("token_gradient", weights.dtype, tiling)
    block_c = block(width, tile.across)
    launch(
        token_gradient_kernel, (frames * steps(width, block_c),),
        normalised, scales, terms, weights, grad_scores, grad_out, queries, grad_tokens, grad_queries,
        LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows, QUERIES=count, GRANULARITIES=terms.shape[1],
        BLOCK_L=tile.outer, BLOCK_C=block_c, BLOCK_R=block(rows + count, tile.inner), BLOCK_Q=max(16, cover(count)),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
