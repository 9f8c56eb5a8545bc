"""Temporal cosine pooling, APMG Eq. 10-16."""

from __future__ import annotations

import torch
from torch import Tensor

# A shorter vector has no direction: its cosines are 0 and pass no gradient. Clamping the norm
# instead would give it a gradient of 1e8, which overflows fp16.
MIN_NORM = 1e-8


def directions(x: Tensor) -> Tensor:
    """Unit vectors along the last dimension, in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * ((norm > MIN_NORM) / norm.clamp_min(MIN_NORM))


def temporal_cosine_pool(x: Tensor) -> Tensor:
    """Weight each frame by its summed cosine to the others: (B, T, G, C) -> (B, G, C)."""
    with torch.autocast(x.device.type, enabled=False):
        unit = directions(x).transpose(1, 2)
        cosines = unit @ unit.mT  # (B, G, T, T)
        others = ~torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        frame_weights = (cosines * others).sum(-1).softmax(-1)
        return (frame_weights.mT[..., None] * x).sum(1).to(x.dtype)
