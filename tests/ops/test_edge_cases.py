"""Inputs and ways of calling that break other kernel packages."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from apmg_fast import nn, ops
from tests.harness.oracle import (
    DEVICE,
    attention,
    cap,
    check,
    check_or_refusal,
    dtypes,
    every_op,
    halves,
    partition,
    pooling,
)


def assert_same(got, wanted, **tolerances):
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, **tolerances)


LAYOUTS = {
    "sliced": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "reversed-dimensions": lambda t: t.permute(*range(t.ndim)[::-1]).contiguous().permute(*range(t.ndim)[::-1]),
    "channels-last": lambda t: t.movedim(-3, -1).contiguous().movedim(-1, -3) if t.ndim > 3 else t,
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout(backend, make, layout):
    case = make().to()
    moved = case.with_tensors(**{n: LAYOUTS[layout](t.detach()).requires_grad_() for n, t in case.tensors.items()})
    assert_same(moved.results(backend), case.results(backend), rtol=1e-4, atol=1e-4)


@every_op
def test_gradient_with_stride_0(backend, make):
    case = make().to()
    case.run(backend)[0].sum().backward()
    out = case.run(backend)[0]
    wanted = case.gradients(out, torch.ones_like(out))
    assert_same([tensor.grad for tensor in case.tensors.values()], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
@pytest.mark.parametrize(
    "make",
    [
        lambda: partition(1, 8, 128, values=48),
        lambda: cap(1, 8, (256, 128), raster=False),
        lambda: attention(1, 256, 768, 1, (1,)),
        lambda: pooling(1, 8, 7, 768),
    ],
    ids=["partition", "cap", "attention", "pooling"],
)
def test_more_than_2_to_the_31_elements(backend, make):
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs a GPU with 70 GB")
    torch.cuda.empty_cache()
    small = make().to(torch.bfloat16)
    copies = 2**31 // small.tensors[small.data].numel() + 2
    batched = [name for name in small.tensors if name in (small.data, "queries")]
    padded = {}
    for name in batched:
        padded[name] = small.tensors[name].new_zeros(copies, *small.tensors[name].shape[1:])
        padded[name][-1:] = small.tensors[name].detach()
    large = small.with_tensors(**{name: tensor.requires_grad_() for name, tensor in padded.items()})
    wanted, out = small.run(backend)[0], large.run(backend)[0]
    grad = torch.zeros_like(out)
    grad[-1:] = torch.randn_like(wanted)
    pairs = [(out, wanted), *zip(large.gradients(out, grad), small.gradients(wanted, grad[-1:]), strict=True)]
    for got, value in pairs:  # a library product may round differently at this size, and so flip a few near-ties
        assert (got[-len(value) :] - value).float().norm() < 0.1 * value.float().norm()


@pytest.mark.gpu
@every_op
def test_side_stream(backend, make):
    case = make().to()
    wanted, data = case.results(backend), case.tensors[case.data].detach()
    late, stream = torch.zeros_like(data), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on the default stream would read zeros
        got = case.with_tensors(**{case.data: late.copy_(data).requires_grad_()}).results(backend)
    stream.synchronize()
    assert_same(got, wanted)


@pytest.mark.gpu
@every_op
def test_second_device(backend, make):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = make()
    got = case.to(device="cuda:1").results(backend)
    assert torch.cuda.current_device() == 0
    assert_same([tensor.to(0) for tensor in got], case.to(device="cuda:0").results(backend))


@pytest.mark.gpu
@every_op
def test_cuda_graph(backend, make):
    case, graph, stream = make().to(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        out = case.run(backend)[0]
        return [out.detach(), *case.gradients(out, out.detach())]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    case.tensors[case.data].detach().normal_()
    graph.replay()
    assert_same(captured, step())


@every_op
@halves
@pytest.mark.parametrize("half_input", [False, True], ids=["fp32-input", "half-input"])
def test_autocast(backend, make, dtype, half_input):
    check(make(), backend, torch.float32, autocast=dtype, half_input=half_input)


def compiled(case, backend, compiler):
    torch.compiler.reset()
    op = getattr(ops, case.op)

    @torch.compile(fullgraph=True, backend=compiler)
    def call(tensors):
        result = op(**tensors, **case.options, backend=backend)
        return result[0] if isinstance(result, tuple) else result

    return call


@every_op
def test_inductor_makes_one_graph_with_the_same_results(backend, make):
    case = make().to()
    out = compiled(case, backend, "inductor")(case.tensors)
    wanted = case.run(backend)[0]
    got = [out, *case.gradients(out, wanted.detach())]
    assert_same(got, [wanted, *case.gradients(wanted, wanted.detach())], rtol=1e-3, atol=1e-3)


@every_op
def test_few_compilations_over_batch_sizes_and_lengths(backend, make):
    counter = CompileCounterWithBackend("eager")
    call = compiled(make(), backend, counter)
    for clips, length in [(2, 2), (3, 4), (5, 3), (4, 7), (6, 5)]:
        case = (make(clips) if make is attention else make(clips, length)).to()
        with torch.no_grad():
            assert len(call(case.tensors)) == clips
    assert counter.frame_count <= 2


@every_op
def test_repeats_bit_for_bit(backend, make):
    case = make().to(torch.bfloat16)
    assert_same(case.results(backend), case.results(backend), rtol=0, atol=0)


@dtypes
def test_constant_image_keeps_raster_order(backend, dtype):
    case = cap(length=3, size=(48, 16), hidden=48)
    case = case.with_tensors(video=torch.full_like(case.tensors["video"], 0.7)).to(dtype)
    order = case.run(backend)[1]
    assert torch.equal(order, torch.arange(16, device=DEVICE).expand_as(order))
    _, _, _, _, grad_x, grad_y, *others = case.results(backend)
    assert all(tensor.isfinite().all() for tensor in others)
    assert grad_x.abs().max() < 1e-2 and grad_y.abs().max() < 1e-2


def test_ties_keep_their_order(backend):
    case = partition()
    patches = case.tensors["patches"][..., torch.arange(16) % 3, :]
    _, order, scores = case.with_tensors(patches=patches).to().run(backend)
    assert torch.equal(scores[..., 3:], scores[..., :-3])
    assert torch.equal(order, scores.argsort(dim=-1, descending=True, stable=True))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_scores_that_are_not_finite(backend, value):
    case = cap()
    case.tensors["video"][0, 0, 0, 5, 5] = case.tensors["video"][0, 0, 1, 9, 2] = value
    out, order, scores = case.to().run(backend)
    assert torch.equal(order, scores.argsort(dim=-1, descending=True, stable=True))
    assert not out[0, 0, :2].isfinite().all() and not scores[0, 0, 0].isfinite().all()
    assert out[1].isfinite().all() and out[0, :, 2:].isfinite().all()


@pytest.mark.parametrize("make", [attention, pooling])
def test_nan_reaches_the_output(backend, make):
    case = make()
    case.tensors[case.data][0, 1].view(-1)[3] = float("nan")
    out = case.to().run(backend)[0]
    assert out[0, 0].isnan().any() and out[1].isfinite().all()


@pytest.mark.parametrize(
    ("make", "cuda_refuses"),
    [
        (lambda: cap(length=7, size=(18, 27), patch=3, window=3, parts=3, hidden=5, width=20), "must hold 16 patches"),
        (lambda: partition(size=5, values=7, hidden=3), "must hold 16 patches"),
        (lambda: attention(length=15, heads=5, stripes=(1, 3, 5)), None),
        (lambda: attention(length=63, width=50, heads=5, stripes=(7,)), "multiple of 64"),
        (lambda: pooling(length=7, groups=3, width=40), None),
        (lambda: pooling(length=19, groups=1, width=9), "multiple of 8"),
    ],
)
def test_odd_sizes(backend, make, cuda_refuses):
    check_or_refusal(make(), backend, torch.float32, cuda_refuses)


def test_padding_loses_to_very_low_scores(backend):
    case = attention(length=12)
    case.tensors["tokens"][..., 0] += 30
    case.tensors["queries"][..., 0] = -3  # scores near -20, against 0 for padding
    check(case, backend, torch.float32)


@every_op
def test_empty_batch(backend, make):
    case = make(0).to()
    out, *gradients = case.results(backend)
    assert out.shape == (0, *make(1).run("reference")[0].shape[1:])
    assert all(not gradient.any() for gradient in gradients)


@pytest.mark.parametrize("make", [cap, partition, pooling])
def test_one_frame(backend, make):
    check(make(1, 1), backend, torch.float32)


@pytest.mark.parametrize("make", [partition, attention, pooling])
@dtypes
def test_zero_vector(backend, make, dtype):
    case = make()
    case.tensors[case.data][0, 1] = 0
    assert all(result.isfinite().all() for result in case.to(dtype).results(backend))
    check(case, backend, dtype)


@every_op
def test_writes_to_nothing_that_it_is_given(backend, make):
    case = make().to()
    before = [tensor.detach().clone() for tensor in case.tensors.values()]
    out = case.run(backend)[0]
    grad = torch.randn_like(out)
    before += [grad.clone(), out.detach().clone()]
    case.gradients(out, grad)
    assert_same([*case.tensors.values(), grad, out], before, rtol=0, atol=0)


@halves
@pytest.mark.parametrize("make", [attention, pooling])
def test_outlier_channels(backend, make, dtype):
    case = make(width=192)
    data = case.tensors[case.data]
    data[:, ::2, ..., [5, 100]] += torch.tensor([1000.0, -900.0])
    check(case, backend, dtype)


def test_no_stale_folded_weights(backend):
    module, video = nn.CAPEmbed(64, backend=backend).to(DEVICE), torch.randn(1, 2, 3, 16, 16, device=DEVICE)

    def assert_current():
        fresh = nn.CAPEmbed(64, backend=backend).to(module.merge_bias)
        fresh.load_state_dict(module.state_dict())
        with torch.inference_mode():
            out = module(video.to(module.merge_bias))
            assert torch.equal(out, fresh(video.to(module.merge_bias)))
        return out.float()

    first = assert_current()
    module(video).square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01, fused=True).step()
    second = assert_current()
    module.load_state_dict(nn.CAPEmbed(64).state_dict())
    assert not torch.allclose(first, second) and not torch.allclose(second, assert_current())
    module.to(torch.bfloat16)
    assert_current()
