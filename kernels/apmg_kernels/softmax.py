"""Grouped attention's softmax over the class token and one stripe, and its gradient."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import load_tile, store_tile
from apmg_kernels.launch import cover, launch


@triton.jit
def stripe_softmax_kernel(
    scores: tl.tensor,
    per_stripe: tl.tensor,
    grad_scores: tl.tensor,
    terms: tl.tensor,
    STRIPES: tl.constexpr,
    GRANULARITIES: tl.constexpr,
    ALL_STRIPES: tl.constexpr,
    HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_L: tl.constexpr,
) -> None:
    """A program takes one granularity of a frame. It writes weights to `per_stripe`, or reads their gradient there.

    The gradient uses weights computed again in fp32: the stored ones do not sum to exactly 1.
    """
    group = tl.program_id(0).to(tl.int64)
    frame, granularity = group // GRANULARITIES, group % GRANULARITIES
    count, before = tl.program_id(0) * 0, tl.program_id(0) * 0
    for index in tl.static_range(GRANULARITIES):
        count += tl.where(index == granularity, STRIPES[index], 0)
        before += tl.where(index < granularity, STRIPES[index], 0)
    run = (LENGTH - 1) // count
    scores += group * (HEADS * PADDED)

    token = tl.arange(0, BLOCK_L)
    plain, along = tl.zeros((BLOCK_H, BLOCK_L), tl.float32), tl.zeros((BLOCK_H, BLOCK_L), tl.float32)
    for first in range(tl.program_id(1) * BLOCK_H, HEADS, tl.num_programs(1) * BLOCK_H):
        head = first + tl.arange(0, BLOCK_H)
        score = load_tile(scores, head, token, HEADS, PADDED)
        grad_score = tl.zeros((BLOCK_H, BLOCK_L), tl.float32)
        for stripe in range(count):
            inside = ((token == 0) | ((token > stripe * run) & (token <= (stripe + 1) * run)))[None, :]
            rows = per_stripe + (frame * ALL_STRIPES + before + stripe) * (HEADS * PADDED)
            if grad_scores is not None:
                grad_weight = tl.where(inside, load_tile(rows, head, token, HEADS, PADDED), 0.0)
                row_sum = tl.load(rows + head * PADDED + LENGTH, mask=head < HEADS, other=0.0)
            logit = tl.where(inside, score, float("-inf"))
            weight = tl.exp(logit - tl.max(logit, axis=1)[:, None])
            weight = tl.where(inside, weight * (1 / tl.sum(weight, axis=1))[:, None], 0.0)
            if grad_scores is None:
                store_tile(rows, head, token, weight, HEADS, PADDED)
            else:
                grad_score += weight * (grad_weight - tl.sum(weight * grad_weight, axis=1)[:, None])
                plain += weight * row_sum[:, None]
                along += weight * grad_weight
        if grad_scores is not None:
            store_tile(grad_scores + group * (HEADS * PADDED), head, token, grad_score, HEADS, PADDED)
            plain += grad_score * tl.load(scores + head * PADDED + LENGTH, mask=head < HEADS, other=0.0)[:, None]
            along += grad_score * score
    if grad_scores is not None:
        tl.store(terms + group * (2 * PADDED) + token, tl.sum(plain, axis=0), mask=token < PADDED)
        tl.store(terms + group * (2 * PADDED) + PADDED + token, tl.sum(along, axis=0), mask=token < PADDED)


def stripe_softmax_gradient(
    scores: Tensor,
    per_stripe: Tensor,
    grad_scores: Tensor | None,
    terms: Tensor | None,
    length: int,
    stripes: Sequence[int],
) -> None:
    frames, queries, padded = scores.shape
    heads, block_l = queries // len(stripes), cover(padded)
    # Only the gradient sums over heads, so only it needs them in one program.
    block_h = 1 if terms is None else min(cover(heads), max(1, 8192 // block_l))
    launch(
        stripe_softmax_kernel, (frames * len(stripes), heads if terms is None else 1),
        scores, per_stripe, grad_scores, terms,
        STRIPES=tuple(stripes), GRANULARITIES=len(stripes), ALL_STRIPES=sum(stripes), HEADS=heads,
        LENGTH=length, PADDED=padded, BLOCK_H=block_h, BLOCK_L=block_l,
        num_warps=min(16, max(1, block_h * block_l // 512)), num_stages=1,
    )  # fmt: skip


def stripe_softmax(scores: Tensor, weights: Tensor, length: int, stripes: Sequence[int]) -> None:
    stripe_softmax_gradient(scores, weights, None, None, length, stripes)
