import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apmg_fast import metrics
from bench.baselines import dense_rerank


def by_sorting(distances, ids, cameras, ap, exclude, ignore):
    """The definition, for queries that are the gallery; a tie puts the wrong match first."""
    averages, firsts = [], []
    for query, row in enumerate(distances):
        out = {"same_camera": (ids == ids[query]) & (cameras == cameras[query]), "self": np.arange(len(ids)) == query}
        kept = ~ignore & ~out.get(exclude, np.False_)
        hits = [hit for _, hit in sorted(zip(row[kept], ids[kept] == ids[query], strict=True))]
        precision = [1.0] + [np.mean(hits[: rank + 1]) for rank in range(len(hits))]
        before = 0 if ap == "trapezoid" else 1
        if any(hits):
            averages.append(np.mean([(precision[r + 1] + precision[r + before]) / 2 for r in np.flatnonzero(hits)]))
            firsts.append(hits.index(True))
    return np.mean(averages), np.array(firsts)


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from(["step", "trapezoid"]), st.sampled_from(["same_camera", "self", "none"]))
def test_counting_equals_sorting(seed, ap, exclude):
    rng = np.random.default_rng(seed)
    distances, ids, cameras = rng.integers(0, 12, (30, 30)), rng.integers(0, 9, 30), rng.integers(0, 2, 30)
    ignore = rng.random(30) < 0.2
    scores = metrics.evaluate(distances, ids, ids, cameras, cameras, ap, exclude, ignore)
    mean_ap, firsts = by_sorting(distances, ids, cameras, ap, exclude, ignore)
    assert scores.mean_ap == pytest.approx(mean_ap) and (scores.scored, scores.skipped) == (
        len(firsts),
        30 - len(firsts),
    )
    assert scores.cmc[:30] == pytest.approx([(firsts <= rank).mean() for rank in range(30)])


def test_the_querys_own_camera_is_not_a_hit():
    scores = metrics.evaluate(torch.tensor([[0.0, 0.1, 0.2]]).bfloat16(), ["a"], ["a", "b", "a"], [1], [1, 2, 2])
    assert (scores.mean_ap, scores.rank(1), scores.rank(2)) == (0.5, 0, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_ids": [1, 2, 3]}, "query_ids has shape"),
        ({"gallery_cameras": [1]}, "gallery_cameras has shape"),
        ({"distances": [[0, 1], [np.nan, 0]]}, "NaN in row 1"),
        ({"gallery_ids": [3, 4]}, "no query has a match"),
        ({"gallery_cameras": [0, 0]}, 'one camera, use exclude="self"'),
        ({"gallery_ids": ["1", "2"]}, "both be numbers or both be text"),
        ({"gallery_ids": [2, 1], "exclude": "self"}, "the same list"),
        ({"ignore": [0, 1]}, "boolean mask"),
        ({"ap": "area"}, "step or trapezoid"),
    ],
)
def test_bad_input_is_never_a_score(changes, message):
    good = {"distances": np.eye(2), "query_ids": [1, 2], "gallery_ids": [1, 2]}
    with pytest.raises(ValueError, match=message):
        metrics.evaluate(**good | {"query_cameras": [0, 0], "gallery_cameras": [1, 1]} | changes)


def test_rank_20_of_a_gallery_of_5():
    scores = metrics.evaluate([[1, 2, 3, 4, 5]], [9], [0, 1, 2, 3, 9], [0], [1] * 5)
    assert scores.cmc[:6].tolist() == [0, 0, 0, 0, 1, 1] and scores.cmc[19] == scores.rank(20) == scores.rank(500) == 1


@pytest.mark.parametrize("gallery", [[7, 1, 2, 3], [1, 2, 3, 7]])
def test_equal_distances_count_against_the_match(gallery):
    assert metrics.evaluate(np.ones((1, 4)), [7], gallery, [0], [1] * 4).mean_ap == 0.25


@pytest.mark.parametrize(("queries", "items", "k1", "k2"), [(30, 170, 20, 6), (20, 60, 7, 1), (2, 5, 20, 6)])
def test_sparse_reranking_equals_the_dense_method(queries, items, k1, k2):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(12, 16))[rng.integers(0, 12, queries + items)] + rng.normal(size=(queries + items, 16))
    query, gallery = points[:queries], points[queries:]
    np.testing.assert_allclose(metrics.rerank(query, gallery, k1, k2), dense_rerank(query, gallery, k1, k2), atol=1e-5)


def test_reranking_survives_identical_features():
    assert np.isfinite(metrics.rerank(np.ones((30, 4)), np.ones((40, 4)))).all()


def test_reranking_memory_is_bounded_or_refused():
    import tracemalloc

    points = np.random.default_rng(0).normal(size=(12_000, 8))
    tracemalloc.start()
    metrics.rerank(points[:10], points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(points) ** 2  # one dense matrix would take four times this
    with pytest.raises(ValueError, match="limit of 1,000,000,000 pairs"):
        metrics.rerank(np.ones((19_800, 2)), np.ones((121_800, 2)))
