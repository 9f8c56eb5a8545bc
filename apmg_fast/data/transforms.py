"""Augment whole batches on the model's device. Random numbers come from the CPU, so nothing waits for a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalise(nn.Module):
    """uint8 (B, T, H, W, 3) -> float32 (B, T, 3, H, W), as the backbone was pretrained."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        deviation = torch.tensor(std)[:, None, None]
        self.register_buffer("scale", 1 / (255 * deviation), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean)[:, None, None] / deviation, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return frames.movedim(-1, 2).contiguous().float().mul_(self.scale).add_(self.shift)


def flip_and_crop(frames: Tensor, flip_probability: float, padding: int) -> Tensor:
    """Mirror, pad with black and crop uint8 (B, T, H, W, 3).

    Each clip gets one flip and one crop, because CAP compares the same window across frames.
    """
    clips, _, height, width, _ = frames.shape
    flips = (torch.rand(clips) < flip_probability).tolist()
    shifts = torch.randint(-padding, padding + 1, (clips, 2)).tolist()

    def kept(shift: int, size: int) -> slice:
        return slice(max(shift, 0), max(size + min(shift, 0), 0))

    # Written in planes, which is the layout that `Normalise` needs next.
    planes, out = frames.movedim(-1, 2), frames.new_zeros(clips, frames.shape[1], 3, height, width)
    for index, (flip, (down, right)) in enumerate(zip(flips, shifts, strict=True)):
        out[index, :, :, kept(down, height), kept(right, width)] = planes[
            index, :, :, kept(-down, height), kept(-right, width)
        ]
        if flip:
            out[index] = out[index].flip(-1)
    return out.movedim(2, -1)


def _erase(video: Tensor, shares: Tensor, probability: float, fill: str, inplace: bool) -> tuple[Tensor, Tensor]:
    """Erase a box at a random place in some frames; `shares` (B, T, 2) are its height and width."""
    size = torch.tensor(video.shape[-2:])
    sides = (shares.clamp(max=1) * size).round()
    starts = (torch.rand(sides.shape) * (size - sides + 1)).floor()
    sides = sides * (torch.rand(*sides.shape[:2], 1) < probability)
    boxes = torch.stack([starts, starts + sides]).to(video.device, non_blocking=True)[..., None]

    def inside(axis: int) -> Tensor:
        position = torch.arange(video.shape[3 + axis], device=video.device)
        return (position >= boxes[0, :, :, axis]) & (position < boxes[1, :, :, axis])

    erased = inside(0)[..., :, None] & inside(1)[..., None, :]
    filling = torch.randn_like(video) if fill == "noise" else video.new_zeros(())
    return torch.where(erased[:, :, None], filling, video, out=video if inplace else None), erased


def frame_erasure(
    video: Tensor,
    probability: float = 0.5,
    height: float = 1 / 3,
    width: Sequence[float] = (0.5, 1.0),
    fill: str = "mean",
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """FSE on normalised clips (B, T, 3, H, W); returns them and the erased pixels, bool (B, T, H, W).

    The box has a fixed share of the height, and a share of the width that is uniform over `width`.
    It is filled with the "mean" colour or with "noise".
    """
    widths = torch.empty(video.shape[:2]).uniform_(min(width), max(width))
    return _erase(video, torch.stack([torch.full_like(widths, height), widths], dim=-1), probability, fill, inplace)


def random_erasing(
    video: Tensor, probability: float = 0.5, fill: str = "mean", inplace: bool = False
) -> tuple[Tensor, Tensor]:
    """Like `frame_erasure`, with boxes of 2-33% of the frame and an aspect ratio of 0.3-3.3."""
    area = torch.empty(video.shape[:2]).uniform_(0.02, 1 / 3)
    aspect = torch.empty(video.shape[:2]).uniform_(math.log(0.3), -math.log(0.3)).exp()
    stretch = aspect * video.shape[4] / video.shape[3]
    return _erase(video, torch.stack([area * stretch, area / stretch], dim=-1).sqrt(), probability, fill, inplace)
