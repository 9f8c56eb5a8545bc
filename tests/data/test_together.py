"""Tracks that were on screen together."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from apmg_fast.data.together import COLUMNS, Appearances


@pytest.mark.parametrize("count", [0, 1, 90])
def test_the_sweep_finds_what_comparing_every_pair_does(count):
    draw = random.Random(count)
    rows = [
        [draw.choice("ab"), 2**64 - draw.randint(1, 9), first := draw.randint(0, 40), first + draw.randint(0, 9)]
        for _ in range(count)
    ]
    for row in rows[::7]:
        row[draw.randrange(4)] = None
    wanted = [
        [i, j]
        for (i, a), (j, b) in itertools.combinations(enumerate(rows), 2)
        if None not in a + b and a[0] == b[0] and a[1] != b[1] and {*range(a[2], a[3] + 1)} & {*range(b[2], b[3] + 1)}
    ]
    lists, everyone = [[row[n] for row in rows] for n in range(4)], np.arange(count)
    for columns in (lists, [pa.chunked_array([c], kind) for c, kind in zip(lists, COLUMNS.values(), strict=True)]):
        appearances = Appearances(*columns)
        assert sorted(appearances.pairs().tolist()) == wanted
        assert np.argwhere(np.triu(appearances.together(everyone[:, None], everyone))).tolist() == wanted


def test_a_long_video_costs_only_its_pairs():
    tracks = np.arange(100_000)
    assert len(Appearances(["a"] * len(tracks), tracks, 10 * tracks, 10 * tracks + 20).pairs()) == 2 * len(tracks) - 3
