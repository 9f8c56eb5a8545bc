"""Timing with device synchronisation, and memory."""

import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from apmg_fast.ops import backends

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
KERNELS = ["triton", "cuda"] if ON_GPU else []
# A graph holds this many calls, each on its own input, so that the 50 MB cache is cold and the launch is shared.
ROTATION = 8


def synchronise():
    if ON_GPU:
        torch.cuda.synchronize()


def require(backend):
    if reason := backends.device_refusal(backend, DEVICE):
        pytest.skip(reason)


def tensor_memory(call):
    """Bytes of tensors above the starting level: at the peak of `call`, and still held by its result."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        _held = call()
        return torch.cuda.max_memory_allocated() - start, torch.cuda.memory_allocated() - start
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        _held = call()
    level = peak = 0
    for event in sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            level += event.nbytes()
            peak = max(peak, level)
    return peak, level


def as_graph(call, x):
    """Capture `call` on ROTATION copies of `x`, and check that a replay computes on new values."""
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for _ in range(ROTATION)]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(copies[0])
    with torch.cuda.graph(graph, stream=stream):
        for copy in copies:
            captured = call(copy)
    copies[-1].detach().normal_()
    graph.replay()
    wanted = call(copies[-1]).float()
    assert (captured.float() - wanted).norm() < 0.02 * wanted.norm(), "the graph ignores its input"
    return lambda keep=copies: graph.replay()


class Measure:
    """Records one variant of one case with pytest-benchmark. Variants of a case are compared with each other."""

    def __init__(self, benchmark, smoke):
        self.benchmark, self.smoke = benchmark, smoke

    def compile(self, module):
        return torch.compile(module, dynamic=False, backend="eager" if self.smoke else "inductor")

    def __call__(self, case, variant, call, *, calls=1, memory=True, warm=True, **facts):
        def synchronised():
            call()
            synchronise()

        start = time.perf_counter()
        if warm:
            synchronised()
        if memory:
            start = time.perf_counter()
            facts["peak_bytes"] = tensor_memory(synchronised)[0]
        budget = 0.2 if ON_GPU else 3.0
        seconds = time.perf_counter() - start
        rounds = 2 if seconds > 10 else max(3, min(50, round(budget / seconds))) if warm or memory else 3
        self.benchmark.group = case + (f" ({calls} calls)" if calls > 1 else "")
        self.benchmark.extra_info.update(case=case, variant=variant, calls=calls, **facts)
        self.benchmark.pedantic(synchronised, rounds=1 if self.smoke else rounds)
