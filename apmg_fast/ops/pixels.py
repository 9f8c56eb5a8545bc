"""uint8 frames, and the normalisation that a backbone expects of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apmg_fast.ops.constants import constant


class Normalisation(NamedTuple):
    """Each channel's mean and deviation, for pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


Statistics = tuple[Sequence[float], Sequence[float]]


def normalisation_of(video: Tensor, statistics: Statistics | None) -> Normalisation | None:
    """The normalisation that `video`, (B, T, channels, H, W), still needs: none if it is not uint8."""
    if video.dtype != torch.uint8:
        return None
    if statistics is None:
        raise ValueError("video must be a floating-point tensor, or uint8 with normalisation=(mean, std)")
    mean, std = statistics
    if not len(mean) == len(std) == video.shape[2] or min(std) <= 0:
        raise ValueError(f"normalisation needs {video.shape[2]} means and positive deviations, got {statistics}")
    return Normalisation(tuple(mean), tuple(std))


@constant
def scale_and_shift(normalisation: Normalisation, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(2, channels), such that pixel * scale + shift is normalised."""
    mean, std = normalisation
    rows = [[1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)]]
    return torch.tensor(rows, dtype=dtype, device=device)


def normalise(video: Tensor, statistics: Statistics | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 clips (B, T, channels, H, W) as normalised floats, in the same memory layout. Floats pass through."""
    normalisation = normalisation_of(video, statistics)
    if normalisation is None:
        return video
    wide = torch.promote_types(dtype, torch.float32)
    scale, shift = scale_and_shift(normalisation, wide, video.device)[..., None, None].unbind()
    return video.to(wide).mul_(scale).add_(shift).to(dtype)
