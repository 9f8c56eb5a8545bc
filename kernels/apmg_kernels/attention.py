"""Grouped attention. Normalised tokens are never stored: each kernel makes them from the raw ones.

Matrices with a column per token are PADDED wide. In the dot products, column LENGTH holds each row's
sum over channels, which the layer norm's gradient needs.
"""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import dot, load_tile, store_tile
from apmg_kernels.launch import block, launch, tiles


@triton.jit
def _measure(
    tokens: tl.tensor, token: tl.tensor, eps: float, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Mean and 1 / deviation in one pass, about the first tile's mean so that the squares do not cancel."""
    channel = tl.arange(0, BLOCK_C)
    first = load_tile(tokens, token, channel, LENGTH, WIDTH).to(tl.float32)
    shift = tl.sum(first, axis=1) / (BLOCK_C if BLOCK_C < WIDTH else WIDTH)
    total, squares = tl.zeros_like(shift), tl.zeros_like(shift)
    for start in range(0, WIDTH, BLOCK_C):
        x = load_tile(tokens, token, start + channel, LENGTH, WIDTH).to(tl.float32)
        x = tl.where((start + channel < WIDTH)[None, :], x - shift[:, None], 0.0)
        total += tl.sum(x, axis=1)
        squares += tl.sum(x * x, axis=1)
    offset = total / WIDTH
    return shift + offset, tl.where(token < LENGTH, 1 / tl.sqrt(squares / WIDTH - offset * offset + eps), 0.0)


@triton.jit
def _moments(moments: tl.tensor, token: tl.tensor, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    inside = token < PADDED
    return tl.load(moments + token, mask=inside, other=0.0), tl.load(moments + PADDED + token, mask=inside, other=0.0)


@triton.jit
def _normalised(
    tokens: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    x = (load_tile(tokens, token, channel, LENGTH, WIDTH).to(tl.float32) - mean[:, None]) * scale[:, None]
    return tl.where((channel < WIDTH)[None, :], x, 0.0)


@triton.jit
def token_dots_kernel(
    tokens: tl.tensor,
    vectors: tl.tensor,
    moments: tl.tensor,
    dots: tl.tensor,
    eps: float,
    MEASURE: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (PADDED + BLOCK_L - 1) // BLOCK_L
    frame = (tl.program_id(0) // TILES).to(tl.int64)
    token = tl.program_id(0) % TILES * BLOCK_L + tl.arange(0, BLOCK_L)
    row = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    tokens += frame * (LENGTH * WIDTH)
    vectors += frame * (ROWS * WIDTH)
    moments += frame * (2 * PADDED)
    if MEASURE:
        mean, scale = _measure(tokens, token, eps, LENGTH, WIDTH, BLOCK_C)
        mine = (token < PADDED) & (tl.program_id(1) == 0)
        tl.store(moments + token, mean, mask=mine)
        tl.store(moments + PADDED + token, scale, mask=mine)
    else:
        mean, scale = _moments(moments, token, PADDED)

    total = tl.zeros((BLOCK_L, BLOCK_R), tl.float32)
    for start in range(0, WIDTH, BLOCK_C):
        channel = start + tl.arange(0, BLOCK_C)
        x = tl.where((token == LENGTH)[:, None], 1.0, _normalised(tokens, token, channel, mean, scale, LENGTH, WIDTH))
        total = dot(x.to(vectors.dtype.element_ty), tl.trans(load_tile(vectors, row, channel, ROWS, WIDTH)), total)
    store_tile(dots + frame * (ROWS * PADDED), row, token, tl.trans(total), ROWS, PADDED)


def token_dots(tokens: Tensor, vectors: Tensor, moments: Tensor, dots: Tensor, eps: float, measure: bool) -> None:
    (frames, length, width), (rows, padded) = tokens.shape, dots.shape[1:]
    tile = tiles("token_dots", vectors.dtype)
    block_r = block(rows, tile.across)
    launch(
        token_dots_kernel, (frames * triton.cdiv(padded, tile.outer), triton.cdiv(rows, block_r)),
        tokens, vectors, moments, dots, eps,
        MEASURE=measure, LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows,
        BLOCK_L=tile.outer, BLOCK_R=block_r, BLOCK_C=block(width, tile.inner),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def stripe_softmax_kernel(
    scores: tl.tensor,
    per_stripe: tl.tensor,
    grad_scores: tl.tensor,
    STRIPES: tl.constexpr,
    GRANULARITIES: tl.constexpr,
    ALL_STRIPES: tl.constexpr,
    HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_L: tl.constexpr,
) -> None:
    """A program takes one query. It writes weights to `per_stripe`, or reads their gradient from there.

    The gradient uses weights computed again in fp32: the stored ones do not sum to exactly 1.
    """
    query = tl.program_id(0).to(tl.int64)
    frame, granularity, head = query // (GRANULARITIES * HEADS), query // HEADS % GRANULARITIES, query % HEADS
    count, before = tl.program_id(0) * 0, tl.program_id(0) * 0
    for index in tl.static_range(GRANULARITIES):
        count += tl.where(index == granularity, STRIPES[index], 0)
        before += tl.where(index < granularity, STRIPES[index], 0)
    run = (LENGTH - 1) // count

    token = tl.arange(0, BLOCK_L)
    score = tl.load(scores + query * PADDED + token, mask=token < PADDED, other=0.0)
    grad_score = tl.zeros((BLOCK_L,), tl.float32)
    for stripe in range(count):
        inside = (token == 0) | ((token > stripe * run) & (token <= (stripe + 1) * run))
        logit = tl.where(inside, score, float("-inf"))
        weight = tl.exp(logit - tl.max(logit, axis=0))
        weight = tl.where(inside, weight / tl.sum(weight, axis=0), 0.0)
        row = per_stripe + ((frame * ALL_STRIPES + before + stripe) * HEADS + head) * PADDED + token
        if grad_scores is None:
            tl.store(row, weight.to(per_stripe.dtype.element_ty), mask=token < PADDED)
        else:
            grad_weight = tl.where(inside, tl.load(row, mask=token < PADDED, other=0.0), 0.0)
            grad_score += weight * (grad_weight - tl.sum(weight * grad_weight, axis=0))
    if grad_scores is not None:
        tl.store(grad_scores + query * PADDED + token, grad_score.to(grad_scores.dtype.element_ty), mask=token < PADDED)


def stripe_softmax_gradient(
    scores: Tensor, per_stripe: Tensor, grad_scores: Tensor | None, length: int, *stripes: int
) -> None:
    frames, queries, padded = scores.shape
    block_l = triton.next_power_of_2(padded)
    launch(
        stripe_softmax_kernel, (frames * queries,),
        scores, per_stripe, grad_scores,
        STRIPES=stripes, GRANULARITIES=len(stripes), ALL_STRIPES=sum(stripes), HEADS=queries // len(stripes),
        LENGTH=length, PADDED=padded, BLOCK_L=block_l,
        num_warps=max(1, block_l // 512),
    )  # fmt: skip


def stripe_softmax(scores: Tensor, weights: Tensor, length: int, *stripes: int) -> None:
    stripe_softmax_gradient(scores, weights, None, length, *stripes)


@triton.jit
def token_sums_kernel(
    tokens: tl.tensor,
    moments: tl.tensor,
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
        mean, scale = _moments(moments + frame * (2 * PADDED), token, PADDED)
        x = _normalised(tokens + frame * (LENGTH * WIDTH), token, channel, mean, scale, LENGTH, WIDTH)
        weight = load_tile(weights + frame * (ROWS * PADDED), row, token, ROWS, PADDED)
        total = dot(weight, x.to(weight.dtype), total)
    store_tile(sums + frame * (ROWS * WIDTH), row, channel, total, ROWS, WIDTH)


def token_sums(tokens: Tensor, moments: Tensor, weights: Tensor, sums: Tensor) -> None:
    (frames, length, width), (rows, padded) = tokens.shape, weights.shape[1:]
    tile = tiles("token_sums", weights.dtype)
    block_r, block_c = block(rows, tile.outer), block(width, tile.across)
    launch(
        token_sums_kernel, (frames * triton.cdiv(width, block_c), triton.cdiv(rows, block_r)),
        tokens, moments, weights, sums,
        LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows, BLOCK_R=block_r, BLOCK_C=block_c, BLOCK_L=tile.inner,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _norm_terms(
    weights: tl.tensor,
    dots: tl.tensor,
    token: tl.tensor,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """With g = weights^T @ vectors: the sums over channels of g and of g * x, from the small matrices alone."""
    plain, along = tl.zeros(token.shape, tl.float32), tl.zeros(token.shape, tl.float32)
    for start in range(0, ROWS, BLOCK_R):
        row = start + tl.arange(0, BLOCK_R)
        weight = load_tile(weights, row, token, ROWS, PADDED).to(tl.float32)
        plain += tl.sum(weight * tl.load(dots + row * PADDED + LENGTH, mask=row < ROWS, other=0.0)[:, None], axis=0)
        along += tl.sum(weight * load_tile(dots, row, token, ROWS, PADDED), axis=0)
    return plain, along


@triton.jit
def _spread(
    total: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """total + weights^T @ vectors."""
    for start in range(0, ROWS, BLOCK_R):
        row = start + tl.arange(0, BLOCK_R)
        weight = tl.trans(load_tile(weights, row, token, ROWS, PADDED))
        total = dot(weight, load_tile(vectors, row, channel, ROWS, WIDTH), total)
    return total


@triton.jit
def token_gradient_kernel(
    tokens: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    grad_weights: tl.tensor,
    grad_out: tl.tensor,
    grad_scores: tl.tensor,
    scores: tl.tensor,
    queries: tl.tensor,
    grad_tokens: tl.tensor,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """A token's gradient as a value and as a key, taken through the layer norm, in one pass."""
    TILES: tl.constexpr = (LENGTH + BLOCK_L - 1) // BLOCK_L
    frame = (tl.program_id(0) // TILES).to(tl.int64)
    token = tl.program_id(0) % TILES * BLOCK_L + tl.arange(0, BLOCK_L)
    weights += frame * (ROWS * PADDED)
    grad_scores += frame * (QUERIES * PADDED)
    mean, scale = _moments(moments + frame * (2 * PADDED), token, PADDED)
    as_value = _norm_terms(weights, grad_weights + frame * (ROWS * PADDED), token, ROWS, LENGTH, PADDED, BLOCK_R)
    as_key = _norm_terms(grad_scores, scores + frame * (QUERIES * PADDED), token, QUERIES, LENGTH, PADDED, BLOCK_R)
    plain, along = (as_value[0] + as_key[0]) / WIDTH, (as_value[1] + as_key[1]) / WIDTH

    for start in range(0, WIDTH, BLOCK_C):
        channel = start + tl.arange(0, BLOCK_C)
        grad = tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
        grad = _spread(grad, weights, grad_out + frame * (ROWS * WIDTH), token, channel, ROWS, PADDED, WIDTH, BLOCK_R)
        grad = _spread(
            grad, grad_scores, queries + frame * (QUERIES * WIDTH), token, channel, QUERIES, PADDED, WIDTH, BLOCK_R
        )
        x = _normalised(tokens + frame * (LENGTH * WIDTH), token, channel, mean, scale, LENGTH, WIDTH)
        grad = (grad - plain[:, None] - x * along[:, None]) * scale[:, None]
        store_tile(grad_tokens + frame * (LENGTH * WIDTH), token, channel, grad, LENGTH, WIDTH)


def token_gradient(
    tokens: Tensor,
    moments: Tensor,
    weights: Tensor,
    grad_weights: Tensor,
    grad_out: Tensor,
    grad_scores: Tensor,
    scores: Tensor,
    queries: Tensor,
    grad_tokens: Tensor,
) -> None:
    (frames, length, width), (rows, padded) = tokens.shape, weights.shape[1:]
    tile = tiles("token_gradient", weights.dtype)
    launch(
        token_gradient_kernel, (frames * triton.cdiv(length, tile.outer),),
        tokens, moments, weights, grad_weights, grad_out, grad_scores, scores, queries, grad_tokens,
        LENGTH=length, PADDED=padded, WIDTH=width, ROWS=rows, QUERIES=queries.shape[1],
        BLOCK_L=tile.outer, BLOCK_C=block(width, tile.across), BLOCK_R=tile.inner,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
