"""Temporal cosine pooling. A program takes one token of one clip, BLOCK_T frames at a time."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import load_rows
from apmg_kernels.launch import cover, launch


@triton.jit
def _place(time: tl.tensor, length: int, GROUPS: tl.constexpr) -> tl.tensor:
    """The index of this program's token at `time` in a (B, T, G) array."""
    program = tl.program_id(0).to(tl.int64)
    return (program // GROUPS * length + time) * GROUPS + program % GROUPS


@triton.jit
def _frames(
    x: tl.tensor, place: tl.tensor, live: tl.tensor, min_norm: float, WIDTH: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Frames in fp32, and 1 / their norms as a column; 0 for those too short to have a direction."""
    frames = load_rows(x + place * WIDTH, live, tl.arange(0, BLOCK_C), WIDTH).to(tl.float32)
    norm = tl.sqrt(tl.sum(frames * frames, axis=1))
    return frames, tl.where(norm > min_norm, 1 / tl.maximum(norm, min_norm), 0.0)[:, None]


@triton.jit(do_not_specialize=["length"])
def cosine_pool_kernel(
    x: tl.tensor,
    out: tl.tensor,
    logits: tl.tensor,
    min_norm: float,
    length: int,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    step, channel = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_C)
    directions = tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, length, BLOCK_T):
        frames, inverse = _frames(
            x, _place(start + step, length, GROUPS), start + step < length, min_norm, WIDTH, BLOCK_C
        )
        directions += tl.sum(frames * inverse, axis=0)

    peak, mass = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    pooled = tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, length, BLOCK_T):
        place, live = _place(start + step, length, GROUPS), start + step < length
        frames, inverse = _frames(x, place, live, min_norm, WIDTH, BLOCK_C)
        unit = frames * inverse
        logit = tl.where(live, tl.sum(unit * (directions[None, :] - unit), axis=1), float("-inf"))
        tl.store(logits + place, logit, mask=live)
        higher = tl.maximum(peak, tl.max(logit, axis=0))
        weight, decay = tl.exp(logit - higher), tl.exp(peak - higher)
        pooled = pooled * decay + tl.sum(frames * weight[:, None], axis=0)
        peak, mass = higher, mass * decay + tl.sum(weight, axis=0)
    out += tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(out + channel, (pooled / mass).to(out.dtype.element_ty), mask=channel < WIDTH)


@triton.jit(do_not_specialize=["length"])
def cosine_pool_gradient_kernel(
    x: tl.tensor,
    logits: tl.tensor,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    min_norm: float,
    length: int,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    step, channel = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_C)
    grad_out += tl.program_id(0).to(tl.int64) * WIDTH
    grad = tl.load(grad_out + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)[None, :]

    # The softmax's normaliser, the sum of directions, and the weighted mean of grad . frame.
    peak, mass = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    expected, directions = tl.full((), 0.0, tl.float32), tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, length, BLOCK_T):
        place, live = _place(start + step, length, GROUPS), start + step < length
        frames, inverse = _frames(x, place, live, min_norm, WIDTH, BLOCK_C)
        logit = tl.load(logits + place, mask=live, other=float("-inf"))
        higher = tl.maximum(peak, tl.max(logit, axis=0))
        weight, decay = tl.exp(logit - higher), tl.exp(peak - higher)
        expected = expected * decay + tl.sum(weight * tl.sum(frames * grad, axis=1), axis=0)
        peak, mass = higher, mass * decay + tl.sum(weight, axis=0)
        directions += tl.sum(frames * inverse, axis=0)
    expected = expected / mass

    # The first pass sums the gradient of `directions`; the second writes each frame's.
    grad_directions = tl.zeros((BLOCK_C,), tl.float32)
    for writing in tl.static_range(2):
        for start in range(0, length, BLOCK_T):
            place, live = _place(start + step, length, GROUPS), start + step < length
            frames, inverse = _frames(x, place, live, min_norm, WIDTH, BLOCK_C)
            unit = frames * inverse
            weight = tl.exp(tl.load(logits + place, mask=live, other=float("-inf")) - peak) / mass
            grad_logit = (weight * (tl.sum(frames * grad, axis=1) - expected))[:, None]
            if writing:
                # Anything along the frame's own direction is projected out, so its self-cosine needs no term.
                grad_unit = grad_logit * directions[None, :] + grad_directions[None, :]
                across = grad_unit - unit * tl.sum(unit * grad_unit, axis=1)[:, None]
                result = (weight[:, None] * grad + across * inverse).to(grad_x.dtype.element_ty)
                inside = live[:, None] & (channel < WIDTH)[None, :]
                tl.store(grad_x + place[:, None] * WIDTH + channel[None, :], result, mask=inside)
            else:
                grad_directions += tl.sum(grad_logit * unit, axis=0)


def _launch(kernel: Any, x: Tensor, *arguments: Any) -> None:
    clips, length, groups, width = x.shape
    block_c = cover(width)
    launch(
        kernel, (clips * groups,), x, *arguments, length,
        GROUPS=groups, WIDTH=width, BLOCK_T=min(8, max(1, 8192 // block_c)), BLOCK_C=block_c,
        num_warps=min(8, max(1, block_c // 64)), num_stages=1,
    )  # fmt: skip


def cosine_pool(x: Tensor, out: Tensor, logits: Tensor, min_norm: float) -> None:
    _launch(cosine_pool_kernel, x, out, logits, min_norm)


def cosine_pool_gradient(x: Tensor, logits: Tensor, grad_out: Tensor, grad_x: Tensor, min_norm: float) -> None:
    _launch(cosine_pool_gradient_kernel, x, logits, grad_out, grad_x, min_norm)
