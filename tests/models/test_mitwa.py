import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apmg_fast import create_model, ops
from apmg_fast.training.ablations import ABLATIONS
from tests.harness.jobs import SMALL_MODELS, small_job

both = pytest.mark.parametrize("form", ["reference", "auto"])


def small(**options):
    return create_model("mitwa_resnet18", False, **SMALL_MODELS["mitwa_resnet18"] | options).eval()


@both
def test_a_worked_example(form):
    # Two frames of 2 x 2 cells and two stripes, so p(part) = 1/2 and Eq. 2's sum is -ln 2.
    # Frame 0: one person cell in each stripe. p(person) = 1/2, joint = 1/4, MI = 0, and 1 - E = 1 for both.
    # Frame 1: the person is the top left cell, a quarter of it erased. p(person) = 1/4, joint = 3/16,
    # MI = ln(3/2) / 4 and 1 - E = 1 + ln 2 ln(3/2) / 4 = 1.07026. Its empty lower stripe gets the floor, 0.05.
    activations = torch.tensor([[[[1.0, 0], [0, 1]], [[4, 0], [0, 0]]]])
    erased = torch.tensor([[[[0.0, 0], [0, 0]], [[0.25, 1], [0, 0]]]])
    top = 1 + math.log(2) * math.log(1.5) / 4
    weights = ops.mitwa_weights(activations, erased, parts=2, backend=form)
    torch.testing.assert_close(weights[0], torch.tensor([[1 / (1 + top), 1 / 1.05], [top / (1 + top), 0.05 / 1.05]]))
    as_printed = ops.mitwa_weights(activations, erased, parts=2, normalise="parts", backend=form)
    torch.testing.assert_close(as_printed[0], torch.tensor([[0.5, 0.5], [top / (top + 0.05), 0.05 / (top + 0.05)]]))


def test_frames_are_pooled_as_in_equations_4_and_5(monkeypatch):
    model = create_model("mitwa_resnet18", False, **SMALL_MODELS["mitwa_resnet18"] | {"part_count": 2, "part_width": 1})
    features, top = torch.tensor([[[2.0, 1, 21], [4, 0, 42]]]), 1.07
    weights = torch.tensor([[[1 / (1 + top), 1 / 1.05], [top / (1 + top), 0.05 / 1.05]]])
    monkeypatch.setattr(model, "channels", 1)
    monkeypatch.setattr(model, "_frame_features", lambda video, distinct: (features, None))
    monkeypatch.setattr(model, "_weights", lambda activations, erased: weights)
    torch.testing.assert_close(model(torch.zeros(1, 2, 3, 64, 32)), torch.tensor([[3, 1 / (1 + top), 22]]))


@settings(max_examples=40)
@given(st.integers(1, 17), st.integers(1, 7), st.integers(1, 5), st.integers(0, 1000))
def test_forms_agree_and_erasing_more_never_raises_a_weight(rows, parts, length, seed):
    torch.manual_seed(seed)
    activations = torch.rand(2, length, rows, 4, dtype=torch.float64)
    erased = torch.rand_like(activations).round() * torch.rand_like(activations)
    weights = ops.mitwa_weights(activations, erased, parts=parts)
    torch.testing.assert_close(weights, ops.mitwa_weights(activations, erased, parts=parts, backend="reference"))
    erased[:, 0] = torch.maximum(erased[:, 0], torch.rand_like(erased[:, 0]).round())
    assert (ops.mitwa_weights(activations, erased, parts=parts)[:, 0] <= weights[:, 0] + 1e-12).all()


@both
def test_blank_and_fully_erased_frames(form):
    activations, erased = torch.rand(1, 4, 16, 8), torch.zeros(1, 4, 16, 8)
    activations[0, 0], activations[0, 1], erased[0, 2] = 0, 0.1, 1
    weights = ops.mitwa_weights(activations, erased, backend=form)[0]
    assert weights.isfinite().all() and (weights[0] == weights[1]).all() and (weights[0] == weights[2]).all()
    assert (weights[3] > 10 * weights[0]).all()
    assert small(backend=form)(torch.zeros(1, 2, 3, 64, 32), erased=torch.ones(1, 2, 64, 32) > 0).isfinite().all()


def test_the_op_is_one_graph_and_never_reads_a_value():
    torch.compiler.reset()
    compiled = torch.compile(ops.mitwa_weights, fullgraph=True, backend="eager")
    assert compiled(torch.rand(2, 4, 16, 8, device="meta")).shape == (2, 4, 6)


def test_resnet50_has_the_papers_shapes():
    with torch.device("meta"):
        model, video = create_model("mitwa_resnet50", False).eval(), torch.zeros(2, 4, 3, 256, 128)
        assert model(video).shape == (2, 2048 + 6 * 256)
        assert model.explain(video).activations.shape == (2, 4, 16, 8)


def test_the_mask_reweights_the_parts_and_leaves_the_global_feature():
    model, video, erased = small().train(), torch.randn(2, 3, 3, 64, 32), torch.zeros(2, 3, 64, 32, dtype=torch.bool)
    erased[:, 0] = True
    plain, masked = model(video), model(video, erased=erased)
    assert torch.equal(plain[:, : model.channels], masked[:, : model.channels]) and not torch.allclose(plain, masked)


def test_the_module_ablations():
    seen = {}
    for name, variant in ABLATIONS["mitwa"]["modules"].items():
        job = small_job("unused", "mitwa_resnet18", **variant)
        model = small(**job.config.values())
        seen[name] = (
            job.training.erasing,
            model(torch.randn(1, 2, 3, 64, 32)).shape[1] > model.channels,
            job.config.triplet,
        )
    assert seen == {
        "baseline": ("none", False, False),
        "fse": ("fse", False, False),
        "mitwa": ("none", True, True),
        "fse-mitwa": ("fse", True, True),
    }
