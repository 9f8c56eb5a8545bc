"""Grouping, on made-up embeddings."""

import numpy as np
import pytest
from scipy.cluster import hierarchy

from apmg_fast.linking import space
from apmg_fast.linking.grouping import group
from apmg_fast.linking.linkage import Linkage
from apmg_fast.linking.scoring import pair_scores

NO_PAIRS = np.empty((0, 2), np.int64)


def sightings(counts, cameras=4, noise=0.6, width=96, seed=0):
    """Unit vectors, their people and their cameras. Each camera shifts its vectors as much as a person does."""
    rng, people = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    seen_by = np.arange(len(people)) % cameras
    looks, shifts, own = (rng.normal(size=(count, width)) for count in (len(counts), cameras, len(people)))
    vectors = 1 + looks[people] + shifts[seen_by] + noise * own
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), people, seen_by


def together(labels):
    return labels[:, None] == labels


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
def test_linkage_equals_scipys_average_linkage(threshold):
    vectors = np.random.default_rng(0).normal(size=(120, 8))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    got = Linkage(vectors, np.zeros(120, int), NO_PAIRS).link(threshold, np.zeros(120), 0).groups
    wanted = hierarchy.fcluster(hierarchy.linkage(vectors, "average", "cosine"), 1 - threshold, "distance")
    assert 1 < wanted.max() < 100 and np.array_equal(together(got), together(wanted))


@pytest.mark.parametrize(
    ("counts", "cameras"),
    [([3] * 40, 4), ([1, 3] * 30, 4), ([1, 2] * 30, 1), ([60] * 12, 4), ([80] + [1, 4] * 40, 4)],
    ids=["usual", "half-seen-once", "one-camera", "more-tracklets-than-neighbours", "one-regular"],
)
def test_it_finds_the_people_at_its_own_threshold(counts, cameras):
    vectors, people, seen_by = sightings(counts, cameras)
    found = group(vectors, seen_by, NO_PAIRS)
    assert np.array_equal(together(found.people), together(people))
    alone = np.array(counts)[people] == 1
    assert np.array_equal(np.isnan(found.confidences), alone) and (found.confidences[~alone] > found.threshold).all()


@pytest.mark.parametrize("cameras", [1, 4])
def test_strangers_are_not_linked(cameras):
    vectors, _, seen_by = sightings([1] * 80, cameras)
    assert group(vectors, seen_by, NO_PAIRS).people.max() == 79


def test_tracks_on_screen_together_are_not_joined_through_a_third():
    vectors, _, seen_by = sightings([3] * 20)
    people = group(vectors, seen_by, np.array([[0, 1]])).people
    assert people[0] != people[1] and people[2] in people[:2] and people.max() == 20


def test_order_does_not_matter_and_the_reported_threshold_repeats_the_result():
    vectors, _, seen_by = sightings([1, 2, 5] * 20, noise=1.3)
    found, order = group(vectors, seen_by, NO_PAIRS), np.random.default_rng(0).permutation(len(vectors))
    assert np.array_equal(
        together(group(vectors[order], seen_by[order], NO_PAIRS).people), together(found.people[order])
    )
    same, strict = (group(vectors, seen_by, NO_PAIRS, found.threshold + more).people for more in (0, 0.1))
    assert np.array_equal(same, found.people) and strict.max() > same.max()


def test_many_tracklets_are_compared_along_principal_axes(monkeypatch):
    monkeypatch.setattr(space, "_MANY", 100)
    monkeypatch.setattr(space, "_AXES", 64)
    vectors, people, seen_by = sightings([4] * 50, noise=0.4)
    assert space.comparable(vectors, seen_by, NO_PAIRS).shape == (200, 64)
    assert np.array_equal(together(group(vectors, seen_by, NO_PAIRS).people), together(people))


def test_a_model_that_uses_few_axes_does_not_join_strangers():
    vectors, people, seen_by = sightings([3] * 24, noise=0.4)
    vectors[:, 4:] /= 8
    assert pair_scores(group(vectors, seen_by, NO_PAIRS).people, people)["precision"] > 0.9


def test_few_people_are_linked_where_known_strangers_are_unlike():
    vectors, people, seen_by = sightings([12] * 3, cameras=1)
    apart = np.argwhere(people[:, None] < people)[::5]
    assert np.array_equal(together(group(vectors, seen_by, apart).people), together(people))


def test_pair_scores():
    assert pair_scores([1, 1, 1, 2, 1], ["a", "a", "b", "b", None]) == {"precision": 1 / 3, "recall": 0.5, "f1": 0.4}
    assert pair_scores([1, 1], ["a", "b"]) is None
