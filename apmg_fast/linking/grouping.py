"""Group tracklets into people, at a threshold that their embeddings suggest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from apmg_fast.linking.linkage import Array, Linkage, nearest, totals
from apmg_fast.linking.space import comparable

_PASSES = 3
_STRANGERS = 3  # the nearest tracklets of other people that make a tracklet's background
_HANDICAP = 0.35  # the share of an unusually high background that is taken off each similarity
_CLEAR_LEAD = 0.25  # over the background, as a share of the way from there to 1


class _Bar(NamedTuple):
    """What one kind of link needs: a `lead` over strangers, which falls by up to `relief` as more tracklets have a
    clear link of that kind, and a `share` of the similarity that such links have."""

    lead: float
    relief: float
    share: float

    def similarity(self, level: float, clear: Array) -> float:
        """`level` is the usual background, and `clear` has the similarity of each tracklet's clear links, or NaN."""
        found = clear[~np.isnan(clear)]
        over_strangers = level + (1 - level) * (self.lead - self.relief * len(found) / len(clear))
        return max(over_strangers, self.share * float(np.median(found))) if len(found) else over_strangers


_WITHIN, _ACROSS = _Bar(lead=0.6, relief=1.0, share=0.55), _Bar(lead=0.25, relief=0.8, share=0.5)
_SHARE_TO_LEARN = 0.7  # a wrong link that is learned becomes a confident one


class Grouping(NamedTuple):
    """`people` count from 0. A tracklet's `confidence` is the score of its link, or NaN if it is alone."""

    people: Array
    confidences: Array
    threshold: float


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


def group(
    vectors: Array, cameras: Array, apart: Array, threshold: float | None = None, to_learn_from: bool = False
) -> Grouping:
    """`vectors` (N, D) are embeddings and `cameras` (N,) numbers from 0. The pairs in `apart` are different people."""
    linkage = Linkage(comparable(vectors, cameras, apart), cameras, apart)
    similarities, items = linkage.neighbours
    same_camera = cameras[items] == cameras[:, None]
    bars = [bar._replace(share=_SHARE_TO_LEARN) if to_learn_from else bar for bar in (_WITHIN, _ACROSS)]
    # Too much is joined at first, so that a person's own tracklets do not pass for strangers.
    linked = linkage.link(float(np.median(similarities[:, 0])) / 2, np.zeros(len(vectors)), 0)
    for number in range(1, _PASSES + 1):
        backgrounds = _backgrounds(linkage, linked.groups)
        level, between = float(np.median(backgrounds)), (backgrounds[:, None] + backgrounds[items]) / 2
        clear = similarities - between > _CLEAR_LEAD * (1 - between)
        # In one camera a tracklet's best link is often the next piece of its track, and closer than any other.
        usual = np.ma.masked_array(similarities, ~(clear & same_camera)).mean(1).filled(np.nan)
        best = np.ma.masked_array(similarities, ~(clear & ~same_camera)).max(1).filled(np.nan)
        within = bars[0].similarity(level, usual)
        across = bars[1].similarity(level, best) if cameras.max() else within
        if not to_learn_from:  # below the usual background, most of those seen once would join a stranger
            within, across = max(within, level), max(across, level)
        used = across = round(across, 3)
        if number == _PASSES and threshold is not None:
            used = threshold
        linked = linkage.link(used, _HANDICAP * (backgrounds - level), within - across)
    return Grouping(linked.groups, np.where(np.isinf(linked.scores), np.nan, linked.scores.clip(max=1)), used)
