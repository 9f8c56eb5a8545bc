"""Clips in which a frame stands several times in a row, as those of a tracklet shorter than T do."""

from __future__ import annotations

import torch
from torch import Tensor


def each_once(x: Tensor, distinct: Tensor | None) -> Tensor:
    """(B, T, ...) -> (n, ...). `distinct` (n,) has the ascending places, of B * T, at which a new frame starts."""
    return x.flatten(0, 1) if distinct is None else x[distinct // x.shape[1], distinct % x.shape[1]]


def repeated(x: Tensor, video: Tensor, distinct: Tensor | None) -> Tensor:
    """The inverse of `each_once`, for the clips in `video`: (n, ...) -> (B, T, ...)."""
    if distinct is not None:
        places = torch.arange(video.shape[0] * video.shape[1], device=x.device)
        x = x.index_select(0, torch.searchsorted(distinct, places, right=True) - 1)
    return x.unflatten(0, video.shape[:2])
