"""Pooling of frames into clips: (B, T, G, C) -> (B, G, C)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from apmg_fast import ops


class TemporalCosinePool(nn.Module):
    """Eq. 10-16."""

    def __init__(self, backend: str = "auto") -> None:
        super().__init__()
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return ops.temporal_cosine_pool(x, backend=self.backend)

    def frame_weights(self, x: Tensor) -> Tensor:
        return ops.frame_weights(x)


class TemporalMeanPool(nn.Module):
    """Table 3, setting 4."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)

    def frame_weights(self, x: Tensor) -> Tensor:
        return torch.full(x.shape[:3], 1 / x.shape[1], device=x.device)
