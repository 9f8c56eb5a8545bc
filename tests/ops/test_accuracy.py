"""Every backend against the float64 reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apmg_fast import ops
from tests.harness.oracle import (
    DEVICE,
    attention,
    cap,
    cap_on_pixels,
    check,
    check_or_refusal,
    dtypes,
    every_op,
    halves,
    partition,
    pooling,
)


@every_op
@dtypes
def test_matches_reference(backend, make, dtype):
    check(make(), backend, dtype)


@dtypes
@pytest.mark.parametrize("compare_to", ["mean", "all"])
def test_uint8_frames(backend, dtype, compare_to):
    check(cap_on_pixels(length=3, compare_to=compare_to), backend, dtype)


@halves
def test_uint8_frames_under_autocast(backend, dtype):
    check(cap_on_pixels(size=(32, 48)), backend, torch.float32, autocast=dtype)


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
def test_sizes_that_leave_tiles_part_empty(backend):
    for case in (cap_on_pixels(length=5, size=(48, 16), hidden=48), attention(length=132, width=128), pooling(1, 9)):
        check(case, backend, torch.float32, autocast=torch.bfloat16)


@halves
def test_scores_are_not_rounded_to_half_precision(backend, dtype):
    with torch.autocast(DEVICE, dtype):
        scores = cap().to().run(backend)[2]
    assert scores.dtype == torch.float32 and (scores != scores.to(dtype)).float().mean() > 0.9


@every_op
def test_rewrite_is_exact_in_float64(make):
    case = make().to(torch.float64)
    for got, wanted in zip(case.results("torch"), case.results("reference"), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-11)


CAP_SETTINGS = {
    "paper": {"raster": False, "score_grad": "none"},
    "a2-b8": {"patch": 2, "window": 8, "raster": False},
    "a8-b2": {"patch": 8, "window": 2},
    "all-frames": {"compare_to": "all"},
    "four-parts": {"parts": 4, "temperature": 1.0},
    "long-clip": {"length": 9, "clips": 1, "size": (48, 32)},
}


@pytest.mark.parametrize("setting", CAP_SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_papers_cap_ablations(backend, setting, dtype):
    refusal = "must hold 16 patches" if setting in ("a2-b8", "a8-b2") else None
    check_or_refusal(cap(**CAP_SETTINGS[setting]), backend, dtype, refusal)


@pytest.mark.parametrize("stripes", [(1,), (1, 2), (1, 2, 4, 8), (4, 1)], ids=str)
def test_the_papers_stripe_ablations(backend, stripes):
    check(attention(clips=1, length=32, heads=7, stripes=stripes), backend, torch.float32)


@pytest.mark.parametrize("width", [192, 384, 768, 1024])
def test_model_widths(backend, width):
    large = DEVICE == "cuda"
    size = (256, 128) if large else (16, 32)
    check(cap(clips=1, size=size, width=width, hidden=width // 4), backend, torch.bfloat16)
    length = 256 if large or width == 768 else 64
    check(attention(clips=1, length=length, width=width, heads=width // 64), backend, torch.bfloat16)
    check(pooling(clips=1, length=8, width=width), backend, torch.bfloat16)


def test_wide_embedded_patches(backend):
    check_or_refusal(partition(clips=1, windows=2, values=200, hidden=70), backend, torch.float16, "these have 200")


def test_more_windows_than_gradient_shares(backend, monkeypatch):
    monkeypatch.setattr("apmg_fast.ops.partition._SHARES", 4)
    check(partition(clips=3, windows=3), backend, torch.float32)


@pytest.mark.parametrize("step", [1, 1100, 3200], ids=["frames", "uneven-frames", "clips"])
def test_cpu_steps_cover_everything(monkeypatch, step):
    monkeypatch.setattr("apmg_fast.ops.partition_torch._CPU_STEP", step)
    check(cap(clips=3, length=3), "torch", torch.float32)


@given(st.data())
def test_random_shapes(backend, data):
    def draw(low, high, multiple=1):
        """The cuda backend covers multiples only."""
        value = data.draw(st.integers(low, high))
        return -(-value // multiple) * multiple if backend == "cuda" else value

    torch.manual_seed(0)
    clips, length = draw(1, 2), draw(1, 6)
    patch, window = draw(1, 4, 4), draw(2, 4, 4)
    size = (patch * window * draw(1, 3), patch * window * draw(1, 2))
    parts = data.draw(st.sampled_from([1, window]))
    shape = {"size": size, "patch": patch, "window": window, "parts": parts, "raster": data.draw(st.booleans())}
    check(cap(clips, length, width=draw(8, 24), hidden=draw(4, 40, 16), **shape), backend, torch.float32)
    stripes = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 6]), min_size=1, max_size=3)))
    check(attention(clips, 6 * draw(1, 12), draw(4, 100, 64), draw(1, 5), stripes), backend, torch.float32)
    check(pooling(clips, draw(1, 20), draw(1, 3), draw(2, 70, 8)), backend, torch.float32)


@every_op
def test_gradcheck(make):
    # The softsort gradient is by design not the derivative of the forward pass.
    case = (make(score_grad="none") if make in (cap, partition) else make()).to(torch.float64)

    def call(*tensors):
        return case.with_tensors(**dict(zip(case.tensors, tensors, strict=True))).run("torch")[0]

    assert torch.autograd.gradcheck(call, tuple(case.tensors.values()), fast_mode=True)


@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
def test_opcheck(backend):
    def leaf(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    def half(*shape):
        return leaf(*shape).detach().half().requires_grad_()

    layout, up, down = [4, 4, 4, 4, 8, 2], leaf(64, 16), leaf(16, 64)
    calls = {
        "partition": (leaf(1, 2, 3, 16, 16), leaf(2, 16, 48), leaf(2, 16), torch.float32, layout, True, 0.25),
        "grouped_attention": (leaf(2, 5, 64), leaf(2, 2, 2, 64), [1, 2], 1e-6),
        "cosine_pool": (leaf(2, 3, 2, 8),),
    }
    if backend == "triton":
        calls |= {
            "add_norm": (
                half(2, 3, 16),
                half(2, 3, 16),
                leaf(16),
                half(2).detach(),
                leaf(16),
                leaf(16),
                torch.float16,
                1e-6,
            ),
            "packed_attention": (half(1, 5, 3, 2, 16), 0.25),
            "mlp": (half(5, 16), up, leaf(64), down, up.detach().half(), down.detach().half(), False, True),
        }
    for name, arguments in calls.items():
        op = getattr(torch.ops.apmg_fast, name).default
        assert set(torch.library.opcheck(op, (*arguments, backend)).values()) == {"SUCCESS"}


def test_frame_weights_follow_equation_10():
    x = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 3.0]]).view(1, 3, 1, 2)
    weights = torch.tensor([1.0, 1.0, 0.0]).softmax(0)  # the first two frames agree, and the third with neither
    torch.testing.assert_close(ops.frame_weights(x).flatten(), weights)
    torch.testing.assert_close(ops.temporal_cosine_pool(x, backend="reference").flatten(), weights @ x[0, :, 0])


def test_reference_scores_follow_equation_5():
    case = partition(clips=1, length=3, windows=1, size=4, values=5, hidden=2).to(torch.float64)
    patches, score_x, score_y = case.tensors.values()
    x, y = patches[0, 1, 0], patches[0, :, 0].mean(0)
    wanted = torch.stack([sum((score_x @ x_m).relu() @ (score_y @ y_n).relu() for y_n in y) for x_m in x])
    ranked, _, scores = case.run("reference")
    torch.testing.assert_close(scores[0, 1, 0], wanted)
    torch.testing.assert_close(ranked[0, 1, 0], x[wanted.argsort(descending=True, stable=True)])


def test_tokens_are_ordered_by_window_row_column_and_part():
    case = cap(clips=1, length=1, size=(32, 48)).to(torch.float64)
    case = case.with_tensors(merge_weight=case.tensors["merge_weight"] * 0)
    video = case.tensors["video"].detach().clone()
    video[..., 16 + 9, 32 + 1] += 1  # window row 1, column 2, lower half
    changed = (case.with_tensors(video=video).run("torch")[0] - case.run("torch")[0]).abs().sum(-1).flatten() > 0
    assert changed.nonzero().flatten().tolist() == [(1 * 3 + 2) * 2 + 1]
