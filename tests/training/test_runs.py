"""Training through the command line and the loop, in this process."""

import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file

from apmg_fast import archive, create_model
from apmg_fast.data import read_dataset
from apmg_fast.data.batches.loading import decode
from apmg_fast.data.batches.sampling import IdentitySampler
from apmg_fast.errors import DivergedError
from apmg_fast.training import loop
from apmg_fast.training.learner import Learner, rate_factor
from apmg_fast.training.settings import Training, make_job
from apmg_fast.training.splits import read_splits
from tests.harness.jobs import small_flags, small_job
from tests.harness.oracle import DEVICE


def test_a_run_leaves_its_record_and_evaluate_repeats_it(trained, figures, cli, tmp_path):
    files = {"model.safetensors", "metrics.json", "run.json", "log.jsonl", "tensorboard", "loss.png", "cmc.png"}
    assert {path.name for path in trained.glob("[!.]*")} == files
    losses = [json.loads(line)["loss"] for line in (trained / "log.jsonl").read_text().splitlines()]
    assert (
        len(losses) == json.loads((trained / "run.json").read_text())["settings"]["epochs"] and losses[-1] < losses[0]
    )
    alone = shutil.copy(trained / "model.safetensors", tmp_path / "alone")
    repeated = cli("evaluate", alone, "--data", figures, "--device", "cpu", "--json")
    assert json.loads(repeated) == json.loads((trained / "metrics.json").read_text())


def test_flags_override_the_config_file_and_it_the_recipe(tmp_path, figures, cli):
    flags = small_flags(tmp_path, figures, epochs=5, seed=3)
    cli("train", *flags, "--recipe", "paper", "--epochs", 1, "--stripes", 1, 2, "--out", tmp_path / "run")
    used = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert [used[name] for name in ("epochs", "seed", "learning_rate", "stripes")] == [1, 3, 0.09, [1, 2]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"epochs": "ten"}, "epochs must be a whole number"),
        ({"flip_probability": 2}, "at most 1"),
        ({"part_count": 2}, "apmg_tiny has no setting 'part_count'"),
        ({"identities_per_batch": 7}, "needs 7 identities, but there are 6"),
        ({"backbone_weights": "absent.pth"}, "absent.pth do not exist"),
        ({"split": 1}, "has no split 1"),
        ({"backend": "cuda"}, "backend 'cuda' cannot run"),
    ],
)
def test_mistakes_are_errors_before_any_work(tmp_path, figures, cli, settings, message):
    assert message in cli("train", *small_flags(tmp_path, figures, **settings), "--out", tmp_path / "run", status=1)
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten(tmp_path, figures, cli):
    flags, run = small_flags(tmp_path, figures), tmp_path / "run"
    assert "holds no run" in cli("train", *flags, "--out", tmp_path, status=1)
    assert "inside the data" in cli("train", *flags, "--out", figures / "run", status=1)
    printed, before = cli("train", *flags, "--out", run), (run / "model.safetensors").read_bytes()
    assert "--resume" in cli("train", *flags, "--out", run, status=1)
    assert "epochs was 2, not 3" in cli("train", "--out", run, "--resume", "--epochs", 3, status=1)
    other = shutil.copytree(figures, tmp_path / "other", ignore=shutil.ignore_patterns("synthetic000"))
    assert "training set is not the one" in cli("train", "--out", run, "--resume", "--data", other, status=1)
    assert cli("train", "--out", run, "--resume") == printed and (run / "model.safetensors").read_bytes() == before


def test_one_camera_is_explained_before_training(tmp_path, figures, cli):
    data = shutil.copytree(figures, tmp_path / "data")
    for folder in data.glob("*/*/cam[23]"):
        (folder / "t1").rename(folder.with_name("cam1") / folder.name)
    flags = ["train", *small_flags(tmp_path, data), "--out", run := tmp_path / "run"]
    assert "--exclude self" in cli(*flags, status=1) and not run.exists()
    assert "any-camera" in cli(*flags, "--exclude", "self") and "any-camera" in cli("evaluate", run, "--data", data)


def test_data_without_splits_is_never_scored_on_trained_identities(tmp_path, figures, cli):
    flags = small_flags(tmp_path, figures / "train", validation=0.5, identities_per_batch=2)
    cli("train", *flags, "--out", run := tmp_path / "run")
    again = json.loads(cli("evaluate", run, "--data", figures / "train", "--device", "cpu", "--json"))
    assert again["scored"] == 2 * 3 and again["mAP"] == json.loads((run / "metrics.json").read_text())["mAP"]


@pytest.mark.parametrize(("fault", "message"), [("nan", "loss is nan at step 3"), ("collapse", "collapsed")])
def test_divergence_stops_the_run_and_keeps_the_checkpoint(tmp_path, figures, monkeypatch, fault, message):
    step, saved = Learner.step, []

    def faulty(self, *arguments):
        if (tmp_path / "model.safetensors").exists():
            saved.append((tmp_path / "model.safetensors").read_bytes())
            self.objective.model.norm.weight.data.fill_(float("nan") if fault == "nan" else 0)
        return step(self, *arguments)

    monkeypatch.setattr(Learner, "step", faulty)
    with pytest.raises(DivergedError, match=message):
        loop.train(small_job(figures, epochs=3, save_seconds=0), tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved[0] and not (tmp_path / "metrics.json").exists()


def test_the_best_epoch_is_chosen_on_held_out_identities(tmp_path, figures, monkeypatch):
    scored, scores, evaluate = [], iter([0.2, 0.9, 0.5, 0.0]), loop.evaluate_dataset

    def spy(embedder, dataset, *rest):
        scored.append(({t.name.split("/")[0] for t in dataset.test}, embedder.model.norm.weight.clone()))
        assert not {t.identity for t in dataset.test} & {t.identity for t in read_splits(job).train}
        return evaluate(embedder, dataset, *rest) | {"mAP": next(scores)}

    monkeypatch.setattr(loop, "evaluate_dataset", spy)
    job = small_job(figures, epochs=3, validation=0.3, validate_every=1)
    metrics = loop.train(job, tmp_path)
    assert [splits for splits, _ in scored] == [{"train"}] * 3 + [{"test"}] and metrics["validation"]["epoch"] == 2
    kept = load_file(tmp_path / "model.safetensors")["norm.weight"]
    assert [torch.equal(weight, kept) for _, weight in scored] == [False, True, False, True]


@pytest.mark.parametrize(
    "settings", [{"precision": "fp16", "epochs": 8}, {"precision": "bf16", "grad_checkpointing": True}]
)
def test_half_precision(tmp_path, figures, settings):
    loop.train(small_job(figures, device=DEVICE, **settings), tmp_path)
    tensors, _ = archive.read(tmp_path / "model.safetensors", "checkpoint")
    assert tensors["cameras.weight"].any() and all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.gpu
def test_compiled_training_on_a_gpu(tmp_path, figures):
    metrics = loop.train(small_job(figures, device="cuda", precision="auto", compile=True, workers=2), tmp_path)
    assert metrics["scored"] == 12


def test_schedules():
    cosine = [rate_factor(Training(epochs=6, warmup_epochs=2), step, 1) for step in range(6)]
    assert cosine == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
    paper = make_job("unused", "mitwa_resnet50", "paper").training
    rates = [paper.learning_rate * rate_factor(paper, epoch, 1) for epoch in (0, 19, 20, 40, 100)]
    assert rates == pytest.approx([0.01, 0.01, 0.001, 0.0001, 0.0001])


def test_ablate_writes_a_table(tmp_path, figures, cli):
    flags = [*small_flags(tmp_path, figures, epochs=1), "--set", "table3", "--only", "stripes-1", "mean-pooling"]
    table = cli("ablate", *flags, "--seeds", 4, 5, "--out", out := tmp_path / "out")
    assert table == (out / "table.md").read_text("utf-8") and table.count("±") == 4
    used = json.loads((out / "stripes-1" / "seed-5" / "run.json").read_text())["settings"]
    assert (used["stripes"], used["seed"], used["pooling"]) == ([1], 5, "cosine")


@pytest.mark.parametrize("source", ["synthetic", "ward"])
def test_optimiser_steps_match_the_reference(backend, source, figures, request):
    """Real steps of ViT-Tiny's width on real clips, from decoding to the update."""
    data = request.getfixturevalue("real_data") / "ward" if source == "ward" else figures
    job = small_job(data, backbone="vit_tiny_patch16_224", warmup_epochs=0)
    sampler, histories = IdentitySampler(read_dataset(data).train, 2, 2, 3, seed=0), []
    for name in ("reference", backend):
        torch.manual_seed(0)
        model = create_model(job.model, False, name, **job.config.values() | {"cameras": 1})
        model.embed.merge_weight.data.normal_(std=0.005)  # from zero, the order would hardly matter yet
        learner, history = Learner(model, model.criterion(25), job.training, job.execution, torch.device(DEVICE)), []
        for step in range(3):
            batch = sampler.batch(step)
            clips = [[tracklet.path(index) for index in frames] for _, tracklet, frames in batch]
            ((frames, _),) = decode([(clips, None)], 64, 32, torch.device(DEVICE), 0)
            torch.manual_seed(step)
            loss = learner.step(frames, [0] * 4, [label for label, _, _ in batch], 0.1)[0]
            history.append({"loss": loss, **{key: p.grad.clone() for key, p in model.named_parameters()}})
        histories.append(history)
    for wanted, got in zip(*histories, strict=True):
        for key, value in wanted.items():
            assert (got[key] - value).norm() <= 1e-3 * value.norm() + 1e-6, key


def test_a_learner_is_freed_without_the_garbage_collector():
    job = small_job("unused")
    model = create_model(job.model, False, **job.config.values())
    Learner(
        model, model.criterion(2), job.training, job.execution, torch.device("cpu")
    )  # whose first imports leave cycles
    learner = weakref.ref(Learner(model, model.criterion(2), job.training, job.execution, torch.device("cpu")))
    assert learner() is None


def test_help_does_not_import_torch():
    code = "import sys, apmg_fast.cli.main as m; m.build_parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_doctor(cli):
    states = json.loads(cli("doctor", "--json"))["backends"]
    assert list(states) == ["reference", "torch", "triton", "cuda"] and states["torch"]["usable"]
    assert all(state["usable"] != bool(state["reason"]) for state in states.values())
    assert "why not" in cli("doctor", "--device", "cpu")
