"""Intervals over identities, and `compare`."""

import dataclasses
import json
import shutil
import tempfile

import numpy as np
import pytest
from scipy import stats

from apmg_fast.data import read_dataset
from apmg_fast.data.content import read_contents
from apmg_fast.metrics.intervals import by_identity, interval, paired_interval
from apmg_fast.metrics.protocols import score_features


def test_the_interval_draws_whole_identities():
    rng = np.random.default_rng(1)
    counts, skill = rng.integers(1, 12, 60), rng.random(60)
    precisions = np.repeat(skill, counts)
    got = interval(by_identity(np.repeat(np.arange(60), counts), precisions, precisions > 0.5))

    def mean(counts, skill, axis):
        return (counts * skill).sum(axis) / counts.sum(axis)

    for name, values in [("mAP", skill), ("rank1", skill > 0.5)]:
        wanted = stats.bootstrap((counts, values), mean, paired=True, method="percentile", random_state=rng)
        assert got[name] == pytest.approx(wanted.confidence_interval, abs=0.01)
    assert interval(by_identity([7, 7], [0.5, 1], [False, True])) is None


def test_pairing_cancels_what_is_hard_for_both():
    skill = np.linspace(0, 0.9, 20)
    first, second = (by_identity(range(20), skill + gain, skill > 0.5) for gain in (0, 0.01))
    assert paired_interval(first, second) == {"mAP": pytest.approx([0.01, 0.01]), "rank1": [0, 0]}


def test_a_test_set_is_its_frames_and_how_they_are_grouped(figures):
    dataset = read_dataset(figures)
    features = np.random.default_rng(0).normal(size=(len(dataset.test), 4))

    def scores(test, features):
        return score_features(dataset.testing_on(test), features, contents=read_contents(test))

    original = scores(dataset.test, features)
    table = original["by_identity"]
    assert np.average(table["mAP"], weights=table["queries"]) == pytest.approx(original["mAP"])
    assert np.average(table["rank1"], weights=table["queries"]) == pytest.approx(original["rank1"])
    renamed = [dataclasses.replace(t, name=f"x{t.name}", identity=t.identity[::-1]) for t in dataset.test]
    same = scores(renamed[::-1], features[::-1])
    assert same["test_set"] == original["test_set"] and same["by_identity"]["mAP"] == pytest.approx(table["mAP"])
    for change in ({"identity": renamed[-1].identity}, {"camera": renamed[1].camera}, {"frames": ["0001.jpg"]}):
        other = [dataclasses.replace(renamed[0], **change), *renamed[1:]]
        assert scores(other, features)["test_set"] != original["test_set"]


@pytest.mark.parametrize("trained", ["apmg_tiny"], indirect=True)
def test_compare(trained, figures, tmp_path, cli):
    other, metrics = tmp_path / "other", json.loads((trained / "metrics.json").read_text())
    shutil.copytree(trained, other)
    record = json.loads((other / "run.json").read_text())
    record["settings"]["seed"] = 5
    (other / "run.json").write_text(json.dumps(record))
    result = json.loads(cli("compare", trained, other, "--json"))
    assert result["settings"] == {"seed": [0, 5]} and result["interval"] == {"mAP": [0, 0], "rank1": [0, 0]}

    def saved(*command):
        with tempfile.NamedTemporaryFile("w", dir=tmp_path, delete=False) as file:
            file.write(cli(*command, "--data", figures, "--json"))
        return file.name

    np.save(tmp_path / "right.npy", np.eye(4).repeat(3, 0))
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(12, 4)))
    files = [saved("score", "--features", tmp_path / name) for name in ("right.npy", "noise.npy")]
    result = json.loads(cli("compare", *files, "--json"))
    assert result["interval"]["mAP"][0] < result["difference"]["mAP"] < result["interval"]["mAP"][1] < 0

    text = cli("compare", trained, saved("evaluate", trained, "--test-flip"))
    assert "test_flip" in text and f"{metrics['mAP']:.4f}" in text and "leaves out seed noise" in text
    refused = cli("compare", trained, saved("evaluate", trained, "--exclude", "self"), status=1)
    assert "not scored on the same queries" in refused
    (other / "metrics.json").write_text(json.dumps(metrics | {"test_set": "0" * 32}))
    assert "not scored on the same queries" in cli("compare", trained, other, status=1)
    (other / "metrics.json").write_text('{"mAP": 0.5}')
    assert "has no scores for each identity" in cli("compare", trained, other, status=1)
    assert "not a finished run" in cli("compare", trained, tmp_path, status=1)
