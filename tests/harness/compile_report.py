"""Compile the Triton kernels for a GPU that is not here, and print what the compiler made, as JSON lines.

    python -m tests.harness.compile_report ARCHITECTURE

The real ops and launchers run on CPU tensors, so every kernel is specialised as a real launch would do it.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import apmg_kernels
from apmg_fast.ops import backends
from tests.harness.oracle import attention, cap, partition, pooling

FRAME = (256, 128)


def _model(width, **options):
    yield cap(1, 2, FRAME, width=8, hidden=width // 4, **options)
    yield attention(1, 256, width, width // 64)
    yield pooling(1, 8, 7, width)


def calls(suite):
    """Cases, each with its dtype and whether that comes from autocast."""
    if suite == "paper":
        for case in _model(768):
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                yield case, dtype, False
        yield cap(1, 2, FRAME, width=8, hidden=192, raster=False, score_grad="none"), torch.bfloat16, False
        yield attention(1, 256, 768, 12), torch.bfloat16, True
        return
    if suite == "sizes":
        for clips, length in [(1, 1), (2, 16), (16, 3)]:
            yield cap(clips, length, FRAME, width=8, hidden=192), torch.bfloat16, False
            yield attention(clips, 256, 768, 12), torch.bfloat16, False
            yield pooling(clips, length, 7, 768), torch.bfloat16, False
        return
    others = [
        *_model(192),
        cap(1, 2, FRAME, width=8, hidden=256, patch=2, window=8),
        cap(1, 2, FRAME, width=8, hidden=96, patch=8, window=2),
        partition(values=768, hidden=192),
        attention(1, 256, 1024, 16, (1, 2, 4, 8)),
        attention(1, 256, 384, 6, (1,)),
        pooling(1, 8, 15, 1024),
    ]
    for case in others:
        yield case, torch.bfloat16, case.op != "cap_partition"


class AbsentGPU:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def describe(kernel, dtype):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name.removesuffix("_kernel"),
        "hash": kernel.hash,
        "dtype": str(dtype).removeprefix("torch."),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
    }


def main(architecture):
    triton.runtime.driver.set_active(AbsentGPU(architecture))
    compiled = []
    JITFunction.__getitem__ = lambda self, grid: lambda *a, **k: compiled.append(self.warmup(*a, grid=grid, **k))
    apmg_kernels.device_refusal = lambda device: None
    assert backends.kernels("triton") is apmg_kernels
    for suite, (case, dtype, autocast) in ((s, call) for s in ("paper", "sizes", "others") for call in calls(s)):
        case = case.to(torch.float32 if autocast else dtype, "cpu")
        if case.op.startswith("cap"):
            case.tensors[case.data].requires_grad_(False)  # no kernel ran, so there is no order to undo
        with torch.autocast("cpu", dtype, enabled=autocast):
            case.run("triton")[0].sum().backward()
        while compiled:
            print(json.dumps({"suite": suite, "triton": triton.__version__, **describe(compiled.pop(0), dtype)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
