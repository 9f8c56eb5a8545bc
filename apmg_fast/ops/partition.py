"""Score, sort and gather as one autograd op, for every backend."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apmg_fast.ops import partition_torch
from apmg_fast.ops.arguments import dense
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.record import Op
from apmg_fast.ops.registration import operator
from apmg_fast.ops.windows import Windows

# Weight gradients are summed in this many fixed shares and then added up, not with atomics, so that
# they repeat bit for bit. 256 shares give each multiprocessor of a large card about two.
_SHARES = 256


class PartitionSizes(NamedTuple):
    """A frame's sizes, the fields of `Windows`, and the rows of a scoring matrix."""

    channels: int
    height: int
    width: int
    patch_height: int
    patch_width: int
    window_height: int
    window_width: int
    slots: int
    paths: int
    hidden: int

    @property
    def patches(self) -> int:
        return self.window_height * self.window_width

    @property
    def values(self) -> int:
        return self.channels * self.patch_height * self.patch_width


def _outputs(
    frames: Tensor, weights: Tensor, biases: Tensor, dtype: torch.dtype, layout: list[int], mean: bool, *_: Any
) -> tuple[Tensor, ...]:
    """Rows, order and scores; then for the backward pass the compared patches, the summary and Wx in `dtype`."""
    rows = frames.new_empty(Windows(*layout).rows_shape(frames.shape), dtype=dtype)
    clips, length, count, parts, _paths, slots, values = rows.shape
    order = rows.new_empty(clips, length, count, parts * slots, dtype=torch.int64)
    # The mean frame is a small share of the work and enters every score, so it stays in fp32.
    compared = biases.new_empty(clips, 1 if mean else length, count, 1, 1, parts * slots, values)
    summary = biases.new_empty(clips, count, biases.shape[1])
    return rows, order, biases.new_empty(order.shape), compared, summary, rows.new_empty(weights.shape[1:])


def _gradients(rows: Tensor, grad_rows: Tensor, weights: Tensor, biases: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return biases.new_empty(weights.shape), biases.new_empty(biases.shape)


@operator("partition_backward", _gradients)
def _partition_backward(
    rows: Tensor,
    grad_rows: Tensor,
    weights: Tensor,
    biases: Tensor,
    order: Tensor,
    scores: Tensor,
    compared: Tensor,
    summary: Tensor,
    rounded: Tensor,
    temperature: float,
    variant: str,
) -> tuple[Tensor, Tensor]:
    shares = min(_SHARES, summary.shape[0] * summary.shape[1])
    shares = -(-shares // 8) * 8  # so that Wy's half is aligned
    grad_weights = [biases.new_empty(2, shares, *weights.shape[1:]), biases.new_empty(2, shares, biases.shape[1])]
    if shares:
        kernel, rows, summary = kernels(variant), dense(rows), dense(summary)
        grad_scores, grad_summary = scores.new_empty(scores.shape), torch.empty_like(summary)
        kernel.softsort_gradient(rows, *map(dense, (grad_rows, order, scores)), grad_scores, temperature)
        x, y = map(dense, (rounded, biases[0])), map(dense, (weights[1], biases[1]))
        kernel.score_gradient(rows, grad_scores, *x, summary, *(grad[0] for grad in grad_weights), grad_summary)
        # Wy's gradient is that of scores which compare each patch with `grad_summary`, and have a gradient of 1.
        ones = scores.new_ones(*compared.shape[:3], scores.shape[3])
        kernel.score_gradient(
            dense(compared), ones, *y, grad_summary, *(grad[1] for grad in grad_weights), torch.empty_like(summary)
        )
    return grad_weights[0].sum(1), grad_weights[1].sum(1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    frames, weights, biases, _, layout, _, ctx.temperature, ctx.variant = inputs
    ctx.windows, ctx.shape = Windows(*layout), frames.shape
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], weights, biases, *output[1:])


def _backward(ctx: Any, grad_rows: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, biases, order, scores, compared, summary, rounded = ctx.saved_tensors
    grad_frames = partition_torch.unsort(grad_rows, order, ctx.windows, ctx.shape) if ctx.needs_input_grad[0] else None
    grad_weights: tuple[Tensor | None, ...] = (None, None)
    if any(ctx.needs_input_grad[1:3]):
        grad_weights = _partition_backward(
            rows, grad_rows, weights, biases, order, scores, compared, summary, rounded, ctx.temperature, ctx.variant
        )
    return grad_frames, *grad_weights, None, None, None, None, None


@operator("partition", _outputs, _save, _backward)
def _partition(
    frames: Tensor,
    weights: Tensor,
    biases: Tensor,
    dtype: torch.dtype,
    layout: list[int],
    mean: bool,
    temperature: float,
    variant: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, order, scores, compared, summary, rounded = _outputs(frames, weights, biases, dtype, layout, mean)
    rounded.copy_(weights[0])
    if rows.numel():
        kernel, frames, sides = kernels(variant), dense(frames), layout[:4]
        x, y = (rounded, dense(biases[0])), (dense(weights[1]), dense(biases[1]))
        wide = frames if frames.dtype == torch.uint8 else frames.float()
        if mean:
            kernel.summarise(wide, *y, compared, summary, *sides)
        else:  # each frame is summarised as a clip of its own
            each = summary.new_empty(*frames.shape[:2], *summary.shape[1:])
            singles, patches = (tensor.flatten(0, 1)[:, None] for tensor in (wide, compared))
            kernel.summarise(singles, *y, patches, each.flatten(0, 1), *sides)
            torch.sum(each, 1, out=summary)
        kernel.partition(frames, *x, summary, rows, order, scores, *sides)
    return rows, order, scores, compared, summary, rounded


def _run(
    variant: str,
    sizes: PartitionSizes,
    dtype: torch.dtype,
    frames: Tensor,
    weights: Tensor,
    biases: Tensor,
    mean: bool = True,
    temperature: float = 0.25,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = [
        sizes.patch_height, sizes.patch_width, sizes.window_height, sizes.window_width, sizes.slots, sizes.paths
    ]  # fmt: skip
    if variant == "torch":
        return partition_torch.partition(frames, weights, biases, dtype, Windows(*layout), mean, temperature)
    return _partition(frames, weights.contiguous(), biases.contiguous(), dtype, layout, mean, temperature, variant)[:3]


def _inputs(sizes: PartitionSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    def halves(*shape: int) -> Tensor:
        """-1/2, 0 or 1/2. They make every score exact, so that backends must agree on the order."""
        return torch.randint(-1, 2, shape, generator=generator, device=generator.device) / 2

    video = halves(max(1, frames // 8), min(frames, 8), sizes.channels, sizes.height, sizes.width)
    weights = halves(2, sizes.hidden, sizes.values) / 8
    return [video, weights.requires_grad_(), (halves(2, sizes.hidden) / 8).requires_grad_()]


PARTITION = Op(
    "partition",
    PartitionSizes(1, 256, 3 * 128, 4, 3 * 4, 4, 4, slots=8, paths=2, hidden=192),
    lambda dtype: (torch.uint8, torch.float32, torch.float32),
    _inputs,
    _run,
)


def partition(
    frames: Tensor,
    weights: Tensor,
    biases: Tensor,
    dtype: torch.dtype,
    windows: Windows,
    mean: bool,
    temperature: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each window's patches by Eq. 5; returns rows in `dtype`, order and scores.

    `frames` is (B, T, channels, H, W), where a uint8 pixel stands for (pixel - 128) / 128. `weights` (2, D, K) and
    `biases` (2, D), in at least fp32, are Wx and Wy; they get the softsort gradient. Patches are compared with those
    of the clip's `mean` frame, or else of all its frames.
    """
    if frames.dtype not in (torch.uint8, dtype):
        frames = frames.float()
    sizes = PartitionSizes(frames.shape[2], frames.shape[3], frames.shape[4], *windows, weights.shape[1])
    variant = choose(PARTITION, backend, sizes, dtype, frames, weights, biases)
    return _run(variant, sizes, dtype, frames, weights, biases, mean, temperature)
