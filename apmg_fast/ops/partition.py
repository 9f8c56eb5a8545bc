"""Score, sort and gather as one autograd op, for every backend."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apmg_fast.ops import partition_torch
from apmg_fast.ops.arguments import dense
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.windows import Windows, path

# Weight gradients are summed in this many fixed shares and then added up, not with atomics, so that
# they repeat bit for bit. 256 shares give each multiprocessor of a large card about two.
_SHARES = 256


def _outputs(
    frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, layout: list[int], temperature: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    rows = frames.new_empty(Windows(*layout).rows_shape(frames.shape))
    shape = (*rows.shape[:3], rows.shape[3] * rows.shape[5])
    return rows, frames.new_empty(shape, dtype=torch.int64), summary.new_empty(shape)


@torch.library.custom_op("apmg_fast::partition", mutates_args=())
def partition_op(
    frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, layout: list[int], temperature: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    rows, order, scores = _outputs(frames, weight, bias, summary, layout, temperature, backend)
    if rows.numel():
        inputs = map(dense, (frames, weight, bias, summary))
        kernels(backend).partition(*inputs, rows, order, scores, *layout[:4])
    return rows, order, scores


@torch.library.custom_op("apmg_fast::partition_backward", mutates_args=())
def partition_backward_op(
    rows: Tensor,
    grad_rows: Tensor,
    order: Tensor,
    scores: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    temperature: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    shares = min(_SHARES, summary.shape[0] * summary.shape[1])
    grad_weight, grad_bias = bias.new_empty(shares, *weight.shape), bias.new_empty(shares, *bias.shape)
    grad_summary, grad_scores = summary.new_empty(summary.shape), scores.new_empty(scores.shape)
    if shares:
        rows = dense(rows)
        kernels(backend).softsort_gradient(rows, *map(dense, (grad_rows, order, scores)), grad_scores, temperature)
        scoring = map(dense, (weight, bias, summary))
        kernels(backend).score_gradient(rows, grad_scores, *scoring, grad_weight, grad_bias, grad_summary)
    return grad_weight.sum(0).to(weight.dtype), grad_bias.sum(0), grad_summary


@partition_backward_op.register_fake
def _(
    rows: Tensor,
    grad_rows: Tensor,
    order: Tensor,
    scores: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    temperature: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return weight.new_empty(weight.shape), bias.new_empty(bias.shape), summary.new_empty(summary.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    frames, weight, bias, summary, layout, ctx.temperature, ctx.backend = inputs
    ctx.windows, ctx.shape = Windows(*layout), frames.shape
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, weight, bias, summary)


def _backward(ctx: Any, grad_rows: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    rows, order, scores, weight, bias, summary = ctx.saved_tensors
    grad_frames = None
    if ctx.needs_input_grad[0]:
        grad_patches = partition_torch.take_patches(path(grad_rows, 0), order.argsort(-1))
        if ctx.windows.paths == 2:
            grad_patches = grad_patches + path(grad_rows, 1)
        grad_frames = ctx.windows.frames(grad_patches, ctx.shape)
    if not any(ctx.needs_input_grad[1:4]):
        return grad_frames, None, None, None, None, None, None
    arguments = (rows, grad_rows, order, scores, weight, bias, summary, ctx.temperature)
    if ctx.backend == "torch":
        return grad_frames, *partition_torch.score_gradients(*arguments), None, None, None
    return grad_frames, *partition_backward_op(*arguments, ctx.backend), None, None, None


partition_op.register_fake(_outputs)
partition_op.register_autograd(_backward, setup_context=_save)


class _TraceablePartition(torch.autograd.Function):
    """The `torch` backend. A custom op would hide it from torch.compile and from ONNX export."""

    @staticmethod
    def forward(
        frames: Tensor,
        weight: Tensor,
        bias: Tensor,
        summary: Tensor,
        layout: list[int],
        temperature: float,
        backend: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return partition_torch.partition(frames, weight, bias, summary, Windows(*layout))

    setup_context = staticmethod(_save)
    backward = staticmethod(_backward)


def partition(
    frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, windows: Windows, temperature: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each window's patches by ReLU(weight . patch + bias) . summary; returns rows, order and scores.

    `frames` is (B, T, channels, H, W), `weight` (D, K), `bias` (D,) and `summary` (B, windows, D).
    The last three get the softsort gradient.
    """
    op: Any = _TraceablePartition.apply if backend == "torch" else partition_op
    return op(frames, weight, bias, summary, list(windows), temperature, backend)
