"""Sampling, loading and augmenting clips."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apmg_fast.data import Tracklet
from apmg_fast.data.batches.loading import decode
from apmg_fast.data.batches.sampling import IdentitySampler, evaluation_clips, even_frames, random_frames
from apmg_fast.data.images import FrameError
from apmg_fast.data.transforms import flip_and_crop, frame_erasure, random_erasing
from apmg_fast.ops.pixels import normalise


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 9))
def test_r2_frames_are_distinct_and_in_order(length, count):
    for frames in (even_frames(length, count), random_frames(length, count, np.random.default_rng(0))):
        assert frames == sorted(frames) and len(frames) == count and len(set(frames)) == min(length, count)
        assert set(frames) <= set(range(length))
    dense = list(evaluation_clips(length, count, "dense"))
    assert set(chain(*dense)) == set(range(length)) and {len(clip) for clip in dense} == {count}


def test_r2_examples():
    assert (
        even_frames(2, 8) == [0] * 4 + [1] * 4
        and len(set(even_frames(9, 8))) == 8
        and even_frames(30, 3) == [5, 15, 25]
    )


def people(*counts):
    return [Tracklet(f"{p}/{n}", str(p), "c", "", ["x"] * 9) for p, count in enumerate(counts) for n in range(count)]


def test_r6_batches_are_p_by_k_and_an_epoch_sees_everyone():
    sampler = IdentitySampler(people(1, 2, 9, 4, 4), people=2, clips=4, frames=3, seed=0)
    batches = [sampler.batch(step) for step in range(sampler.steps_per_epoch)]
    assert all(list(Counter(label for label, _, _ in batch).values()) == [4, 4] for batch in batches)
    assert {tracklet.identity for _, tracklet, _ in chain(*batches)} == set("01234")
    assert len({tracklet.name for _, tracklet, _ in chain(*batches) if tracklet.identity == "2"}) >= 4
    with pytest.raises(ValueError, match="needs 3 identities, but there are 2"):
        IdentitySampler(people(4, 4), 3, 4, 3, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_r3_a_bad_frame_is_named_without_a_traceback(tmp_path, workers):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(FrameError, match=r"^cannot read frame .*empty\.jpg"):
        list(decode([([[tmp_path / "empty.jpg"]], None)], 8, 4, torch.device("cpu"), workers))


def test_normalise():
    frames = torch.tensor([0, 51, 255], dtype=torch.uint8).view(1, 1, 1, 1, 3)
    video = normalise(frames.movedim(-1, 2), ((0.5, 0.1, 0.0), (0.5, 0.2, 2.0)))
    torch.testing.assert_close(video, torch.tensor([-1, 0.5, 0.5]).view(1, 1, 3, 1, 1))


def test_a_clip_gets_one_flip_and_one_crop():
    frame = torch.randint(1, 256, (8, 6, 3), dtype=torch.uint8)
    out = flip_and_crop(frame.expand(300, 2, 8, 6, 3), 0.5, 1)
    padded = torch.nn.functional.pad(frame, (0, 0, 1, 1, 1, 1))
    crops = [view[y : y + 8, x : x + 6] for view in (padded, padded.flip(1)) for y in range(3) for x in range(3)]
    assert torch.equal(out[:, 0], out[:, 1])
    assert {clip[0].numpy().tobytes() for clip in out} == {crop.numpy().tobytes() for crop in crops}


@pytest.mark.parametrize("height", [1 / 3, 1 / 2])
def test_fse_returns_what_it_erased(height):
    video = torch.rand(50, 4, 3, 24, 20) + 1
    out, erased = frame_erasure(video, height=height)
    assert torch.equal(out, video * ~erased[:, :, None])
    rows, columns = erased.any(3).sum(2), erased.any(2).sum(2)
    assert set(rows.flatten().tolist()) == {0, 24 * height} and 0.4 < (rows > 0).float().mean() < 0.6
    assert (columns[rows > 0].min(), columns.max()) == (10, 20) and torch.equal(erased.sum((2, 3)), rows * columns)


def test_random_erasing():
    video = torch.zeros(50, 4, 3, 64, 32)
    out, erased = random_erasing(video, 1.0, "noise", inplace=True)
    assert out is video
    area = erased.float().mean((2, 3))
    assert torch.equal(out.any(2), erased) and 0.01 < area.min() < 0.05 and 0.28 < area.max() < 0.36


@pytest.mark.parametrize("erase", [frame_erasure, random_erasing])
def test_erasing_uint8_frames_equals_erasing_normalised_ones(erase):
    statistics = (0.485, 0.456, 0.406), (0.1, 0.09, 0.08)
    pixels = torch.randint(256, (6, 4, 24, 20, 3), dtype=torch.uint8).movedim(-1, 2)
    torch.manual_seed(1)
    wanted, wanted_mask = erase(normalise(pixels, statistics))
    torch.manual_seed(1)
    got, mask = erase(pixels, normalisation=statistics)
    assert torch.equal(mask, wanted_mask) and mask.any() and not torch.equal(got, pixels)
    torch.testing.assert_close(normalise(got, statistics), wanted, rtol=0, atol=0.5 / 255 / 0.08)
    noisy, mask = erase(pixels, fill="noise", normalisation=statistics)
    noise = normalise(noisy, statistics).movedim(2, -1)[mask]
    assert noise.mean(0).abs().max() < 0.15 and (noise.std(0) - 1).abs().max() < 0.15
