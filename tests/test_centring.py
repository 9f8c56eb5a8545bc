import numpy as np
import pytest

from apmg_fast.metrics.centring import centred
from apmg_fast.metrics.distances import unit_rows


def test_centring_finds_people_behind_their_cameras_and_spares_a_lone_tracklet():
    draw = np.random.default_rng(0)
    people, looks = draw.standard_normal((60, 32)), 2 * draw.standard_normal((3, 32))
    vectors = unit_rows(np.concatenate([people + looks[0], people + looks[1], people[:1] + looks[2]]), np.float32)
    after = centred(vectors, ["hall"] * 60 + [None] * 60 + ["door"])
    partners = [(rows[:60] @ rows.T - 2 * np.eye(60, 121)).argmax(1) == np.arange(60, 120) for rows in (vectors, after)]
    assert not partners[0].any() and partners[1].all()
    assert np.linalg.norm(after, axis=1) == pytest.approx(1) and after[-1] == pytest.approx(vectors[-1], abs=1e-6)
    with pytest.raises(ValueError, match="2 labels for 121"):
        centred(vectors, "ab")
