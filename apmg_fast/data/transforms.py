"""Augment whole batches on the model's device. Random numbers come from the CPU, so nothing waits for a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apmg_fast.ops.pixels import Statistics, normalisation_of, scale_and_shift


def flip_and_crop(frames: Tensor, flip_probability: float, padding: int) -> Tensor:
    """Mirror, pad with black and crop uint8 (B, T, H, W, 3).

    Each clip gets one flip and one crop, because CAP compares the same window across frames.
    """
    clips, _, height, width, _ = frames.shape
    flips = (torch.rand(clips) < flip_probability).tolist()
    shifts = torch.randint(-padding, padding + 1, (clips, 2)).tolist()

    def kept(shift: int, size: int) -> slice:
        return slice(max(shift, 0), max(size + min(shift, 0), 0))

    out = torch.empty_like(frames)
    for clip, target, flip, (down, right) in zip(frames, out, flips, shifts, strict=True):
        right = -right if flip else right  # the shift is that of the clip before mirroring
        source = (clip.flip(2) if flip else clip)[:, kept(-down, height), kept(-right, width)]
        target.zero_()[:, kept(down, height), kept(right, width)] = source
    return out


def _filling(video: Tensor, fill: str, statistics: Statistics | None) -> Tensor:
    """Normalised noise or zeros, as `video` would hold them, in its shape and layout."""
    shape = video.shape[:2] if fill == "noise" else (1, 1)
    like = video[: shape[0], : shape[1]]
    normalisation = normalisation_of(video, statistics)
    if normalisation is None:
        return (torch.randn_like(like) if fill == "noise" else torch.zeros_like(like)).expand_as(video)
    scale, shift = scale_and_shift(normalisation, torch.float32, video.device)[..., None, None]
    values = torch.randn_like(like, dtype=torch.float32) - shift if fill == "noise" else -shift
    return torch.empty_like(like).copy_((values / scale).round_().clamp_(0, 255)).expand_as(video)


def _erase(video: Tensor, shares: Tensor, probability: float, filling: Tensor, inplace: bool) -> tuple[Tensor, Tensor]:
    """Erase a box at a random place in some frames; `shares` (B, T, 2) are its height and width."""
    size = torch.tensor(video.shape[-2:])
    sides = (shares.clamp(max=1) * size).round()
    starts = (torch.rand(sides.shape) * (size - sides + 1)).floor()
    sides = sides * (torch.rand(*sides.shape[:2], 1) < probability)
    boxes = torch.stack([starts, starts + sides], dim=-1).long()  # (B, T, axis, first and after last)
    video = video if inplace else video.clone()
    if video.device.type == "cpu":  # the boxes are a tenth of the pixels, and a GPU would need a launch for each
        erased = video.new_zeros(*video.shape[:2], *video.shape[3:], dtype=torch.bool)
        hit = sides.all(-1)
        for (clip, time), (rows, columns) in zip(hit.nonzero().tolist(), boxes[hit].tolist(), strict=True):
            box = clip, time, ..., slice(*rows), slice(*columns)
            video[box], erased[box] = filling[box], True
        return video, erased
    boxes = boxes.to(video.device, non_blocking=True)

    def inside(axis: int) -> Tensor:
        position = torch.arange(video.shape[3 + axis], device=video.device)
        return (position >= boxes[:, :, axis, :1]) & (position < boxes[:, :, axis, 1:])

    erased = inside(0)[..., :, None] & inside(1)[..., None, :]
    return torch.where(erased[:, :, None], filling, video, out=video), erased


def frame_erasure(
    video: Tensor,
    probability: float = 0.5,
    height: float = 1 / 3,
    width: Sequence[float] = (0.5, 1.0),
    fill: str = "mean",
    inplace: bool = False,
    normalisation: Statistics | None = None,
) -> tuple[Tensor, Tensor]:
    """FSE on clips (B, T, 3, H, W); returns them and the erased pixels, bool (B, T, H, W).

    Clips are normalised floats, or uint8 with their `normalisation`, (mean, std).
    The box has a fixed share of the height, and a share of the width that is uniform over `width`.
    It is filled with the "mean" colour or with "noise".
    """
    widths = torch.empty(video.shape[:2]).uniform_(min(width), max(width))
    shares = torch.stack([torch.full_like(widths, height), widths], dim=-1)
    return _erase(video, shares, probability, _filling(video, fill, normalisation), inplace)


def random_erasing(
    video: Tensor,
    probability: float = 0.5,
    fill: str = "mean",
    inplace: bool = False,
    normalisation: Statistics | None = None,
) -> tuple[Tensor, Tensor]:
    """Like `frame_erasure`, with boxes of 2-33% of the frame and an aspect ratio of 0.3-3.3."""
    area = torch.empty(video.shape[:2]).uniform_(0.02, 1 / 3)
    aspect = torch.empty(video.shape[:2]).uniform_(math.log(0.3), -math.log(0.3)).exp()
    stretch = aspect * video.shape[4] / video.shape[3]
    shares = torch.stack([area * stretch, area / stretch], dim=-1).sqrt()
    return _erase(video, shares, probability, _filling(video, fill, normalisation), inplace)
