"""`apmg_fast.train`."""

import concurrent.futures
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import apmg_fast
from apmg_fast.models.checkpoint import load_checkpoint
from apmg_fast.training import loop
from tests.harness.jobs import SMALL_MODELS, SMALL_TRAINING, small_job

MODEL = SMALL_MODELS["apmg_tiny"]


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, weight):
        return weight + self.shift


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(6, 64))

    def forward(self, features, labels):
        return (features[:, 0] - self.centres[labels]).square().mean()


def built(**settings):
    return apmg_fast.create_model("apmg_tiny", False, **MODEL | settings)


def test_in_a_thread_it_gives_the_commands_result_and_leaves_the_callers_state(figures, tmp_path):
    wanted, random = loop.train(small_job(figures), tmp_path / "job"), torch.get_rng_state()
    settings = MODEL | SMALL_TRAINING | {"learning_rate": np.float64(2e-4)}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = torch.no_grad()(apmg_fast.train)
        got = pool.submit(call, str(figures), "apmg_tiny", out=str(tmp_path / "api"), **settings).result()
    assert got == wanted and torch.equal(torch.get_rng_state(), random)
    assert apmg_fast.train(out=tmp_path / "api", resume=True) == json.loads(json.dumps(wanted))


def test_a_built_model_and_a_loss_are_trained_in_place(cli, figures, tmp_path):
    model, loss = built(stripes=[1, 2]), Centres()
    before, settings = model.positions.clone(), {"recipe": "quick", "averaging": 0.5, **SMALL_TRAINING}
    with pytest.raises(ValueError, match=r"scalar tensor.*shape"):
        apmg_fast.train(figures, model, out=tmp_path, loss=lambda features, labels: features.sum(1), **settings)
    apmg_fast.train(figures, model, out=tmp_path, loss=loss, resume=True, **settings)
    saved = load_checkpoint(tmp_path).model
    assert saved.config == model.config and not model.training and loss.centres.abs().sum() > 0
    assert torch.equal(saved.positions, model.positions) and not torch.equal(before, model.positions)
    assert "its own model and its own loss" in cli("train", "--out", tmp_path, "--resume", status=1)


def test_adapters_are_merged_into_the_checkpoint(figures, tmp_path):
    model = built().requires_grad_(False)
    parametrize.register_parametrization(model.blocks[0].mlp.fc2, "bias", Shifted())
    with pytest.raises(ValueError, match=r"would not open.*fc2.parametrizations"):
        apmg_fast.train(figures, model, out=tmp_path, **SMALL_TRAINING)

    def merge(copy):
        plain = built()
        plain.load_state_dict(copy.state_dict() | {"blocks.0.mlp.fc2.bias": copy.blocks[0].mlp.fc2.bias}, strict=False)
        return plain

    apmg_fast.train(figures, model, out=tmp_path, merge=merge, **SMALL_TRAINING)
    layer = model.blocks[0].mlp.fc2
    assert torch.equal(load_checkpoint(tmp_path).model.blocks[0].mlp.fc2.bias, layer.bias)
    assert not torch.equal(layer.bias, layer.parametrizations.bias.original)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": nn.Linear(1, 1)}, "a name or a model from create_model"),
        ({"height": 128}, "has height = 64"),
        ({"backend": "torch"}, "already built"),
        ({"cameras": 2}, "2 camera embeddings.*3 or 0"),
        ({"loss": "triplet"}, "function or module"),
        ({"merge": lambda model: None}, "must return the model"),
    ],
)
def test_mistakes_are_named_and_leave_the_folder_usable(figures, tmp_path, arguments, message):
    arguments = dict(arguments)
    model = built(cameras=arguments.pop("cameras", 0))
    with pytest.raises(ValueError, match=message):
        apmg_fast.train(figures, **{"model": model, **arguments}, out=tmp_path, **SMALL_TRAINING)
    assert not list(tmp_path.glob("[!.]*"))
