"""Results are checked before the work, replace no input, and are whole or an error."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from apmg_fast.data import Dataset, Tracklet
from apmg_fast.metrics import cosine_distances, evaluate, protocols
from apmg_fast.outputs import claimed
from apmg_fast.retrieval.embedder import Embedder
from tests.harness.jobs import COMMAND, files_limited_to


@pytest.fixture
def no_work(monkeypatch):
    return lambda: monkeypatch.setattr(Embedder, "embed", lambda *_, **__: pytest.fail("the work began"))


def test_overwrite_never_replaces_an_input_or_a_model(data, model, embed, no_work, tmp_path, cli):
    run = shutil.copytree(model.with_name("v1-run"), tmp_path / "run")
    (manifest := data / "manifest.csv").write_text("path\nsynthetic006/cam1/t1/0001.jpg\n")
    (link := tmp_path / "link").symlink_to(manifest)
    file, checkpoint = embed(data, "e"), run / "model.safetensors"
    no_work()
    for arguments, target in [
        (["embed", run, "--data", data, "--out"], checkpoint),
        (["embed", run, "--data", data, "--out"], run / "resume.safetensors"),
        (["embed", run, "--data", data, "--out"], run / "run.json"),
        (["embed", run, "--data", data, "--out"], manifest),
        (["embed", run, "--data", link, "--out"], data / "synthetic006" / ".." / "manifest.csv"),
        (["embed", run, "--data", manifest, "--out"], data / "synthetic006/cam1/t1/0001.jpg"),
        (["export", run, "--out"], checkpoint),
        (["search", file, "--report"], file),
        (["search", file, "--report"], manifest),
        (["search", file, "--report"], checkpoint),
    ]:
        before = target.read_bytes()
        assert "choose another name" in cli(*arguments, target, "--overwrite", status=1)
        assert target.read_bytes() == before


def test_two_processes_never_write_one_file(data, model, no_work, tmp_path, cli):
    no_work()
    code = "import pathlib, sys, apmg_fast.outputs as o\nwith o.claimed(pathlib.Path(sys.argv[1])): input('.')"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "e"], stdin=-1, stdout=-1) as other:
        other.stdout.read(1)
        assert "another process is writing" in cli("embed", model, "--data", data, "--out", tmp_path / "e", status=1)
        other.kill()
    with claimed(tmp_path / "e"), pytest.raises(FileExistsError, match="is writing"), claimed(tmp_path / "e"):
        pass


def test_an_output_that_cannot_be_written_is_refused_before_the_work(data, model, no_work, tmp_path, cli, monkeypatch):
    no_work()
    (tmp_path / "file").touch()
    assert "cannot write in" in cli("embed", model, "--data", data, "--out", tmp_path / "file" / "e", status=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=9000))
    assert "MB free" in cli("embed", model, "--data", data, "--out", tmp_path / "new" / "e", status=1)
    assert not (tmp_path / "new").exists()


def test_a_disk_that_fills_keeps_the_old_file_and_the_new_work(data, model, embed, tmp_path, cli):
    path = embed(data, "e", "--test-flip")
    before, arguments = path.read_bytes(), ["embed", model, "--data", data, "--out", path, "--overwrite"]
    with files_limited_to(len(before) - 500):
        (line,) = cli(*arguments, status=1).splitlines()
    assert f"cannot write {path}" in line and path.read_bytes() == before
    assert "12 of the new ones were kept" in cli(*arguments)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_standard_output_is_one_line_and_a_failure(data, tmp_path, unbuffered):
    variables = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    with (tmp_path / "list.csv").open("w") as out, files_limited_to(100):
        result = subprocess.run([*COMMAND, "data", "list", data], stdout=out, stderr=subprocess.PIPE, env=variables)
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 1 and line.startswith("apmg-fast: error:")


def test_a_test_set_past_the_limit_of_a_matrix_is_scored_in_blocks(tmp_path, monkeypatch):
    features, ids, cameras = np.random.default_rng(0).standard_normal((600, 4)), np.arange(600) // 6, np.arange(600) % 3
    wanted = evaluate(cosine_distances(features, features), ids, ids, cameras, cameras)
    test = [Tracklet(str(n), str(ids[n]), str(cameras[n]), "", ["x"]) for n in range(600)]
    monkeypatch.setattr("apmg_fast.metrics.distances.MAX_PAIRS", 1000)
    monkeypatch.setattr(protocols, "_BLOCK", 1)
    scores = protocols.score_features(Dataset("tree", tmp_path, (), (), (), ()).testing_on(test), features)
    assert (scores["mAP"], scores["cmc"]) == (pytest.approx(wanted.mean_ap), wanted.cmc[:50].tolist())


def test_reranking_past_the_limit_is_refused_before_the_work(data, model, no_work, monkeypatch, cli):
    monkeypatch.setattr("apmg_fast.metrics.distances.MAX_PAIRS", 100)
    assert json.loads(cli("evaluate", model, "--data", data, "--json"))["scored"] == 12
    no_work()
    assert "without --rerank" in cli("evaluate", model, "--data", data, "--rerank", status=1)
