"""Image files, as 8-bit RGB."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from apmg_fast.files import writing

MAX_PIXELS = 50_000_000

Frame = str | os.PathLike[str] | NDArray[Any] | Image.Image


class FrameError(ValueError):
    """A frame is missing or cannot be decoded."""


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255. It opens 16-bit PNG and PGM files in its 32-bit mode."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError("floating-point, signed or 32-bit samples do not say what is white; save it in 8 or 16 bits")
    pixels = np.asarray(image)
    if 0 < pixels.max() < 256:
        raise ValueError("it has 16 bits but no value above 255, so it would be read as black; save it in 8 bits")
    return Image.fromarray((pixels >> 8).astype(np.uint8)).convert("RGB")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _from_deep_grey(image)
    return image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "the file is missing" if isinstance(error, FileNotFoundError) else error
        raise FrameError(f"cannot read frame {os.fspath(path)}: {reason}") from error


def write_jpeg(path: Path, image: Image.Image, quality: int) -> None:
    """Through memory, because Pillow does not notice when a write to a file falls short."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    with writing(path):
        path.write_bytes(buffer.getbuffer())


def unreadable(paths: Iterable[str]) -> list[str]:
    """A line for each image that cannot be decoded."""
    problems = []
    for path in paths:
        try:
            open_image(path)
        except FrameError as error:
            problems.append(str(error))
    return problems


def is_blank(path: str) -> bool:
    """Whether an image shows nothing: it has one colour, or cannot be decoded."""
    try:
        return open_image(path).getcolors(1) is not None
    except FrameError:
        return True


def require_pixels(frame: Any) -> None:
    """Of an array or a tensor."""
    if not str(frame.dtype).endswith("uint8") or frame.ndim != 3 or frame.shape[2] != 3 or 0 in frame.shape:
        raise FrameError(
            f"a frame must be a uint8 RGB array (height, width, 3), got {frame.dtype} {tuple(frame.shape)}"
        )


def as_image(frame: Frame) -> Image.Image:
    """An image file, a Pillow image or an RGB array, upright and in RGB."""
    if isinstance(frame, str | os.PathLike):
        return open_image(frame)
    if isinstance(frame, np.ndarray):
        require_pixels(frame)
        return Image.fromarray(frame)
    if not isinstance(frame, Image.Image):
        raise FrameError(f"a frame must be a path, a Pillow image, an array or a tensor, not a {type(frame).__name__}")
    try:
        frame.load()
        return _as_rgb(ImageOps.exif_transpose(frame) if frame.getexif() else frame)
    except (OSError, ValueError, SyntaxError) as error:
        raise FrameError(f"cannot read a Pillow image: {error}") from error


def read_frame(frame: Frame, height: int, width: int) -> NDArray[np.uint8]:
    """`as_image`, as (height, width, 3)."""
    image = as_image(frame)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image)
