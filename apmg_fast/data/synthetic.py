"""Synthetic walking figures, for trying the tools without any real person's picture."""

from __future__ import annotations

import itertools
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from apmg_fast.data.images import write_jpeg
from apmg_fast.data.staging import staged

_WIDTH, _HEIGHT, _CAMERAS = 64, 128, 3


def _colour(rng: np.random.Generator, low: int = 20, high: int = 235) -> tuple[int, ...]:
    return tuple(rng.integers(low, high, 3).tolist())


def _draw_figure(draw: ImageDraw.ImageDraw, person: np.random.Generator, x: float, phase: float) -> None:
    shirt, trim, trousers, bag = (_colour(person) for _ in range(4))
    hair, skin = _colour(person, 10, 110), tuple(int(person.uniform(0.5, 1) * c) for c in (235, 190, 160))
    half, waist, style = person.uniform(9, 14), person.uniform(62, 74), person.integers(4)
    swing = 11 * math.sin(phase)
    for side in (-1, 1):
        draw.line([(x + side * 4, waist), (x + side * (4 + swing), 120)], trousers, width=9)
        draw.line([(x + side * half, 30), (x + side * (half + 3 - swing / 3), 66)], shirt, width=6)
    draw.rounded_rectangle([x - half, 26, x + half, waist], 4, shirt)
    if style == 0:
        for y in range(32, int(waist) - 3, 10):
            draw.rectangle([x - half, y, x + half, y + 3], trim)
    elif style == 1:
        draw.rectangle([x - 3, 27, x + 3, waist], trim)
    elif style == 2:
        draw.rounded_rectangle([x + half - 5, 52, x + half + 8, 76], 2, bag)
    draw.ellipse([x - 8, 6, x + 8, 26], skin)
    draw.chord([x - 8, 5, x + 8, 24], 170, 370, hair)


def _frame(seed: int, identity: int, camera: int, time: int) -> Image.Image:
    scene, moment = np.random.default_rng([seed, 1, camera]), np.random.default_rng([seed, 2, identity, camera, time])
    image = Image.new("RGB", (_WIDTH, _HEIGHT), _colour(scene, 110, 190))
    draw = ImageDraw.Draw(image)
    draw.rectangle([0, scene.uniform(60, 100), _WIDTH, _HEIGHT], _colour(scene, 70, 150))
    post = moment.uniform(-30, _WIDTH + 30)
    draw.rectangle([post, 0, post + 8, 90], _colour(moment, 60, 200))
    _draw_figure(draw, np.random.default_rng([seed, 0, identity]), 32 + moment.normal(0, 2), 0.7 * time + identity)
    if moment.random() < 0.15:  # something passes in front
        top = moment.uniform(50, 90)
        draw.rectangle([0, top, moment.uniform(30, _WIDTH), _HEIGHT], _colour(moment))
    pixels = np.asarray(image) * scene.uniform(0.8, 1.15, 3) + moment.normal(0, 4, (_HEIGHT, _WIDTH, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)[:, :: -1 if camera % 2 else 1])


def write_synthetic(root: Path, train: int = 48, test: int = 24, frames: int = 12, seed: int = 0) -> None:
    """Write a labelled tree of `train` + `test` identities, each walking past three cameras."""
    with staged(root, "synthetic") as staging:
        if any(root.glob("[!.]*")):
            raise FileExistsError(f"{root} is not empty; choose another --out")
        for identity, camera in itertools.product(range(train + test), range(_CAMERAS)):
            split = "train" if identity < train else "test"
            folder = staging / split / f"synthetic{identity:03d}" / f"cam{camera + 1}" / "t1"
            folder.mkdir(parents=True)
            for time in range(frames):
                write_jpeg(folder / f"{time + 1:04d}.jpg", _frame(seed, identity, camera, time), quality=90)
