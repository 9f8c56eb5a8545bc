"""Frames as a tracking loop has them: boxes, Pillow images and tensors."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from apmg_fast import load
from apmg_fast.data import read_dataset


@pytest.fixture
def scene(figures):
    """Three people side by side, each 64 x 128."""
    return np.hstack([Image.open(tracklet.path(0)) for tracklet in read_dataset(figures).test[:9:3]])


def test_a_box_is_embedded_as_its_crop_is(trained, scene):
    embedder = load(trained, device="cpu", batch_frames=2)
    boxes = [[0, 0, 64, 128], [500, 0, 560, 90], [70.4, 9.6, 90, 50], [150, -30, 230, 100], [0, np.nan, 5, 5]]
    wanted = embedder.embed([[scene[:, :64]], [scene[10:50, 70:90]], [scene[:100, 150:]]])
    got = embedder.embed_boxes(scene, boxes, channels="rgb")
    assert not got[[1, 4]].any() and np.linalg.norm(got[[0, 2, 3]] - wanted, axis=1).max() < 0.01
    same = [(scene[..., ::-1], "bgr"), (Image.fromarray(scene), "rgb"), (torch.tensor(scene).movedim(2, 0), "rgb")]
    for frame, channels in same:
        np.testing.assert_allclose(embedder.embed_boxes(frame, torch.tensor(boxes), channels=channels), got, atol=1e-6)
    assert embedder.embed_boxes(scene, [], channels="rgb").shape == (0, wanted.shape[1])


def test_mistakes_are_named(model, scene):
    embedder = load(model, device="cpu")
    for frame, boxes, channels, message in [
        (scene, [[100, 10, 30, 80]], "rgb", "not a width and a height"),
        (scene, [[0.1, 0.1, 0.4, 0.9]], "rgb", "in pixels"),
        (scene, [[0, 0, 9, 9, 0.9]], "rgb", r"\(n, 4\)"),
        (scene, [], "BGR", "rgb, bgr"),
        (Image.fromarray(scene), [], "bgr", "one of rgb;"),
        (scene / 255, [], "rgb", "uint8"),
    ]:
        with pytest.raises(ValueError, match=message):
            embedder.embed_boxes(frame, boxes, channels=channels)
    with pytest.raises(ValueError, match=r"\(B, T, {}, {}, 3\)".format(*embedder.frame_size)):
        embedder(torch.zeros(1, 1, 50, 20, 3, dtype=torch.uint8))
    with pytest.raises(ValueError, match="not a list"):
        embedder.embed([[scene.tolist()]])


def test_pillow_images_and_tensors_are_frames(model, scene):
    embedder, frames = load(model, device="cpu"), [scene[:, :64], scene[5:, 64:120]]
    turned = Image.fromarray(frames[0]).rotate(90, expand=True)
    turned.getexif()[0x0112] = 6
    images = [turned, Image.fromarray(frames[1]).convert("RGBA")]
    tensors = [torch.tensor(frame) for frame in frames]
    got = embedder.embed([frames, images, tensors, [tensor.movedim(2, 0) for tensor in tensors], frames[:1], turned])
    np.testing.assert_allclose(got, got[[0, 0, 0, 0, 4, 4]], atol=1e-6)


def test_the_example_follows_people_who_swap_places(model, scene):
    tracker = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tracking.py"))["Tracker"]()
    embedder, boxes = load(model, device="cpu"), np.array([[0, 0, 64, 128], [64, 0, 128, 128], [300, 0, 350, 90]])
    frames = scene[:, :128], np.roll(scene[:, :128], 64, axis=1)
    numbers = [tracker.update(boxes, embedder.embed_boxes(frame, boxes, channels="rgb")) for frame in frames]
    assert numbers == [[1, 2, None], [2, 1, None]]
