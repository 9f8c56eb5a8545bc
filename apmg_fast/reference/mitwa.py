"""Mutual information-temporal weight aggregation, FSE + MI-TWA Eq. 1-3, one stripe at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The least 1 - E, so that every weight is positive. Empty and fully erased stripes get it.
FLOOR = 0.05


def stripe_rows(rows: int, parts: int) -> list[tuple[int, int]]:
    """The rows that adaptive pooling gives each stripe. They overlap unless `parts` divides `rows`."""
    return [(part * rows // parts, -(-(part + 1) * rows // parts)) for part in range(parts)]


def mitwa_weights(activations: Tensor, erased: Tensor, parts: int, normalise: str) -> Tensor:
    """Eq. 1-3: activations and erased shares (B, T, rows, columns) -> weights (B, T, parts)."""
    stripes = stripe_rows(activations.shape[2], parts)
    p_part = [(end - start) / sum(b - a for a, b in stripes) for start, end in stripes]
    person = activations > activations.mean((2, 3), keepdim=True)
    person &= activations > activations.amin((2, 3), keepdim=True)  # a flat map's mean can round below it
    cells = activations.shape[2] * activations.shape[3]
    p_person = person.sum((2, 3)).to(activations.dtype) / cells
    columns = []
    for (start, end), share in zip(stripes, p_part, strict=True):
        p_joint = (person * (1 - erased))[:, :, start:end].sum((2, 3)) / cells
        information = p_person * torch.log(p_joint / (share * p_person))  # Eq. 1
        entropy = information * sum(p * math.log(p) for p in p_part)  # Eq. 2
        columns.append(torch.where(p_joint > 0, (1 - entropy).clamp_min(FLOOR), FLOOR))
    weights = torch.stack(columns, dim=-1)
    return weights / weights.sum(1 if normalise == "time" else 2, keepdim=True)  # Eq. 3
