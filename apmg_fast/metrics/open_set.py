"""Match or no match: the similarity that the best of a gallery reaches for a stated share of absent people."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from apmg_fast.metrics.centring import camera_sums, less_offsets, pooled_offsets

FALSE_ACCEPTS = 0.01
MIN_PEOPLE = 20  # with 10, the measured rate was three times the stated one

_SAMPLE, _RUN = 4096, 64  # tracklets; neighbours share people and moments, as they do in the whole gallery
_BLOCK = 512  # rows of similarities held at once
_COUNTED = 10  # tracklets above a threshold, from which on it is counted rather than extrapolated
_CAUTION = 30  # people. An estimate from this few is about twice too bold, so it aims at half the rate.
_SPLITS = 5

Relation = Callable[[NDArray[Any], NDArray[Any]], NDArray[np.bool_]]


class Calibration(NamedTuple):
    """`threshold` is None if the `people` who have a known stranger in the gallery are too few.

    `kept` is the share of tracklets with another of their person that reach it with one, if enough people have two.
    """

    false_accepts: float
    threshold: float | None
    people: int
    kept: float | None = None


def require_rate(false_accepts: float) -> None:
    if not 1e-4 <= false_accepts <= 0.5:
        raise ValueError(f"false_accepts is a share from 0.0001 to 0.5, such as 0.01 for 1%; got {false_accepts:g}")


def sample(count: int) -> list[range]:
    """The runs of a gallery's rows to calibrate on, so that the cost has a bound."""
    starts = np.random.default_rng(0).permutation(np.arange(0, count, _RUN))[: _SAMPLE // _RUN]
    return [range(start, min(start + _RUN, count)) for start in sorted(starts.tolist())]


def _fisher(similarities: Any) -> NDArray[np.float64]:
    return np.arctanh(np.clip(similarities, -0.9999, 0.9999, dtype=np.float64))


def _threshold(best: NDArray[Any], compared: NDArray[Any], candidates: int, rate: float) -> float:
    """Each of `best` is the highest of `compared` strangers' similarities; `candidates` must exceed it at `rate`.

    If one stranger stays below a similarity with probability exp(-hazard), n of them do with exp(-n * hazard).
    """
    order = np.argsort(-best)
    best, hazards = best[order], np.cumsum(1 / np.cumsum(compared[order][::-1])[::-1])  # Nelson-Aalen
    wanted = -np.log1p(-rate) / candidates
    if (above := hazards.searchsorted(wanted)) >= _COUNTED:
        return float(best[above - 1])
    # Further out, the upper half is continued as an exponential tail of Fisher's z.
    half = len(best) // 2
    z, rarity = _fisher(best[:half]), -np.log(hazards[:half])
    return float(np.tanh(z.mean() + z.std() / rarity.std() * (-np.log(wanted) - rarity.mean())))


def _best(similarities: NDArray[Any], related: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The rows that are related to any other, their best similarity to one, and how many those are."""
    counts = related.sum(1)
    rows = np.flatnonzero(counts)
    return rows, similarities.max(1, where=related, initial=-1)[rows], counts[rows]


def calibrate(
    vectors: NDArray[Any], people: NDArray[Any], comparable: Relation, candidates: int, false_accepts: float
) -> Calibration:
    """Let each of some unit `vectors` of a gallery play an absent query. A real one has `candidates` to choose from.

    `comparable(ones, others)` tells, for indices that broadcast, where `people` is known to be right about a pair.
    """
    rows = np.arange(len(vectors))
    known, same = comparable(rows[:, None], rows) & (rows[:, None] != rows), people[:, None] == people
    strangers = known & ~same
    if (count := len(np.unique(people[strangers.any(1)]))) < MIN_PEOPLE:
        return Calibration(false_accepts, None, count)
    similarities = vectors @ vectors.T
    _, best, compared = _best(similarities, strangers)
    threshold = _threshold(best, compared, max(candidates, 1), false_accepts * count / (count + _CAUTION))
    rows, best, _ = _best(similarities, known & same)
    kept = float((best > threshold).mean()) if len(np.unique(people[rows])) >= MIN_PEOPLE else None
    return Calibration(false_accepts, threshold, count, kept)


def rescaled(
    threshold: float, vectors: NDArray[Any], people: NDArray[Any], rows: Any, stand_ins: NDArray[Any]
) -> float:
    """The threshold for another kind of query, from `stand_ins` of that kind for the tracklets at `rows`.

    A photo is less like anyone than a tracklet is, so it would seldom reach the tracklets' threshold.
    """
    others = people[rows, None] != people
    new, old = (_fisher(np.where(others, v @ vectors.T, -1).max(1)).mean() for v in (stand_ins, vectors[rows]))
    return float(np.tanh(_fisher(threshold) * new / old)) if min(new, old) > 0 else threshold


class Labelled(NamedTuple):
    """Unit vectors, with labels as numbers from 0. `people` is -1 for a distractor, and `keys` agree for copies."""

    vectors: NDArray[Any]
    people: NDArray[Any]
    cameras: NDArray[Any]
    keys: NDArray[Any]

    def take(self, rows: Any) -> Labelled:
        return Labelled(*(column[rows] for column in self))

    def centred_for(self, gallery: Labelled, cameras: int) -> Labelled:
        sums = camera_sums(gallery.vectors, gallery.cameras, cameras)
        offsets = pooled_offsets(sums, np.bincount(gallery.cameras, minlength=cameras))
        return self._replace(vectors=less_offsets(self.vectors, offsets, self.cameras))


def _outcomes(queries: Labelled, gallery: Labelled, cross_camera: bool) -> list[NDArray[Any]]:
    """Each query's best similarity, whether that is to its own person, and whether it could have been."""
    blocks = []
    for start in range(0, len(queries.vectors), _BLOCK):
        block = queries.take(slice(start, start + _BLOCK))
        own, hidden = block.people[:, None] == gallery.people, block.keys[:, None] == gallery.keys
        if cross_camera:
            hidden |= own & (block.cameras[:, None] == gallery.cameras)
        similarities = np.where(hidden, -np.inf, block.vectors @ gallery.vectors.T)
        best, theirs = similarities.max(1), own & ~hidden
        blocks.append((best, np.where(own, -np.inf, similarities).max(1) < best, theirs.any(1)))
    return list(map(np.concatenate, zip(*blocks, strict=True)))


def _half(queries: Labelled, gallery: Labelled, cross_camera: bool, rate: float) -> list[float] | None:
    known = gallery.take(np.concatenate(sample(len(gallery.vectors))))
    known = known.take(known.people >= 0)
    threshold = calibrate(
        known.vectors, known.people, lambda a, b: known.keys[a] != known.keys[b], len(gallery.vectors), rate
    ).threshold
    best, right, present = _outcomes(queries, gallery, cross_camera)
    absent = ~np.isin(queries.people, gallery.people)
    if threshold is None or not present.any():
        return None
    hindsight = np.quantile(best[absent], 1 - rate, method="higher")
    return [(best[absent] > threshold).mean(), *((right & (best > t))[present].mean() for t in (threshold, hindsight))]


def score_open_set(
    queries: Labelled, gallery: Labelled, cross_camera: bool, centre: bool, false_accepts: float = FALSE_ACCEPTS
) -> dict[str, Any] | None:
    """Take half of the queries' people out of the gallery, calibrate on the rest, and judge every query.

    The figures are means over both halves of several random splits. None if there is too little to calibrate on.
    """
    people, random, figures = np.unique(queries.people[queries.people >= 0]), np.random.default_rng(0), []
    queries, cameras = queries.take(queries.people >= 0), max(queries.cameras.max(), gallery.cameras.max()) + 1
    for _ in range(_SPLITS):
        for absent in np.array_split(random.permutation(people), 2):
            sides = [queries, rest := gallery.take(~np.isin(gallery.people, absent))]
            if not len(absent) or len(np.unique(rest.people)) < MIN_PEOPLE:
                return None
            asking, rest = (side.centred_for(rest, cameras) if centre else side for side in sides)
            if (half := _half(asking, rest, cross_camera, false_accepts)) is None:
                return None
            figures.append(half)
    means = dict(zip(("accepted", "kept", "kept_in_hindsight"), np.mean(figures, 0).tolist(), strict=True))
    return {"false_accepts": false_accepts, **means, "centred": centre}
