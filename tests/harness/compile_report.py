"""Compile the Triton kernels for a GPU that is not here, and print what the compiler made, as JSON lines.

    python -m tests.harness.compile_report ARCHITECTURE [SUITE...]

The real ops and launchers run on CPU tensors, so every kernel is specialised as a real launch would do it.
"""

import json
import sys

import torch
import triton

from apmg_fast.ops import backends, trial
from apmg_fast.ops.record import OPS
from apmg_kernels import LEAST_CAPABILITY
from bench.compiling import compile_instead_of_launching, describe

CPU, HALF = torch.device("cpu"), torch.bfloat16
PLANAR = {"channels": 3, "width": 128, "patch_width": 4}


def sides(*sizes):
    return dict(zip(("patch_height", "patch_width", "window_height", "window_width"), sizes, strict=True))


# Other models and ablations: an op, the sizes that differ from its example's, and its first tensor's dtype.
OTHERS = [
    ("partition", PLANAR, torch.float32),
    ("partition", {"paths": 1}, None),
    ("partition", {"hidden": 48, "height": 128, "width": 192}, None),
    ("partition", {"hidden": 256, "slots": 32, **sides(2, 6, 8, 8)}, None),
    ("partition", {**PLANAR, "hidden": 96, "slots": 2, **sides(8, 8, 2, 2)}, HALF),
    ("partition", {"height": 48, "width": 768, "slots": 16, "paths": 1, **sides(1, 768, 16, 1)}, HALF),
    ("grouped_attention", {}, HALF),
    ("grouped_attention", {"length": 65, "width": 192, "heads": 3}, None),
    ("grouped_attention", {"width": 1024, "heads": 16, "stripes": (1, 2, 4, 8)}, None),
    ("grouped_attention", {"width": 384, "heads": 6, "stripes": (1,)}, None),
    ("temporal_cosine_pool", {"width": 192}, torch.float32),
    ("temporal_cosine_pool", {"groups": 15, "width": 1024}, None),
    ("add_norm", {"width": 192}, torch.float32),
    ("packed_attention", {"length": 65, "heads": 3}, None),
    ("packed_attention", {"length": 197, "head_width": 128}, None),
    ("mlp", {"width": 192, "hidden": 768}, None),
    ("mlp", {"quick": True}, None),
]  # fmt: skip


def calls(suite):
    """Signatures, each with a variant of the backend and a number of frames."""
    if suite == "others":
        for name, sizes, first in OTHERS:
            call = OPS[name].example_call(CPU, HALF)
            dtypes = (first or call.dtypes[0], *call.dtypes[1:])
            yield (
                call._replace(
                    sizes=call.sizes._replace(**sizes), dtypes=dtypes, dtype=dtypes[0] if "pool" in name else HALF
                ),
                "triton",
                2,
            )
        return
    for op in OPS.values():
        if suite == "sizes":
            yield from ((op.example_call(CPU, HALF), "triton", frames) for frames in (1, 3, 16))
            continue
        for dtype in op.kernel_dtypes:
            yield from ((op.example_call(CPU, dtype), variant, 2) for variant in backends.variants("triton", dtype))


def main(architecture, *suites):
    launches, described = compile_instead_of_launching(int(architecture)), {}
    for suite in suites or ("paper", "sizes", "others"):
        for call, variant, trial.FRAMES["cpu"] in calls(suite):
            if divmod(int(architecture), 10) < LEAST_CAPABILITY.get(call.op.name, (0, 0)):
                continue
            trial.Trial(call).results(variant)
            while launches:
                kernel, grid, half = launches.pop(0)
                if kernel.hash not in described:
                    described[kernel.hash] = describe(kernel)
                name = {"op": call.op.name, "kernel": kernel.name.removesuffix("_kernel"), "variant": variant}
                launch = {"dtype": str(call.dtype).removeprefix("torch."), "half": half, "grid": grid}
                source = {"suite": suite, "triton": triton.__version__, "hash": kernel.hash}
                print(json.dumps(name | launch | described[kernel.hash] | source), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
