"""Compile Triton's launches for a GPU without touching one, and describe the binaries.

Run as a program, it fills Triton's cache with every op's kernels for this machine's GPU, on all cores.
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from apmg_fast.ops import backends, registration
from apmg_fast.ops.record import OPS
from apmg_fast.ops.trial import Trial
from bench.hazards import hazards, inspect


def has_halves(arguments):
    """A tensor descriptor counts as its tensor."""
    return any(getattr(getattr(a, "base", a), "dtype", None) in (torch.bfloat16, torch.float16) for a in arguments)


class AbsentGPU:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def describe(kernel):
    usage, ptx = inspect(kernel.asm["cubin"], "cuobjdump", "--dump-resource-usage"), kernel.asm["ptx"]
    return {
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
        "hazards": hazards(kernel),
    }


class WithoutProducts(TorchDispatchMode):
    """No result is real anyway, and many CPUs take longer over a 16-bit product than over a compilation."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is torch.ops.aten.mm.default:
            return arguments[0].new_empty(len(arguments[0]), arguments[1].shape[1])
        return op(*arguments, **options or {})


def compile_instead_of_launching(architecture):
    """Returns a list to which each launch adds its binary, its grid and whether it has 16-bit tensors."""
    launches = []

    def launcher(kernel, grid):
        def launch(*arguments, **constants):
            launches.append((kernel.warmup(*arguments, grid=grid, **constants), grid, has_halves(arguments)))

        return launch

    triton.runtime.driver.set_active(AbsentGPU(architecture))
    JITFunction.__getitem__ = launcher
    WithoutProducts().__enter__()
    registration.is_in_torch_dispatch_mode = lambda: False  # a registered operator would leave the mode
    return launches


def compilers(start=compile_instead_of_launching):
    """Processes that compile for this machine's GPU, and stay off it. `start` gets its architecture."""
    major, minor = torch.cuda.get_device_capability()
    workers = min(16, len(os.sched_getaffinity(0)))
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start, (10 * major + minor,))


def compile_example(name, variant):
    Trial(OPS[name].example_call(torch.device("cpu"), torch.bfloat16)).results(variant)


if __name__ == "__main__":
    with compilers() as pool:
        variants = backends.variants("triton", torch.bfloat16)
        for running in [pool.submit(compile_example, name, variant) for name in OPS for variant in variants]:
            running.result()
