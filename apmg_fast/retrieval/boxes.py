"""Cut boxes out of a frame, on the model's device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.metrics.distances import as_array


def corners_within(boxes: Any, height: int, width: int) -> NDArray[np.int64]:
    """(n, 4) as left, top, right and bottom, in whole pixels of the frame. A box that is not finite becomes empty."""
    given = as_array(boxes).astype(np.float64)
    given = given.reshape(0, 4) if given.shape[:1] == (0,) else given
    if given.ndim != 2 or given.shape[1] != 4:
        raise ValueError(f"boxes must be (n, 4), as left, top, right and bottom in pixels; got shape {given.shape}")
    finite = np.where(np.isfinite(given).all(1, keepdims=True), given, 0)
    corners = finite.clip(0, [width, height] * 2).round().astype(np.int64)
    for row in np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(1)):
        raise ValueError(
            f"box {row}, {given[row].tolist()}, ends before it starts; "
            "give left, top, right and bottom, not a width and a height"
        )
    if given.size and 0 < finite.max() <= 1 < min(height, width) and (finite % 1).any():
        raise ValueError("boxes must be in pixels, and these look like shares of the frame's sides")
    return corners


def crops(frame: Tensor, corners: NDArray[np.int64], size: tuple[int, int]) -> Tensor:
    """uint8 (H, W, 3) -> (n, *size, 3), with Pillow's bilinear filter up to rounding. No box may be empty."""

    def resized(left: int, top: int, right: int, bottom: int) -> Tensor:
        crop = frame[None, top:bottom, left:right].movedim(-1, 1)
        # Only a CPU resizes bytes.
        return F.interpolate(crop if crop.is_cpu else crop.float(), size, mode="bilinear", antialias=True)

    batch = torch.cat([resized(*box) for box in corners.tolist()]).movedim(1, -1)
    return batch.round().to(torch.uint8) if batch.is_floating_point() else batch
