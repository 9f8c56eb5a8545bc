"""MI-TWA's weights for all stripes at once, with no host synchronisation."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apmg_fast.ops.arguments import accumulator, require_choice, require_shape
from apmg_fast.ops.backends import BACKENDS
from apmg_fast.reference import mitwa as reference

_FLOOR = 0.05  # the least 1 - E, so that every weight is positive


def stripe_bounds(rows: int, parts: int) -> list[tuple[int, int]]:
    """Each stripe's first row, and the row after its last. They overlap unless `parts` divides `rows`."""
    return [(math.floor(part * rows / parts), math.ceil((part + 1) * rows / parts)) for part in range(parts)]


def mitwa_weights(
    activations: Tensor,
    erased: Tensor | None = None,
    *,
    parts: int = 6,
    normalise: str = "time",
    backend: str = "auto",
) -> Tensor:
    """FSE + MI-TWA Eq. 1-3: the weight of each frame in each horizontal stripe, (B, T, parts).

    `activations` (B, T, rows, columns) is a feature map's mean over channels; cells above their
    frame's mean count as the person. `erased`, of the same shape, is the erased share of each cell.
    Weights sum to 1 over "time", or over "parts" as Eq. 3 is printed, and pass no gradient.
    There is no kernel: every backend but "reference" runs the same PyTorch code.
    """
    require_shape("activations", activations, "B", "T", "rows", "columns")
    require_choice("normalise", normalise, ("time", "parts"))
    require_choice("backend", backend, BACKENDS)
    if parts < 1:
        raise ValueError(f"parts must be at least 1, got {parts}")
    activations = activations.detach().to(accumulator(activations.dtype))
    erased = torch.zeros_like(activations) if erased is None else erased.detach().to(activations.dtype)
    require_shape("erased", erased, *activations.shape)
    if backend == "reference":
        return reference.mitwa_weights(activations, erased, parts, normalise)

    rows, columns = activations.shape[2:]
    heights = [end - start for start, end in stripe_bounds(rows, parts)]
    negative_entropy = sum(height / sum(heights) * math.log(height / sum(heights)) for height in heights)
    row, part = torch.arange(rows, device=activations.device), torch.arange(parts, device=activations.device)[:, None]
    inside = ((row + 1) * parts > part * rows) & (row * parts < (part + 1) * rows)  # (parts, rows)

    threshold = torch.maximum(activations.mean((2, 3), keepdim=True), activations.amin((2, 3), keepdim=True))
    person = (activations > threshold).to(activations.dtype)
    p_person = person.mean((2, 3))[..., None]
    p_part = inside.sum(1).to(activations.dtype) / sum(heights)
    p_joint = ((person * (1 - erased)).sum(3)[:, :, None] * inside).sum(-1) / (rows * columns)
    entropy = p_person * torch.log(p_joint / (p_part * p_person)) * negative_entropy
    weights = torch.where(p_joint > 0, (1 - entropy).clamp_min(_FLOOR), _FLOOR)
    return weights / weights.sum(1 if normalise == "time" else 2, keepdim=True)
