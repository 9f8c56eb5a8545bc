"""Signals, crashes and several ranks, in real processes."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from apmg_fast.training import loop
from apmg_fast.training.run_folder import STATE
from tests.harness.jobs import COMMAND, small_flags, small_job, torchrun


def outcome(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "log.jsonl", "metrics.json")]


def wait_until(condition, alive):
    deadline = time.monotonic() + 120
    while not condition() and alive():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def train_alone(job, folder):
    torch.set_num_threads(1)
    loop.train(job, folder, resume=True)


@pytest.fixture(scope="module")
def start():
    """Start a run in a new process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["apmg_fast.training.loop", __name__])

    def run(job, folder):
        process = context.Process(target=train_alone, args=(job, folder))
        process.start()
        return process

    return run


@pytest.mark.parametrize("model", ["apmg_tiny", "mitwa_resnet18"])
def test_kills_at_random_moments_change_nothing(tmp_path, figures, start, model):
    job = small_job(figures, model, epochs=16, save_seconds=0, averaging=0.5, validation=0.3, validate_every=3)
    start(job, whole := tmp_path / "whole").join()
    rng, folder, log = random.Random(0), tmp_path / "killed", tmp_path / "killed" / "log.jsonl"
    for attempt in range(8):
        process = start(job, folder)
        if attempt % 2:  # in the middle of a write
            wait_until(lambda: any(folder.glob(".*.partial")), process.is_alive)
        else:
            wait_until(lambda n=attempt: log.exists() and log.read_text().count("\n") >= 2 * n, process.is_alive)
            time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0)
        assert attempt or not (folder / "metrics.json").exists()
    start(job, folder).join()
    assert outcome(folder) == outcome(whole)


def test_signals_save_first_and_resuming_is_exact(tmp_path, figures, cli):
    flags, folder = small_flags(tmp_path, figures, epochs=40), tmp_path / "run"
    cli("train", *flags, "--out", tmp_path / "whole")
    for epochs, number in [(2, signal.SIGINT), (12, signal.SIGTERM)]:
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        command = [*COMMAND, "train", *flags, "--out", folder, "--resume", "--workers", "1"]
        process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True, env=os.environ | threads
        )
        log = folder / "log.jsonl"
        wait_until(
            lambda n=epochs, log=log: log.exists() and log.read_text().count("\n") >= n,
            lambda p=process: p.poll() is None,
        )
        process.send_signal(signal.SIGSTOP)
        assert "another process is training" in cli("train", "--out", folder, "--resume", "--workers", 0, status=1)
        os.killpg(process.pid, number)  # the loader's worker too, as a terminal or a scheduler does
        process.send_signal(signal.SIGCONT)
        message = process.communicate(timeout=60)[1]
        assert process.returncode == 128 + number and "add --resume" in message and "Traceback" not in message
        assert (folder / STATE).exists()
    cli("train", "--out", folder, "--resume")
    assert outcome(folder) == outcome(tmp_path / "whole")


def test_two_ranks_embed_as_one_does_and_stop_together_at_a_bad_frame(tmp_path, figures, cli):
    data, model = (
        shutil.copytree(figures, tmp_path / "data"),
        Path(__file__).parents[1] / "stored" / "v2-apmg.safetensors",
    )
    (bad := data / "train/synthetic005/cam3/t1/0003.jpg").write_bytes(b"not a picture")
    arguments = ["embed", model, "--data", data, "--device", "cpu", "--batch-frames", 6, "--out"]
    assert torchrun(*arguments, tmp_path / "two", status=1).count(f"warning: cannot read frame {bad}") == 1
    bad.unlink()
    assert "29 of the new ones were kept" in cli(*arguments, tmp_path / "two")
    cli(*arguments, tmp_path / "one")
    torch.testing.assert_close(*(load_file(tmp_path / name)["embeddings"] for name in ("one", "two")))


def test_two_ranks_equal_one_process(tmp_path, figures, cli):
    """Three held-out identities make 9 tracklets, which two ranks validate on between epochs."""
    plain = {"flip_probability": 0, "padding": 0, "erasing": "none", "drop_path": 0, "camera_dropout": 0}
    # With SGD and no clipping, a wrong scale of the gradient shows in the weights.
    plain |= {"optimizer": "sgd"}
    flags = small_flags(
        tmp_path, figures, validation=0.5, validate_every=1, clip_gradients=0, learning_rate=0.002, **plain
    )
    cli("train", *flags, "--out", tmp_path / "one")
    torchrun("train", *flags, "--out", tmp_path / "two")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)
    assert one["cameras.weight"].abs().max() > 1e-3  # it starts at zero: the steps are far above the tolerance
    logs = [
        [json.loads(line) for line in (tmp_path / name / "log.jsonl").read_text().splitlines()]
        for name in ("one", "two")
    ]
    assert logs[1] == [pytest.approx(record, rel=1e-4) for record in logs[0]]
    metrics = json.loads(torchrun("evaluate", tmp_path / "two", "--data", figures, "--device", "cpu", "--json"))
    assert (
        metrics["scored"] == 12 and metrics["mAP"] == json.loads((tmp_path / "one" / "metrics.json").read_text())["mAP"]
    )
