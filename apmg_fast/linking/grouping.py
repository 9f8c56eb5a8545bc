"""Group tracklets into people, at a threshold that their embeddings suggest. docs/linking.md has the reasons."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from apmg_fast.linking.linkage import Array, Linkage, nearest, totals
from apmg_fast.metrics.centring import centred

_MANY, _AXES = 8192, 512  # past this many tracklets, they are compared along this many principal axes
_PASSES = 3
_STRANGERS = 3  # the nearest tracklets of other people that make a tracklet's background
_HANDICAP = 0.35  # the share of an unusually high background that is taken off each similarity
_CLEAR_LEAD = 0.25
# The lead that a link needs if no tracklet has a clear partner of its kind, and what it falls by if all have.
_ACROSS, _WITHIN = (0.25, 0.8), (0.6, 1.0)


class Grouping(NamedTuple):
    """`people` count from 0. A tracklet's `confidence` is the score of its link, or NaN if it is alone."""

    people: Array
    confidences: Array
    threshold: float


def comparable(vectors: Array, cameras: Array) -> Array:
    """Unit vectors without what all tracklets, or all of a camera's, have in common."""
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)
    if len(vectors) <= _MANY or vectors.shape[1] <= _AXES:
        return centred(vectors - mean, cameras)
    sample = torch.from_numpy(vectors[:: len(vectors) // _MANY] - mean)
    axes = torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -_AXES:].numpy()
    return centred(vectors @ axes - mean @ axes, cameras)


def _backgrounds(linkage: Linkage, groups: Array) -> Array:
    """Each tracklet's mean similarity to the nearest strangers. Where its own group fills its list, the group's."""
    similarities, items = linkage.neighbours
    strangers = groups[items] != groups[:, None]
    strangers &= strangers.cumsum(1) <= _STRANGERS
    backgrounds = (similarities * strangers).sum(1) / strangers.sum(1).clip(1)
    if (crowded := ~strangers.any(1)).any() and groups.max():
        means = (totals(linkage.vectors, groups) / np.bincount(groups)[:, None]).astype(np.float32)
        large, places = np.unique(groups[crowded], return_inverse=True)
        backgrounds[crowded] = nearest(means, large, _STRANGERS).similarities.mean(1)[places]
    return backgrounds


def _bar(level: float, clear: Array, leads: tuple[float, float]) -> float:
    return level + (1 - level) * (leads[0] - leads[1] * float(clear.any(1).mean()))


def group(vectors: Array, cameras: Array, apart: Array, threshold: float | None = None) -> Grouping:
    """`vectors` (N, D) are embeddings and `cameras` (N,) numbers from 0. The pairs in `apart` are different people."""
    linkage = Linkage(comparable(vectors, cameras), cameras, apart)
    similarities, items = linkage.neighbours
    same_camera = cameras[items] == cameras[:, None]
    floor = float(np.median(similarities[:, 0])) / 2
    # Too much is joined at first, so that a person's own tracklets do not pass for strangers.
    linked = linkage.link(floor, np.zeros(len(vectors)), 0)
    for number in range(1, _PASSES + 1):
        backgrounds = _backgrounds(linkage, linked.groups)
        level, between = float(np.median(backgrounds)), (backgrounds[:, None] + backgrounds[items]) / 2
        clear = similarities - between > _CLEAR_LEAD * (1 - between)
        within = max(floor, _bar(level, clear & same_camera, _WITHIN))
        across = max(floor, _bar(level, clear & ~same_camera, _ACROSS)) if cameras.max() else within
        used = across = round(across, 3)
        if number == _PASSES and threshold is not None:
            used = threshold
        linked = linkage.link(used, _HANDICAP * (backgrounds - level), within - across)
    return Grouping(linked.groups, np.where(np.isinf(linked.scores), np.nan, linked.scores.clip(max=1)), used)
