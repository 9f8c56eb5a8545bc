"""Resuming loses nothing, and never mixes one run's data or results with another's."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.errors import StoppedError
from apmg_fast.training import loop
from apmg_fast.training.learner import Learner
from apmg_fast.training.run_folder import STATE
from apmg_fast.training.splits import read_splits
from tests.harness.jobs import files_limited_to, small_flags, small_job


@pytest.fixture
def data(figures, tmp_path):
    return shutil.copytree(figures, tmp_path / "data")


@pytest.fixture
def steps(monkeypatch):
    """An entry for each step taken."""
    taken, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *arguments: taken.append(1) or step(*arguments))
    return taken


@pytest.fixture
def stopped(data, tmp_path, monkeypatch):
    """A run on `data` that saved after the first of its two epochs."""
    save = loop.Run._save

    def save_and_stop(run):
        save(run)
        raise StoppedError(run.progress.step, 15)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(loop.Run, "_save", save_and_stop)
        loop.train(small_job(data), tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("command", [["train"], ["ablate", "--set", "table3"]])
def test_training_frames_in_the_test_set_are_refused_before_any_work(data, tmp_path, cli, steps, command):
    shutil.copytree(data / "train/synthetic001/cam2/t1", copy := data / "test/synthetic007/cam2/t2")
    (copy / "0001.jpg").unlink()
    message = cli(*command, *small_flags(tmp_path, data), "--out", tmp_path / "out", status=1)
    assert (
        "test/synthetic007/cam2/t2 has the same frames as" in message and not steps and not (tmp_path / "out").exists()
    )


def swap(one, other):
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: shutil.rmtree(data) or write_synthetic(data, 6, 4, 5, seed=1), "has other frames"),
        (lambda data: swap(data / "train/synthetic002", data / "test/synthetic008"), "synthetic002/cam1/t1 is new or"),
        (lambda data: swap(data / "train/synthetic002/cam3", data / "train/synthetic003/cam3"), "has other frames"),
        (lambda data: [path.unlink() for path in data.glob("train/*/*/*/0002.jpg")], "18 of its 90 frames are gone"),
    ],
)
def test_resuming_on_other_data_is_refused(stopped, data, cli, steps, change, message):
    change(data)
    assert message in cli("train", "--out", stopped, "--resume", status=1) and not steps


def test_a_model_without_its_state_stays_and_says_that_it_is_unfinished(stopped, data, cli):
    (stopped / STATE).unlink()
    before = (stopped / "model.safetensors").read_bytes()
    assert "no training state" in cli("train", "--out", stopped, "--resume", status=1)
    assert (stopped / "model.safetensors").read_bytes() == before
    assert "unfinished: it is from step 2 of 4" in cli("evaluate", stopped, "--data", data)


@pytest.mark.parametrize("part", ["train", "validation", "test"])
@pytest.mark.parametrize("remedy", ["delete", "repair"])
def test_a_bad_frame_is_named_and_the_run_goes_on_from_that_step(data, tmp_path, cli, steps, part, remedy):
    settings = {"epochs": 4, "validation": 0.3, "validate_every": 2, "identities_per_batch": 2}
    job = small_job(data, **settings)
    splits = read_splits(job)
    _, tracklet, frames = loop.Run(job, splits, tmp_path, loop.pick_device("cpu")).sampler.batch(1)[0]
    chosen = {"train": (tracklet, frames[1]), "validation": (splits.held[0], 0), "test": (splits.test.test[0], 2)}
    bad = data / chosen[part][0].path(chosen[part][1])
    good = bad.read_bytes()
    bad.write_bytes(good[:700])
    message = cli("train", *small_flags(tmp_path, data, **settings), "--out", run := tmp_path / "run", status=1)
    assert str(bad) in message and f"from step {len(steps)} with --resume" in message and steps
    bad.unlink() if remedy == "delete" else bad.write_bytes(good)
    cli("train", "--out", run, "--resume")
    log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert len(steps) == 8 and ["validation_mAP" in record for record in log] == [False, True, False, True]
    if remedy == "repair":
        loop.train(job, tmp_path / "whole")
        assert (run / "log.jsonl").read_text() == (tmp_path / "whole" / "log.jsonl").read_text()


def test_a_full_disk_is_one_line_and_the_run_goes_on_later(stopped, cli):
    with files_limited_to(100_000):
        assert (
            f"cannot write {stopped / STATE}" in cli("train", "--out", stopped, "--resume", status=1).splitlines()[-1]
        )
    cli("train", "--out", stopped, "--resume")
    logged = [json.loads(line)["loss"] for line in (stopped / "log.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(stopped / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [2, 4] and [event.value for event in events] == pytest.approx(logged)


def test_a_damaged_record_or_state_gets_one_line(stopped, cli):
    state = (stopped / STATE).read_bytes()
    (stopped / STATE).write_bytes(state.replace(b"epoch_losses", b"epoch_lossez"))
    assert "resume.safetensors is malformed" in cli("train", "--out", stopped, "--resume", status=1)
    for text, message in [("[]", "not the record of"), ("{", "run.json is damaged")]:
        (stopped / "run.json").write_text(text)
        assert message in cli("train", "--out", stopped, "--resume", status=1)


def test_ablate_keeps_earlier_rows_and_out_of_other_folders(figures, tmp_path, cli, steps):
    flags = ["ablate", *small_flags(tmp_path, figures, epochs=1), "--resume", "--out", out := tmp_path / "out"]
    out.mkdir()
    (out / "table.md").write_text("mine")
    assert "not the folder of this series" in cli(*flags, "--set", "table3", status=1)
    assert (out / "table.md").read_text() == "mine"
    (out / "table.md").unlink()
    assert "8) would cut a row" in cli(*flags, "--set", "table3", status=1) and not steps
    cli(*flags, "--set", "table3", "--only", "mean-pooling", "--seeds", 1, 2)
    table = cli(*flags, "--set", "table3", "--only", "stripes-1", "--seeds", 1)
    assert [line.split(" | ")[::3] for line in table.splitlines()[2:]] == [
        ["| stripes-1", "1"],
        ["| mean-pooling", "2"],
    ]
    assert "not the folder of this series" in cli(*flags, "--set", "table2", status=1)
    assert "epochs was 1" in cli(*flags, "--set", "table3", "--only", "stripes-1-2", "--epochs", 2, status=1)
    assert (out / "table.md").read_text("utf-8") == table and len(steps) == 3 * 2
