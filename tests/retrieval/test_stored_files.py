"""Files written by earlier releases must keep opening. Add to tests/stored with each format version; never replace."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from apmg_fast import archive, load
from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.data.transforms import random_erasing
from apmg_fast.files import replacing
from apmg_fast.models.checkpoint import load_checkpoint
from apmg_fast.ops.pixels import normalise
from apmg_fast.retrieval.embeddings import read_embeddings

STORED = Path(__file__).parents[1] / "stored"


def probe():
    """The clip whose embedding each stored file holds."""
    return (np.arange(3 * 32 * 16 * 3, dtype=np.int64) ** 2 % 251).astype(np.uint8).reshape(3, 32, 16, 3)


@pytest.mark.parametrize("name", ["v1-apmg", "v1-mitwa", "v2-apmg"])
def test_a_checkpoint_alone_gives_its_stored_embedding(name, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # so that no download can happen
    stored = read_embeddings(STORED / f"{name}.embeddings.safetensors")
    assert (stored.names, stored.identities, stored.cameras) == (["probe"], [None], ["cam2"])
    embedder = load(STORED / f"{name}.safetensors", device="cpu")
    np.testing.assert_allclose(embedder.embed([probe()], stored.cameras), stored.rows(), atol=1e-5)


def test_a_run_that_version_1_stopped_is_resumed(tmp_path, figures, cli, monkeypatch):
    def erase_floats(video, probability, normalisation, **options):
        """The losses below are for erased pixels of exactly 127.5, which uint8 cannot hold."""
        return random_erasing(normalise(video, normalisation), probability, **options)

    monkeypatch.setattr("apmg_fast.training.learner.random_erasing", erase_floats)
    run = shutil.copytree(STORED / "v1-run", tmp_path / "run")
    assert "unfinished" in cli("evaluate", run, "--data", figures)
    write_synthetic(other := tmp_path / "other", train=6, test=4, frames=5, seed=1)
    assert "has other frames" in cli("train", "--out", run, "--resume", "--data", other, status=1)
    cli("train", "--out", run, "--resume", "--data", figures)
    losses = [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([4.2825857, 3.5770779, 3.4918537], rel=1e-4)  # as version 0.1.0 went on


def test_a_version_1_checkpoint_still_knows_its_cameras_and_people(figures, tmp_path, cli):
    checkpoint = STORED / "v1-run" / "model.safetensors"
    report = json.loads(cli("evaluate", checkpoint, "--data", figures, "--json"))
    assert report["known_cameras"] == ["cam1", "cam2", "cam3"]
    assert "trained on every identity" in cli("evaluate", checkpoint, "--data", figures / "train", status=1)
    rest = shutil.copytree(figures / "train", tmp_path / "rest", ignore=shutil.ignore_patterns("synthetic000"))
    assert "5 test identities bear a training identity's name" in cli("evaluate", checkpoint, "--data", rest)


def test_version_2_keeps_each_tracklets_labels_and_the_training_frames():
    stored = read_embeddings(STORED / "v2-apmg.embeddings.safetensors")
    (row,) = stored.table.to_pylist()
    wanted = {"video": "hall.mp4", "track": 2**63 + 1, "first_frame": 7, "last_frame": 9, "frames": 3}
    assert {name: row[name] for name in wanted} == wanted and len(row["key"]) == 32 and stored.sources[0].sketch
    saved = load_checkpoint(STORED / "v2-apmg.safetensors")
    assert saved.steps == (6, 6) and len(saved.site.trained["cam1"]) == 6 * 5 * 8 and saved.site.tested


def test_other_files_are_refused_with_the_reason(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    (tmp_path / "cut").write_bytes((STORED / "v1-apmg.safetensors").read_bytes()[:-9])
    for path, message in [
        (tmp_path / "pickle", "not a safetensors file"),
        (tmp_path / "cut", "damaged"),
        (STORED / "v1-apmg.embeddings.safetensors", "it holds embeddings"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(path)
    monkeypatch.setitem(archive.VERSIONS, "checkpoint", 0)
    with pytest.raises(ValueError, match=r"format version 1.*upgrade"):
        load(STORED / "v1-apmg.safetensors")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"), replacing(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
