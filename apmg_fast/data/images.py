"""Decode frames to 8-bit RGB."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

MAX_PIXELS = 50_000_000

Frame = str | os.PathLike[str] | NDArray[Any]


class FrameError(ValueError):
    """A frame is missing or cannot be decoded."""


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                # Pillow's own conversion clips 16-bit grey at 255.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "the file is missing" if isinstance(error, FileNotFoundError) else error
        raise FrameError(f"cannot read frame {os.fspath(path)}: {reason}") from error


def read_frame(frame: Frame, height: int, width: int) -> NDArray[np.uint8]:
    """An image file or an RGB array, as (height, width, 3)."""
    if not isinstance(frame, np.ndarray):
        image = open_image(frame)
    elif frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3 and frame.size:
        image = Image.fromarray(frame)
    else:
        raise FrameError(f"a frame must be a uint8 RGB array (height, width, 3), got {frame.dtype} {frame.shape}")
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image)
