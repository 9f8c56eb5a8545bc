"""`train --from`."""

import shutil

import pytest
import torch

from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.models.checkpoint import load_checkpoint

FLAGS = [
    "--epochs",
    "1",
    "--identities-per-batch",
    "3",
    "--clips-per-identity",
    "2",
    "--frames",
    "2",
    "--device",
    "cpu",
]


@pytest.fixture(scope="module")
def new_site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site") / "data"
    write_synthetic(root, train=4, test=3, frames=3, seed=7)
    for camera in root.glob("*/*/cam3"):
        shutil.rmtree(camera)
    return root


def test_it_keeps_the_weights_and_settings_and_takes_the_new_cameras(cli, trained, new_site, tmp_path):
    cli("train", "--from", trained, "--data", new_site, "--out", tmp_path / "run", *FLAGS, "--learning-rate", "0")
    old, new = load_checkpoint(trained), load_checkpoint(tmp_path / "run")
    assert len(new.site.cameras) == len(old.site.cameras) - 1 and new.model.config.height == 64
    before, after = (dict(checkpoint.model.named_parameters()) for checkpoint in (old, new))
    assert all(torch.equal(after[name], weight) for name, weight in before.items() if name != "cameras.weight")
    assert str(trained) not in str(new.settings)
    assert "mAP" in cli("train", "--out", tmp_path / "run", "--resume")


def test_the_sources_training_people_are_still_no_test(cli, trained, figures, new_site, tmp_path):
    cli("train", "--from", trained, "--data", new_site, "--out", tmp_path / "run", *FLAGS)
    assert "trained on" in cli("evaluate", tmp_path / "run", "--data", figures / "train", status=1)
    shutil.copytree(new_site / "train", tmp_path / "mixed" / "train")
    for person in (figures / "train").iterdir():
        shutil.copytree(person, tmp_path / "mixed" / "test" / f"old{person.name}")
    refusal = cli("train", "--from", trained, "--data", tmp_path / "mixed", "--out", tmp_path / "no", *FLAGS, status=1)
    assert "trained on" in refusal and not (tmp_path / "no" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "message"), [(["--height", "128"], "has height = 64"), (["--model", "apmg_base"], "cannot change")]
)
def test_another_model_is_refused(cli, trained, new_site, tmp_path, flags, message):
    assert message in cli("train", "--from", trained, "--data", new_site, "--out", tmp_path / "run", *flags, status=1)
