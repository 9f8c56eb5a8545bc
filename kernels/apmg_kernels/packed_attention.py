"""Self-attention that reads and writes the qkv projection's own layout, (n, L, 3, heads, D).

A class token leaves one token over after whole tiles. As a key it gets a narrow step of its own, and as a query
a narrow program, so 257 tokens cost as much as 272, not 384.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import LOG2_E, TAIL
from apmg_kernels.launch import block, launch, steps, tiles


@triton.jit
def _load(base: tl.tensor, token: tl.tensor, END: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """One head's rows, with zeros from token END on. None says that all are before the end."""
    pointers = base + token[:, None] * STRIDE + tl.arange(0, D)[None, :]
    if END is None:
        rows = tl.load(pointers)
    else:
        rows = tl.load(pointers, mask=(token < END)[:, None], other=0.0)
    return rows


@triton.jit
def _store(base: tl.tensor, token: tl.tensor, rows: tl.tensor, END: tl.constexpr, STRIDE: tl.constexpr) -> None:
    pointers = base + token[:, None] * STRIDE + tl.arange(0, rows.shape[1])[None, :]
    tl.store(pointers, rows.to(base.dtype.element_ty), mask=(token < END)[:, None])


@triton.jit
def _attend_step(
    q: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor, qkv: tl.tensor, key: tl.tensor, scale: float,
    END: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    dots = tl.dot(q, tl.trans(_load(qkv + C, key, END, 3 * C, D)))
    if END is not None:
        dots = tl.where((key < END)[None, :], dots, float("-inf"))
    higher = tl.maximum(peak, tl.max(dots, axis=1) * (scale * LOG2_E))
    weight, decay = tl.exp2(dots * (scale * LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(weight.to(q.dtype), _load(qkv + 2 * C, key, END, 3 * C, D), total * decay[:, None])
    return higher, mass * decay + tl.sum(weight, axis=1), total


@triton.jit
def _attend(
    qkv: tl.tensor, out: tl.tensor, logs: tl.tensor, grad_out: tl.tensor, means: tl.tensor, grad_qkv: tl.tensor,
    query: tl.tensor, scale: float,
    L: tl.constexpr, C: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """The queries' outputs, and the base-2 logarithms of their softmax's normalisers."""
    WHOLE: tl.constexpr = L // STEP * STEP
    q = _load(qkv, query, L, 3 * C, D)
    peak, mass = tl.full(query.shape, float("-inf"), tl.float32), tl.zeros(query.shape, tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    if WHOLE < L:
        peak, mass, total = _attend_step(q, peak, mass, total, qkv, WHOLE + tl.arange(0, REST), scale, L, C, D)
    for first in range(0, WHOLE, STEP):
        peak, mass, total = _attend_step(q, peak, mass, total, qkv, first + tl.arange(0, STEP), scale, None, C, D)
    _store(out, query, total * (1 / mass)[:, None], L, C)
    tl.store(logs + query, peak + tl.log2(mass), mask=query < (L + TAIL - 1) // TAIL * TAIL)


@triton.jit
def _query_step(
    q: tl.tensor, grad: tl.tensor, log: tl.tensor, mean: tl.tensor, total: tl.tensor, qkv: tl.tensor, key: tl.tensor,
    scale: float, END: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    k, v = _load(qkv + C, key, END, 3 * C, D), _load(qkv + 2 * C, key, END, 3 * C, D)
    weight = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * LOG2_E) - log[:, None])
    if END is not None:
        weight = tl.where((key < END)[None, :], weight, 0.0)
    return tl.dot((weight * (tl.dot(grad, tl.trans(v)) - mean[:, None])).to(q.dtype), k, total)


@triton.jit
def _query_gradient(
    qkv: tl.tensor, out: tl.tensor, logs: tl.tensor, grad_out: tl.tensor, means: tl.tensor, grad_qkv: tl.tensor,
    query: tl.tensor, scale: float,
    L: tl.constexpr, C: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """The queries' gradient. It leaves in `means` each one's weighted mean of its weights' gradients."""
    WHOLE: tl.constexpr = L // STEP * STEP
    q, grad = _load(qkv, query, L, 3 * C, D), _load(grad_out, query, L, C, D)
    mean = tl.sum(grad.to(tl.float32) * _load(out, query, L, C, D).to(tl.float32), axis=1)
    tl.store(means + query, mean, mask=query < L)
    log, total = tl.load(logs + query, mask=query < L, other=0.0), tl.zeros(q.shape, tl.float32)
    if WHOLE < L:
        total = _query_step(q, grad, log, mean, total, qkv, WHOLE + tl.arange(0, REST), scale, L, C, D)
    for first in range(0, WHOLE, STEP):
        total = _query_step(q, grad, log, mean, total, qkv, first + tl.arange(0, STEP), scale, None, C, D)
    _store(grad_qkv, query, total * scale, L, 3 * C)


@triton.jit
def _key_step(
    k: tl.tensor, v: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, qkv: tl.tensor, logs: tl.tensor,
    grad_out: tl.tensor, means: tl.tensor, query: tl.tensor, scale: float,
    END: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    q, grad = _load(qkv, query, END, 3 * C, D), _load(grad_out, query, END, C, D)
    if END is None:
        log, mean = tl.load(logs + query), tl.load(means + query)
    else:
        log = tl.load(logs + query, mask=query < END, other=0.0)
        mean = tl.load(means + query, mask=query < END, other=0.0)
    weight = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - log[None, :])
    grad_dots = weight * (tl.dot(v, tl.trans(grad)) - mean[None, :])
    return tl.dot(grad_dots.to(q.dtype), q, grad_k), tl.dot(weight.to(q.dtype), grad, grad_v)


@triton.jit
def _key_gradient(
    qkv: tl.tensor, out: tl.tensor, logs: tl.tensor, grad_out: tl.tensor, means: tl.tensor, grad_qkv: tl.tensor,
    key: tl.tensor, scale: float,
    L: tl.constexpr, C: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of keys and values."""
    WHOLE: tl.constexpr = L // STEP * STEP
    k, v = _load(qkv + C, key, L, 3 * C, D), _load(qkv + 2 * C, key, L, 3 * C, D)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    if WHOLE < L:
        rest = WHOLE + tl.arange(0, REST)
        grad_k, grad_v = _key_step(k, v, grad_k, grad_v, qkv, logs, grad_out, means, rest, scale, L, C, D)
    for first in range(0, WHOLE, STEP):
        query = first + tl.arange(0, STEP)
        grad_k, grad_v = _key_step(k, v, grad_k, grad_v, qkv, logs, grad_out, means, query, scale, None, C, D)
    _store(grad_qkv + C, key, grad_k * scale, L, 3 * C)
    _store(grad_qkv + 2 * C, key, grad_v, L, 3 * C)


@triton.jit
def packed_attention_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    grad_out: tl.tensor,
    means: tl.tensor,
    grad_qkv: tl.tensor,
    scale: float,
    WORK: tl.constexpr,
    L: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """A program does one of the three passes above, WORK, for BLOCK tokens of one head."""
    C: tl.constexpr = HEADS * D
    TILES: tl.constexpr = (L + BLOCK - 1) // BLOCK
    tile, group = tl.program_id(0) % TILES, (tl.program_id(0) // TILES).to(tl.int64)
    packed, merged = group // HEADS * (L * 3 * C) + group % HEADS * D, group // HEADS * (L * C) + group % HEADS * D
    qkv, out, logs = qkv + packed, out + merged, logs + group * PADDED
    if grad_out is not None:
        grad_out, means, grad_qkv = grad_out + merged, means + group * PADDED, grad_qkv + packed
    if L - (TILES - 1) * BLOCK <= TAIL and tile == TILES - 1:
        WORK(qkv, out, logs, grad_out, means, grad_qkv, tile * BLOCK + tl.arange(0, TAIL), scale, L, C, D, STEP, REST)
    else:
        WORK(qkv, out, logs, grad_out, means, grad_qkv, tile * BLOCK + tl.arange(0, BLOCK), scale, L, C, D, STEP, REST)


def _launch(
    name: str, work: Any, scale: float, tiling: int, qkv: Tensor, out: Tensor, logs: Tensor, *rest: Any
) -> None:
    (frames, length, _, heads, width), tile = qkv.shape, tiles(name, qkv.dtype, tiling)
    launch(
        packed_attention_kernel, (frames * heads * steps(length, tile.outer),), qkv, out, logs, *rest, scale,
        WORK=work, L=length, PADDED=logs.shape[2], HEADS=heads, D=width,
        BLOCK=tile.outer, STEP=tile.inner, REST=block(length % tile.inner, tile.inner),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def packed_attention(qkv: Tensor, out: Tensor, logs: Tensor, scale: float, tiling: int = 0) -> None:
    _launch("packed_attention", _attend, scale, tiling, qkv, out, logs, None, None, None)


def query_gradient(
    qkv: Tensor, out: Tensor, logs: Tensor, grad_out: Tensor, means: Tensor, grad_qkv: Tensor, scale: float,
    tiling: int = 0,
) -> None:  # fmt: skip
    _launch("query_gradient", _query_gradient, scale, tiling, qkv, out, logs, grad_out, means, grad_qkv)


def key_gradient(
    qkv: Tensor, out: Tensor, logs: Tensor, grad_out: Tensor, means: Tensor, grad_qkv: Tensor, scale: float,
    tiling: int = 0,
) -> None:  # fmt: skip
    _launch("key_gradient", _key_gradient, scale, tiling, qkv, out, logs, grad_out, means, grad_qkv)
