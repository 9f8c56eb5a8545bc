"""Timing with device synchronisation, and memory."""

import functools
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

from apmg_fast.devices import pick_dtype
from apmg_fast.ops import backends

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
# As the trainer chooses. A CPU without bf16 is several times slower, so it gets a quarter of the paper's batch.
DTYPE = pick_dtype("auto", DEVICE, training=True)
PRECISION = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[DTYPE]
CLIPS = 2 if torch.float32 == DTYPE else 8
KERNELS = [name for name in backends.KERNEL_MODULES if ON_GPU and not backends.device_refusal(name, DEVICE)]
# A timed call on a GPU is this many, each on its own input, so that the 50 MB cache is cold and the wait is shared.
ROTATION = 8


def synchronise():
    if ON_GPU:
        torch.cuda.synchronize()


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


def rotating(call, x):
    """`call` on ROTATION copies of `x`: eagerly, and replayed from a graph that is checked on new values."""
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for _ in range(ROTATION)]

    def eagerly():
        for copy in copies:
            result = call(copy)
        return result

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(copies[0])
    with torch.cuda.graph(graph, stream=stream):
        captured = eagerly()
    copies[-1].detach().copy_(x.detach().roll(1, 0))
    graph.replay()
    wanted = call(copies[-1]).float()
    assert (captured.float() - wanted).norm() < 0.02 * wanted.norm(), "the graph ignores its input"
    return eagerly, graph.replay


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronise()
    return (time.perf_counter() - start) / repeats


class Measure:
    """Records variants of a case with pytest-benchmark. Variants of a case are compared with each other."""

    def __init__(self, benchmark, smoke, only=None):
        self.benchmark, self.smoke, self.only = benchmark, smoke, only
        self.rows = []

    def chosen(self, variants):
        return [variant for variant in variants if not self.only or variant in self.only]

    def compile(self, module):
        return torch.compile(module, dynamic=False, backend="eager" if self.smoke else "inductor")

    def __call__(self, case, variant, call, *, memory=True, warm=True, **facts):
        took = seconds(call) if warm else None
        if memory:
            start = time.perf_counter()
            facts["peak_bytes"] = tensor_memory(call)[0]
            took = time.perf_counter() - start
        rounds = 3 if took is None else max(3, min(50, round((0.2 if ON_GPU else 3.0) / took)))
        self.benchmark.group = case
        self.benchmark.extra_info.update(case=case, variant=variant, **facts)
        self.benchmark.pedantic(lambda: seconds(call), rounds=1 if self.smoke else rounds)

    def alternating(self, cases, facts, *, repeats=1, share=1, rounds=5):
        """Time the warm calls in {case: {variant: call}} in turn, so that drift reaches all alike.

        Each call is `share` runs of its case. pytest-benchmark's own row is a whole round, so the variants'
        rows go into its `extra_info`, and are printed at the end.
        """
        times = {(case, variant): [] for case, calls in cases.items() for variant in calls}

        def one_round():
            once = functools.cache(lambda call: seconds(call, repeats) / share)  # cases may share a call
            for (case, variant), taken in times.items():
                taken.append(once(cases[case][variant]))

        self.benchmark.pedantic(one_round, rounds=1 if self.smoke else rounds)
        self.benchmark.extra_info["variants"] = self.rows = [
            {"case": case, "variant": variant, **facts.get(variant, {})}
            | {"seconds": statistics.median(taken), "min": min(taken), "max": max(taken), "rounds": len(taken)}
            for (case, variant), taken in times.items()
        ]
