"""Run one op on a small input, forward and backward, and compare two backends."""

from __future__ import annotations

import torch
from torch import Tensor

from apmg_fast.ops.attention import grouped_attention
from apmg_fast.ops.cap import cap_embed
from apmg_fast.ops.pooling import temporal_cosine_pool

OPS = ("cap", "grouped_attention", "temporal_cosine_pool")

# Relative errors in the 2-norm. A wrong index gives an error near 1; fp32 leaves room for TF32 GEMMs.
_LIMITS = {torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def _results(backend: str, op: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    # The reference would round its scores to `dtype` and sort them differently, so it gets the inputs in float64.
    wide = torch.float64 if backend == "reference" else dtype

    def leaf(values: Tensor) -> Tensor:
        return values.to(dtype).to(device, wide).requires_grad_()

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return leaf(torch.randn(shape, generator=generator) * scale)

    def whole(*shape: int) -> Tensor:
        return leaf(torch.randint(-1, 2, shape, generator=generator))

    if op == "cap":
        # Small whole numbers make every score exact, so that backends must agree on the order.
        video, stem = whole(2, 2, 3, 32, 16), leaf(torch.eye(64, 48).view(64, 3, 4, 4))
        merge, raster = normal(64, 8, 64, scale=0.05), normal(64, 8, 64, scale=0.05)
        weights = whole(64), whole(48, 64), whole(48, 64), merge, normal(64)
        inputs = [video, stem, *weights, raster]
        out = cap_embed(video, stem, *weights, raster_weight=raster, backend=backend)
    elif op == "grouped_attention":
        inputs = [normal(2, 81, 192), normal(2, 3, 3, 192, scale=0.1)]
        out = grouped_attention(inputs[0], inputs[1], stripes=(1, 2, 4), eps=1e-6, backend=backend)
    else:
        inputs = [normal(2, 5, 3, 192)]
        out = temporal_cosine_pool(inputs[0], backend=backend)
    return [out.detach(), *torch.autograd.grad(out, inputs, normal(*out.shape))]


def failure(backend: str, op: str, device: torch.device, dtype: torch.dtype, against: str = "torch") -> str | None:
    """What is wrong with `backend`'s kernels for `op`, or None. Leaves the global random state alone."""
    try:
        results = _results(backend, op, device, dtype)
    except Exception as error:  # whatever a compiler or driver raises, the kernel is unusable
        return f"{type(error).__name__}: {error}"
    for index, (got, wanted) in enumerate(zip(results, _results(against, op, device, dtype), strict=True)):
        distance = float((got.float() - wanted.float()).norm() / wanted.float().norm())
        if not distance <= _LIMITS[dtype]:
            what = f"gradient {index}" if index else "the output"
            return f"{what} differs from the {against} backend's by {distance:.1e}"
    return None
