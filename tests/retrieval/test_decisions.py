"""Match or no match: the rate that is stated is the one that absent people get."""

import csv
import io
import json

import numpy as np
import pytest

from apmg_fast.cli.main import main
from apmg_fast.metrics import open_set
from apmg_fast.metrics.distances import unit_rows
from apmg_fast.retrieval.embeddings import Origin, Source, label_table, read_embeddings, write_embeddings
from apmg_fast.retrieval.search import search

WIDTH = 24


def seen(people, seed, noise=0.2, looks=0.0):
    """Two tracklets of each of `people`, one from each camera, whose look they take on."""
    draw = np.random.default_rng(seed)
    vectors = np.random.default_rng(0).standard_normal((4000, WIDTH))[np.repeat(people, 2)]
    cameras = np.tile(looks * np.random.default_rng(1).standard_normal((2, WIDTH)), (len(people), 1))
    return unit_rows(vectors + cameras + noise * draw.standard_normal(vectors.shape), np.float32)


@pytest.fixture
def file(tmp_path):
    def write(name, vectors, data="site", **columns):
        rows = range(len(vectors))
        names = [f"{name}{n}" for n in rows]
        labels = {"identity": [f"{name}{n // 2}" for n in rows], "camera": [str(n % 2) for n in rows]}
        table = label_table({"name": names, "key": names, "source": [0] * len(rows), **labels, **columns})
        write_embeddings(
            tmp_path / name, Origin("", "", {}), [Source(data, 0, {data: [data]})], table, WIDTH, [vectors]
        )
        return read_embeddings(tmp_path / name)

    return write


def imported(count, length=40):
    """Each track is an identity, and meets the next few in its camera's video."""
    rows = np.arange(count)
    videos, frames = [f"{n % 2}.mp4" for n in rows], {"first_frame": 5 * rows + 1, "last_frame": 5 * rows + length}
    return {"identity": rows.astype(str), "video": videos, "video_id": videos, "track": rows.astype("u8"), **frames}


def accepted(found):
    return np.mean([found.decision(*matches) == "match" for matches in found.results])


@pytest.mark.parametrize(("rate", "sample"), [(0.01, 4096), (0.1, 4096), (0.02, 512)])
def test_absent_people_match_at_the_stated_rate_and_present_ones_are_kept(file, monkeypatch, rate, sample):
    monkeypatch.setattr(open_set, "_SAMPLE", sample)
    gallery = [file("g", seen(range(800), 1))]
    assert rate / 3 < accepted(search(file("q", seen(range(2000, 4000), 2)), gallery, 1, false_accepts=rate)) < 2 * rate
    assert accepted(search(file("q", seen(range(100), 3)), gallery, 1, false_accepts=rate)) > 0.95


def test_the_gallery_tells_how_many_true_matches_are_kept(file):
    gallery = file("g", seen(range(300), 1, noise=0.5))
    found = search(gallery, [gallery], 1, centre_cameras=False)
    kept = np.mean([best.hit and found.decision(best) == "match" for (best,) in found.results])
    assert 0.2 < kept < 0.9 and found.calibration.kept == pytest.approx(kept, abs=0.01) and f"{kept:.0%}" in found.note


def test_a_gallery_with_no_labels_raises_the_threshold_and_a_copy_does_not(file):
    queries, labelled = file("q", seen([0], 2)), file("g", seen(range(100), 1))
    bare = file("b", seen(range(100, 1000), 3), "other", identity=[None] * 1800)
    alone, twice, larger = (
        search(queries, [labelled, *more], centre_cameras=False) for more in ([], [labelled], [bare])
    )
    assert alone.calibration == twice.calibration and larger.calibration.people == 100
    assert larger.calibration.threshold > alone.calibration.threshold + 0.02


def test_imported_tracks_are_strangers_only_if_they_were_on_screen_together(file):
    gallery = [file("g", seen(range(400), 1, noise=0.1), **imported(800))]  # each person has a track in both videos
    assert accepted(search(file("q", seen(range(2000, 3000), 2)), gallery, 1)) < 0.02
    assert accepted(search(file("q", seen(range(100), 3, noise=0.1)), gallery, 1)) > 0.9
    apart = search(gallery[0], [file("a", seen(range(400), 1), **imported(800, length=2))], 1)
    assert apart.calibration[1:] == (None, 0, None) and apart.decision(*apart.results[0]) is None


def test_a_track_on_screen_with_the_query_is_never_offered(file):
    vectors = seen([0] * 10, 1)
    queries, gallery = file("q", vectors, **imported(20)), file("g", vectors, "other", **imported(20))
    assert {1, 3, 5, 7, 8, 10, 0} <= (offered := {match.item for match in search(queries, [gallery], 99).results[0]})
    assert set(range(20)) - offered == {2, 4, 6}


def test_cameras_that_the_model_does_not_know_are_centred(file):
    vectors = seen(range(60), 1, looks=3)
    new, known = file("n", vectors), file("k", vectors, model_camera=["a"] * 120)
    for gallery, choice, centred in [(new, None, True), (new, False, False), (known, None, False), (known, True, True)]:
        found = search(gallery, [gallery], 1, centre_cameras=choice)
        assert found.centred == centred and np.mean([bool(m[0].hit) for m in found.results]).round(1) == centred
    one_each = (file(name, vectors[n::2], camera=[name] * 60) for n, name in enumerate("ab"))
    assert [m[0].item for m in search(next(one_each), list(one_each), 1).results] == list(range(60))


def test_each_format_has_the_decision_and_the_track_after_the_columns_of_0_1_0(file, capsys, cli):
    gallery, queries = file("g", seen(range(100), 1, 0.05), **imported(200)), file("q", seen([7, 999], 2, 0.05))
    arguments = ["search", queries.path, gallery.path, "--top", 3]
    results = json.loads(cli(*arguments, "--json"))
    assert [result["decision"] for result in results] == ["match", "match", "no match", "no match"]
    assert [m["similarity"] > results[0]["threshold"] for m in results[0]["matches"]] == [True, True, False]
    header, *rows = csv.reader(io.StringIO(cli(*arguments, "--format", "csv")))
    assert ",".join(header) == "query,rank,match,similarity,verdict,decision,video,track,first_frame,last_frame"
    assert ["match", "0.mp4", "14", "71", "110"] in [row[5:] for row in rows[:2]] and rows[2][5] == "no match"
    main(["search", str(queries.path)])
    table, note = capsys.readouterr()
    assert "decision" not in table and "too little to calibrate on" in note and "it has 2" in note
    assert "such as 0.01 for 1%" in cli(*arguments, "--false-accepts", 1, status=1)


def test_open_set_figures_leave_out_what_the_protocol_does():
    people, rows = np.repeat(np.arange(600), 2), np.arange(1200)
    test = open_set.Labelled(seen(range(600), 1), people, rows % 2, rows)
    figures = open_set.score_open_set(test, test, True, False, 0.05)
    assert 0.025 < figures["accepted"] < 0.1 and min(figures["kept"], figures["kept_in_hindsight"]) > 0.95
    unrelated = test._replace(vectors=seen(range(1200), 1)[::2])  # only the query itself is like it
    assert open_set.score_open_set(unrelated, unrelated, False, False, 0.05)["kept"] < 0.01
    one_camera = test._replace(cameras=0 * rows)
    assert open_set.score_open_set(one_camera, one_camera, True, False) is None
    assert open_set.score_open_set(test.take(rows[:70]), test.take(rows[:70]), True, False) is None
