"""Score, sort and gather in plain PyTorch, with the softsort gradient written out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.windows import Windows, centred, path

# Hidden values per step on a CPU: few enough to stay in cache between the passes over them.
_CPU_STEP = 1 << 19


def take_patches(patches: Tensor, order: Tensor) -> Tensor:
    """Reorder (..., s, K) by (..., s). Selecting whole rows is several times faster than `gather`."""
    size, values = patches.shape[-2:]
    order = order.reshape(-1, size)
    starts = torch.arange(order.shape[0], device=order.device)[:, None] * size
    return patches.reshape(-1, values).index_select(0, (order + starts).flatten()).view(patches.shape)


def unsort(grad_rows: Tensor, order: Tensor, windows: Windows, shape: Sequence[int]) -> Tensor:
    """The gradient of frames of this shape."""
    grad_patches = take_patches(path(grad_rows, 0), order.argsort(-1))
    return windows.frames(grad_patches + path(grad_rows, 1) if windows.paths == 2 else grad_patches, shape)


def _in_steps(patches: Tensor) -> bool:
    return patches.device.type == "cpu" and not torch.compiler.is_compiling()


def _steps(scores: Tensor, hidden: int) -> Iterator[tuple[slice, slice]]:
    """Clips and frames to work on at once."""
    clips, length, count, size = scores.shape
    frames = max(1, _CPU_STEP // (count * size * hidden))
    step = max(1, frames // length)
    for clip in range(0, clips, step):
        for frame in range(0, length, frames):
            yield slice(clip, clip + step), slice(frame, frame + frames)


def _hidden(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # In half precision the product would be rounded, which reorders patches.
    return F.linear(patches.to(weight.dtype), weight, bias).relu_()


def _scores(patches: Tensor, weight: Tensor, bias: Tensor, summary: Tensor) -> Tensor:
    # A matrix product would sum equal patches in unequal orders.
    return _hidden(patches, weight, bias).mul_(summary[:, None, :, None]).sum(-1)


def _sort(patches: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, windows: Windows) -> tuple[Tensor, ...]:
    if _in_steps(patches):
        scores = summary.new_empty(patches.shape[:4])
        for clips, span in _steps(scores, weight.shape[0]):
            scores[clips, span] = _scores(patches[clips, span], weight, bias, summary[clips])
    else:
        scores = _scores(patches, weight, bias, summary)
    order = scores.argsort(dim=-1, descending=True, stable=True)
    rows = take_patches(patches, order).unflatten(3, (-1, 1, windows.slots))
    if windows.paths == 2:
        rows = torch.cat([rows, patches.unflatten(3, (-1, 1, windows.slots))], dim=4)
    return rows, order, scores


def _softsort_gradient(ranked: Tensor, grad_ranked: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """The gradient of the sorted scores. In sorted order, patch m has rank m."""
    slots = torch.arange(scores.shape[-1], device=scores.device)
    slope = (slots - slots[:, None]).sign() / (temperature * scores.std(-1) + 1e-6)[..., None, None]
    soft = ((scores[..., None, :] - scores[..., :, None]) * slope).softmax(-1)
    grad_soft = grad_ranked.to(scores.dtype) @ ranked.to(scores.dtype).mT
    # A shift of each row cancels below. This one makes flat windows, where the slope is 1e6, exactly 0.
    grad_soft = grad_soft - grad_soft.diagonal(dim1=-2, dim2=-1)[..., None]
    grad_gaps = soft * (grad_soft - (soft * grad_soft).sum(-1, keepdim=True)) * slope
    return grad_gaps.sum(-2) - grad_gaps.sum(-1)


def _step_gradients(
    rows: Tensor, grad_rows: Tensor, scores: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    ranked = path(rows, 0).to(weight.dtype)
    grad_scores = _softsort_gradient(ranked, path(grad_rows, 0), scores, temperature)[..., None]
    hidden = _hidden(ranked, weight, bias)
    grad_summary = (grad_scores.mT @ hidden).sum((1, 3))
    grad_hidden = hidden.sign_().mul_(grad_scores).mul_(summary[:, None, :, None]).flatten(0, 3)
    grad_weight = grad_hidden.T @ ranked.flatten(0, 3)
    return grad_weight, grad_hidden.sum(0), grad_summary


def _score_gradients(
    rows: Tensor,
    grad_rows: Tensor,
    order: Tensor,
    scores: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `weight`, `bias` and `summary`."""
    scores = scores.gather(-1, order)
    with torch.autocast(rows.device.type, enabled=False):
        if not _in_steps(rows):
            return _step_gradients(rows, grad_rows, scores, weight, bias, summary, temperature)
        grad_weight, grad_bias = bias.new_zeros(weight.shape), torch.zeros_like(bias)
        grad_summary = torch.zeros_like(summary)
        for step in _steps(scores, weight.shape[0]):
            shares = _step_gradients(
                rows[step], grad_rows[step], scores[step], weight, bias, summary[step[0]], temperature
            )
            for total, share in zip((grad_weight, grad_bias, grad_summary[step[0]]), shares, strict=True):
                total += share
        return grad_weight, grad_bias, grad_summary


class _Partition(torch.autograd.Function):
    """A custom op would hide this from torch.compile and from ONNX export."""

    @staticmethod
    def forward(
        frames: Tensor, weight: Tensor, bias: Tensor, summary: Tensor, dtype: torch.dtype, layout: list[int], _: float
    ) -> tuple[Tensor, ...]:
        windows = Windows(*layout)
        return _sort(windows.cut(frames, dtype), weight, bias, summary, windows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        frames, weight, bias, summary, _, layout, ctx.temperature = inputs
        ctx.windows, ctx.shape = Windows(*layout), frames.shape
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output, weight, bias, summary)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        rows, order, scores, weight, bias, summary = ctx.saved_tensors
        grad_frames = unsort(grad_rows, order, ctx.windows, ctx.shape) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:4]):
            return grad_frames, None, None, None, None, None, None
        gradients = _score_gradients(rows, grad_rows, order, scores, weight, bias, summary, ctx.temperature)
        return grad_frames, *gradients, None, None, None


def partition(
    frames: Tensor,
    weights: Tensor,
    biases: Tensor,
    dtype: torch.dtype,
    windows: Windows,
    mean: bool,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (weight_x, weight_y), (bias_x, bias_y) = weights.unbind(), biases.unbind()
    # Eq. 5 is ReLU(Wx x) . r, where r sums ReLU(Wy y) over the window: one vector per clip and window.
    compared = frames.detach().to(weights.dtype)
    compared = compared.mean(1, keepdim=True) if mean else compared
    patches = windows.patches(centred(compared) if frames.dtype == torch.uint8 else compared)
    summary = F.relu(F.linear(patches, weight_y, bias_y)).sum((1, 3))
    return _Partition.apply(frames, weight_x, bias_x, summary, dtype, list(windows), temperature)
