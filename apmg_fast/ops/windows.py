"""How a frame is cut into windows of patches, and how sorted patches are laid out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Windows(NamedTuple):
    """Patch sides are in pixels and window sides in patches.

    The output "rows" are (B, T, windows, parts, paths, slots, K): for each part its sorted patches
    and, with two paths, its unsorted ones. A part is then one row of the merge's matrix product.
    """

    patch_height: int
    patch_width: int
    height: int
    width: int
    slots: int = 1
    paths: int = 1

    def patches(self, frames: Tensor) -> Tensor:
        """(B, T, channels, H, W) -> (B, T, windows, s, K)."""
        cut = frames.unflatten(4, (-1, self.width, self.patch_width))
        cut = cut.unflatten(3, (-1, self.height, self.patch_height))
        return cut.permute(0, 1, 3, 6, 4, 7, 2, 5, 8).flatten(6).flatten(4, 5).flatten(2, 3)

    def cut(self, frames: Tensor, dtype: torch.dtype) -> Tensor:
        """`patches` in `dtype`, with uint8 pixels centred."""
        if frames.dtype == torch.uint8:
            return centred(self.patches(frames).to(dtype))
        return self.patches(frames.to(dtype))

    def frames(self, patches: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `patches`, for frames of this shape."""
        cut = patches.unflatten(4, (shape[2], self.patch_height, self.patch_width))
        cut = cut.unflatten(3, (self.height, self.width))
        cut = cut.unflatten(2, (shape[3] // (self.height * self.patch_height), -1))
        return cut.permute(0, 1, 6, 2, 4, 7, 3, 5, 8).reshape(shape)

    def rows_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        clips, length, channels, height, width = shape
        size, pixels = self.height * self.width, self.patch_height * self.patch_width
        count = height * width // (size * pixels)
        return clips, length, count, size // self.slots, self.paths, self.slots, channels * pixels


def centred(pixels: Tensor) -> Tensor:
    """0 to 255 -> -1 to 1, in place. Whole pixels stay exact, even in bf16."""
    return pixels.sub_(128).div_(128)


def path(rows: Tensor, index: int) -> Tensor:
    """One path of the rows as (B, T, windows, s, K): 0 is sorted, 1 unsorted."""
    return rows[:, :, :, :, index].flatten(3, 4)
