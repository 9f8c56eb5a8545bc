import pytest
import timm
import torch
from safetensors.torch import save_file

from apmg_fast import create_model
from apmg_fast.training.ablations import ABLATIONS
from tests.harness.jobs import SMALL_MODELS


def small(backend="auto", **settings):
    torch.manual_seed(0)
    return create_model("apmg_tiny", False, backend, **SMALL_MODELS["apmg_tiny"] | settings)


def clips(count=2, height=64):
    return torch.randn(count, 3, 3, height, 32, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(("name", "width", "millions"), [("base", 768, 109), ("small", 384, 27), ("tiny", 192, 7)])
def test_sizes(name, width, millions):
    with torch.device("meta"):
        model = create_model(f"apmg_{name}", pretrained=False)
    assert model.positions.shape == (1, 257, width)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


VARIANTS = {**ABLATIONS["apmg"]["table2"], **ABLATIONS["apmg"]["table3"], "deep": {"branch_layers": 2}, "default": {}}


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_state_dict_gives_one_result_on_both_backends(variant):
    fast, literal = (small(name, height=128, **VARIANTS[variant]).double().eval() for name in ("auto", "reference"))
    for parameter in fast.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    literal.load_state_dict(fast.state_dict())
    video = clips(height=128).double()
    torch.testing.assert_close(fast(video), literal(video))
    torch.testing.assert_close(fast.freeze()(video), literal(video))


@pytest.mark.parametrize(
    ("variant", "tokens", "stem", "features"),
    [
        ("cap", 32, (64, 3, 4, 4), 7),
        ("plain-16x16-half-the-tokens", 16, (64, 3, 16, 16), 7),
        ("a2-b8", 32, (64, 3, 2, 2), 7),
        ("a8-b2", 32, (64, 3, 8, 8), 7),
        ("no-partition", 32, (64, 3, 4, 4), 7),
        ("stripes-1", 32, (64, 3, 4, 4), 1),
        ("stripes-1-2", 32, (64, 3, 4, 4), 3),
        ("stripes-1-2-4-8", 32, (64, 3, 4, 4), 15),
    ],
)
def test_ablations_have_their_shapes(variant, tokens, stem, features):
    model, video = small(height=128, **VARIANTS[variant]), clips(height=128)
    assert model.embed(video).shape == (2, 3, tokens, 64) and next(model.embed.parameters()).shape == stem
    assert model(video).shape == (2, features, 64)


def test_only_the_partition_looks_at_other_frames():
    video, other = clips(1), clips(1)
    other[:, 1:] += torch.randn_like(other[:, 1:])
    for variant, looks in [("cap", True), ("no-partition", False)]:
        embed = small(**VARIANTS[variant]).embed
        embed.merge_weight.data.normal_()
        assert torch.allclose(embed(video)[:, 0], embed(other)[:, 0], atol=1e-4) != looks


def test_all_frames_as_the_reference_differs_from_their_mean_only_when_they_differ():
    mean, every = small(**VARIANTS["cap"]).embed, small(**VARIANTS["all-frames"]).embed
    still = clips()[:, :1].expand(-1, 3, -1, -1, -1)
    torch.testing.assert_close(every.partition(still)[2], 3 * mean.partition(still)[2])
    assert not torch.equal(every.partition(clips())[1], mean.partition(clips())[1])


def test_mean_pooling_and_fixed_scores():
    assert len(small(pooling="mean").explain(clips()).frame_weights.unique()) == 1
    assert len(small().explain(clips()).frame_weights.unique()) > 1
    for score_grad in ("softsort", "none"):
        model = small(raster_path=False, score_grad=score_grad)
        model.embed.merge_weight.data.normal_()
        model(clips())[..., 0].sum().backward()
        assert (model.embed.score_x.grad is not None and bool(model.embed.score_x.grad.any())) == (score_grad != "none")


def test_unknown_cameras_get_the_neutral_embedding():
    model, video = small(cameras=6).eval(), clips()
    model.cameras.weight.data.normal_()
    neutral = model(video)
    torch.testing.assert_close(model(video, torch.tensor([9, -1])), neutral)
    assert not torch.allclose(model(video, torch.tensor([0, 5])), neutral, atol=1e-3)


def test_activation_checkpointing_changes_no_gradient():
    gradients = []
    for checkpointing in (False, True):
        model = small(layers=3, drop_path=0.5)
        model.set_grad_checkpointing(checkpointing)
        gradients.append(torch.autograd.grad(model(clips(4))[..., 0].sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_training_step_is_one_graph(name):
    model = create_model(name, False, **SMALL_MODELS[name] | ({"cameras": 2} if "apmg" in name else {}))
    criterion, erased = model.criterion(2), torch.rand(4, 3, 64, 32) > 0.5
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="eager")
    def loss(video, labels):
        return criterion(model(video, labels, erased), labels)

    loss(clips(4), torch.tensor([0, 0, 1, 1])).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_local_backbone_weights(tmp_path):
    vit = timm.create_model("test_vit")
    save_file(vit.state_dict(), tmp_path / "vit.safetensors")
    model = small(backbone_weights=tmp_path / "vit.safetensors")
    assert all(torch.equal(branch[0].mlp.fc1.weight, vit.blocks[1].mlp.fc1.weight) for branch in model.head.blocks)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"height": 72}, "multiples of 16"),
        ({"stripe": (1,)}, "did you mean 'stripes'"),
        ({"stripes": (3,)}, "cut a row"),
        ({"parts": 3}, "parts must divide"),
        ({"backbone": "test_vit3"}, "not a plain ViT"),
        ({"layers": 40}, "layers must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings)


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_frozen_model_needs_no_autocast_and_its_state_loads_again(name, dtype):
    model, fresh = (create_model(name, False, **SMALL_MODELS[name]).eval() for _ in range(2))
    frozen, video = model.freeze(dtype), clips()
    fresh.load_state_dict(frozen.state_dict())
    for got in (frozen(video), fresh(video)):
        assert (got - model(video)).norm() < (0.03 if dtype else 1e-5) * got.norm()


def test_a_frozen_reference_model_runs_the_reference(monkeypatch):
    model, video = small("reference").eval(), clips()
    monkeypatch.setattr("apmg_fast.ops.folding.fold_stem", None)
    torch.testing.assert_close(model.freeze()(video), model(video))


@pytest.mark.parametrize("settings", [{}, {"embedding": "unsorted"}, {"embedding": "plain"}, None], ids=str)
def test_uint8_clips_equal_normalised_ones(settings):
    name = "mitwa_resnet18" if settings is None else "apmg_tiny"
    model = create_model(name, False, **SMALL_MODELS[name] | (settings or {})).double().eval()
    model.mean, model.std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    pixels = torch.randint(256, (2, 3, 64, 32, 3), dtype=torch.uint8)
    mean, std = torch.tensor([model.mean, model.std], dtype=torch.float64)
    floats = (pixels.double() / 255 - mean) / std
    torch.testing.assert_close(model(pixels.movedim(-1, 2)), model(floats.movedim(-1, 2)))


@pytest.mark.parametrize("form", ["trainable", "frozen", "bf16"])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_default_export_saves_and_loads(name, form, tmp_path):
    model = create_model(name, False, **SMALL_MODELS[name]).eval()
    model = model if form == "trainable" else model.freeze(torch.bfloat16 if form == "bf16" else None)
    program = torch.export.export(model, (clips(),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, tmp_path / "model.pt2")
    got, wanted = torch.export.load(tmp_path / "model.pt2").module()(clips(3)), model(clips(3))
    assert (got - wanted).norm() < (0.03 if form == "bf16" else 1e-5) * wanted.norm()
