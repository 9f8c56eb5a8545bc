"""Inputs for each op, and the comparison of a backend with the float64 reference."""

from dataclasses import dataclass, field

import pytest
import torch

from apmg_fast import ops
from apmg_fast.reference import cap as reference_cap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])
halves = pytest.mark.parametrize("dtype", DTYPES[1:], ids=["fp16", "bf16"])

# In units of a tensor's largest value: one rounding step in half precision, and in fp32 the noise of
# summing in another order.
FLOORS = {torch.float32: 32 * 2.0**-23, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}


def tolerance(exact, plain, dtype):
    """Twice the reference's own error in `dtype`, plus the floor."""
    return 2 * (plain.double() - exact).abs().max() + FLOORS[dtype] * exact.abs().max()


def assert_accurate(name, got, exact, plain, dtype):
    assert got.shape == exact.shape and got.dtype == plain.dtype, name
    error, allowed = (got.double() - exact).abs().max(), tolerance(exact, plain, dtype)
    assert allowed.isfinite(), f"the reference's {name} is not finite"
    assert error <= allowed, f"{name}: error {error:.3g} > {allowed:.3g}, at a scale of {exact.abs().max():.3g}"


@dataclass
class Case:
    """A call of the public function `op`."""

    op: str
    tensors: dict
    options: dict = field(default_factory=dict)

    def to(self, dtype=None, device=DEVICE):
        tensors = {
            name: t.detach().to(device, dtype).requires_grad_() if t.is_floating_point() else t.to(device)
            for name, t in self.tensors.items()
        }
        return Case(self.op, tensors, self.options)

    def with_tensors(self, **tensors):
        return Case(self.op, self.tensors | tensors, self.options)

    @property
    def data(self):
        """The name of the input that has the batch."""
        return next(iter(self.tensors))

    def run(self, backend, order=None):
        """Output, order and scores; the last two are None for ops that do not sort."""
        if order is not None:
            arguments = self.tensors | self.options
            if statistics := arguments.pop("normalisation", None):
                mean, std = torch.tensor(statistics, dtype=torch.float64, device=order.device)[..., None, None]
                arguments["video"] = ((arguments["video"].double() / 255 - mean) / std).to(arguments["patch_weight"])
            return getattr(reference_cap, self.op)(**arguments, order=order)
        extra = {"return_partition": True} if self.op == "cap_embed" else {}
        result = getattr(ops, self.op)(**self.tensors, **self.options, **extra, backend=backend)
        return result if isinstance(result, tuple) else (result, None, None)

    @property
    def leaves(self):
        return {name: tensor for name, tensor in self.tensors.items() if tensor.is_floating_point()}

    def gradients(self, out, grad):
        return torch.autograd.grad(out, list(self.leaves.values()), grad.to(out.dtype), allow_unused=True)

    def results(self, backend):
        """The output and every gradient."""
        out = self.run(backend)[0]
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
        return [out.detach(), *(g for g in self.gradients(out, grad) if g is not None)]


def cap(clips=2, length=2, size=(32, 16), width=32, hidden=16, patch=4, window=4, parts=2, raster=True, **options):
    values, slots = 3 * patch * patch, window * window // parts
    tensors = {
        "video": torch.randn(clips, length, 3, *size),
        "patch_weight": torch.randn(width, 3, patch, patch) * values**-0.5,
        "patch_bias": torch.randn(width) * 0.3,
        "score_x": torch.randn(hidden, width) * width**-0.5,
        "score_y": torch.randn(hidden, width) * width**-0.5,
        "merge_weight": torch.randn(width, slots, width) * (slots * width) ** -0.5,
        "merge_bias": torch.randn(width),
    }
    if raster:
        tensors["raster_weight"] = torch.randn(width, slots, width) * (slots * width) ** -0.5
    return Case("cap_embed", tensors, {"window": window, **options})


def cap_on_pixels(*sizes, **options):
    case = cap(*sizes, normalisation=((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), **options)
    pixels = torch.randint(256, case.tensors["video"].movedim(2, -1).shape, dtype=torch.uint8)
    return case.with_tensors(video=pixels.movedim(-1, 2))


def partition(clips=2, length=2, windows=3, size=16, values=32, hidden=16, **options):
    weights = {name: torch.randn(hidden, values) * values**-0.5 for name in ("score_x", "score_y")}
    return Case("cap_partition", {"patches": torch.randn(clips, length, windows, size, values), **weights}, options)


def attention(clips=2, length=16, width=64, heads=2, stripes=(1, 2, 4)):
    tokens = torch.randn(clips, 1 + length, width) * 2 + torch.randn(clips, 1 + length, 1)
    queries = torch.randn(clips, len(stripes), heads, width) * width**-0.5
    return Case("grouped_attention", {"tokens": tokens, "queries": queries}, {"stripes": stripes, "eps": 1e-6})


def pooling(clips=2, length=3, groups=2, width=16):
    x = torch.randn(clips, length, groups, width) + torch.randn(clips, 1, groups, width)
    return Case("temporal_cosine_pool", {"x": x})


every_op = pytest.mark.parametrize("make", [cap, partition, attention, pooling])


def check(case, backend, dtype, autocast=None, half_input=False):
    """Compare outputs and every gradient. Of a sort, the scores, the order and the output given that order."""
    ours, plain = case.to(dtype), case.to(dtype)
    if half_input:
        ours, plain = (c.with_tensors(**{c.data: c.tensors[c.data].to(autocast)}) for c in (ours, plain))
    exact, precision = ours.to(torch.float64), autocast or dtype
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        out, order, scores = ours.run(backend)
        plain_out, _, plain_scores = plain.run("reference", order)
    exact_out, _, exact_scores = exact.run("reference", order)

    if order is not None:
        assert_accurate("scores", scores, exact_scores, plain_scores.float(), precision)
        assert torch.equal(order, scores.argsort(dim=-1, descending=True, stable=True))
        inversions = exact_scores.gather(-1, order).diff(dim=-1)
        assert inversions.max() <= 2 * tolerance(exact_scores, plain_scores, precision), "order"
    assert_accurate("output", out, exact_out, plain_out, precision)

    grad = torch.randn(out.shape).to(out)
    gradients = ours.gradients(out, grad), exact.gradients(exact_out, grad), plain.gradients(plain_out, grad)
    for name, got, wanted, rounded in zip(case.leaves, *gradients, strict=True):
        assert (got is None) == (wanted is None), name
        if got is not None:
            assert_accurate(f"gradient of {name}", got, wanted, rounded, precision)


def check_or_refusal(case, backend, dtype, cuda_refuses):
    """`cuda_refuses` is part of the reason that the cuda backend gives, or None if it covers the case."""
    if backend == "cuda" and cuda_refuses:
        with pytest.raises(ops.BackendError, match=cuda_refuses):
            check(case, backend, dtype)
    else:
        check(case, backend, dtype)
