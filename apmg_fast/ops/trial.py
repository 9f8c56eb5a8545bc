"""Run a backend at a call's very signature: is it right, does it repeat, and how long does it take?"""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor

from apmg_fast.ops.record import Signature, normal

# Relative errors in the 2-norm. A wrong index gives an error near 1; fp32 leaves room for TF32 GEMMs.
_LIMITS = {torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 8e-2}

# The paper's batch, which fills a large card. On a CPU, only an interpreter runs kernels.
FRAMES = {"cuda": 64, "cpu": 2}

_ROUNDS = 7
_HEAD_START = 4_000_000  # GPU cycles: about 2 ms, in which the host queues a whole call


class Trial:
    """Inputs for one signature. They leave the global random state alone."""

    def __init__(self, call: Signature) -> None:
        self.call, self.generator = call, torch.Generator(call.device).manual_seed(0)
        drawn = call.op.inputs(call.sizes, FRAMES[call.device.type], self.generator)
        self.tensors = [
            None if dtype is None else _typed(tensor, dtype) for tensor, dtype in zip(drawn, call.dtypes, strict=True)
        ]
        self.leaves = [
            tensor.requires_grad_(call.backward)
            for tensor, source in zip(self.tensors, drawn, strict=True)
            if tensor is not None and source.requires_grad
        ]
        self.grads: list[Tensor] = []

    def results(self, variant: str) -> list[Tensor]:
        """The outputs, and then the gradients."""
        call = self.call
        outputs = call.op.run(variant, call.sizes, call.dtype, *self.tensors)
        if not call.backward:
            return list(outputs)
        learning = [output for output in outputs if output.requires_grad]
        self.grads = self.grads or [(normal(self.generator, *out.shape) / 16).to(out.dtype) for out in learning]
        return [*(output.detach() for output in outputs), *torch.autograd.grad(learning, self.leaves, self.grads)]

    def fault(self, variant: str, wanted: list[Tensor]) -> str | None:
        """What is wrong with the results of `variant`, or None."""
        try:
            first, second = self.results(variant), self.results(variant)
            repeats = all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(first, second, strict=True))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a compiler or driver raises, the kernel is unusable
            return f"{type(error).__name__}: {str(error).strip()[:300]}"
        for index, (got, right) in enumerate(zip(first, wanted, strict=True)):
            distance, size = (got.float() - right.float()).norm(), right.float().norm()
            if not distance <= _LIMITS[self.call.dtype] * size:
                return f"result {index} differs from the torch backend's by {distance / size:.1e}"
        return None if repeats else "two runs on the same input differ"

    def seconds(self, variant: str) -> float:
        """The median time. On a GPU it leaves out the host's, which a model's other work hides."""
        return statistics.median(self._time(variant) for _ in range(_ROUNDS))

    def _time(self, variant: str) -> float:
        if self.call.device.type != "cuda":
            began = time.perf_counter()
            self.results(variant)
            return time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(self.call.device):
            torch.cuda._sleep(_HEAD_START)
            start.record()
            self.results(variant)
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Values from -1 to 1 as pixels if `dtype` is uint8, which stands for (pixel - 128) / 128."""
    tensor = tensor.detach()
    return ((tensor * 128 + 128).clamp(0, 255) if dtype == torch.uint8 else tensor).to(dtype)
