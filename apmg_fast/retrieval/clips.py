"""The frames that an embedding is made from."""

from __future__ import annotations

from itertools import chain

from apmg_fast.data.batches.sampling import evaluation_clips
from apmg_fast.data.content import Content, key_frames, read_content
from apmg_fast.data.records import Tracklet
from apmg_fast.retrieval.settings import Sampling


def embedded_frames(tracklet: Tracklet, sampling: Sampling) -> set[int]:
    return set(chain.from_iterable(evaluation_clips(len(tracklet), sampling.test_frames, sampling.sampling)))


def beyond_key(tracklet: Tracklet, sampling: Sampling) -> Content | None:
    """The content of the embedded frames that the tracklet's key does not cover, if there are any."""
    others = embedded_frames(tracklet, sampling).difference(key_frames(len(tracklet)))
    return read_content(tracklet, sorted(others)) if others else None
