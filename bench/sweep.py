"""Time other tile sizes for each Triton kernel at ViT-B's shape in bf16: python -m bench.sweep RESULT.json

The winners go into kernels/apmg_kernels/launch.py. A tile counts only if its binary has no hazard and gives the same
result. Under TRITON_INTERPRET=1 it tries two tiles on a tiny input, which checks only that they agree.
"""

import contextlib
import inspect
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

import apmg_kernels
from apmg_fast.ops import backends
from apmg_fast.ops.record import OPS
from apmg_fast.ops.trial import Trial
from apmg_kernels.launch import FLOAT, HALF, Tiles
from bench.compiling import compile_instead_of_launching, compilers, describe, has_halves

INTERPRETED = triton.knobs.runtime.interpret
TRIES = 2 if INTERPRETED else 20
SMALL = {"height": 16, "length": 17, "hidden": 16, "heads": 1, "width": 96, "outputs": 16}


def recorded_calls(device):
    """The arguments of each launch with tiles, by the launcher's name and whether it computes in 16 bits."""
    calls = {}

    def recording(name, launcher):
        return lambda *arguments: (calls.setdefault((name, has_halves(arguments)), arguments), launcher(*arguments))

    with mock.patch.multiple(apmg_kernels, **{n: recording(n, getattr(apmg_kernels, n)) for n in HALF | FLOAT}):
        for op in OPS.values():
            call = op.example_call(device, torch.float16 if INTERPRETED else torch.bfloat16)
            if device.type == "cuda" and backends.refusal("triton", call):
                continue
            small = {name: size for name, size in SMALL.items() if INTERPRETED and name in call.sizes._fields}
            Trial(call._replace(sizes=call.sizes._replace(**small))).results("triton")
    return calls


def neighbours(name, half):
    """The shipped tiles; then those that differ from the first in one field, in two, and so on."""
    shipped = HALF[name] if half else (FLOAT[name],)
    first, least = (
        shipped[0],
        {"add_norm": 1, "add_norm_gradient": 1}.get(name, 64 if "gelu" in name or "int8" in name else 16),
    )
    sides = [
        [first.outer, *(size for size in (first.outer * 2, first.outer // 2) if size >= least)],
        *(
            [size] if size in (0, 1024) else [size, size * 2, max(16, size // 2)]
            for size in (first.across, first.inner)
        ),
    ]
    every = itertools.product(
        *sides, (first.warps, 12 - first.warps), (first.stages, first.stages + 1, max(1, first.stages - 1))
    )
    others = sorted(map(Tiles._make, every), key=lambda other: sum(a != b for a, b in zip(other, first, strict=True)))
    return list(dict.fromkeys([*shipped, *others]))[:TRIES]


@contextlib.contextmanager
def using(name, tiles):
    with mock.patch.dict(HALF, {name: (tiles,)}), mock.patch.dict(FLOAT, {name: tiles}):
        yield getattr(apmg_kernels, name)


def start_compiler(architecture):
    global launches, calls
    launches = compile_instead_of_launching(architecture)
    with mock.patch.object(triton.runtime.jit.JITFunction, "warmup"):
        calls = recorded_calls(torch.device("cpu"))


def compiled(key, tiles):
    with using(key[0], tiles) as launcher, contextlib.suppress(triton.CompilationError, RuntimeError, ValueError):
        launcher(*calls[key])
        return describe(launches.pop()[0])


def timed(name, arguments, tiles, wanted):
    """Microseconds, or why these tiles do not count."""
    with using(name, tiles) as launcher:
        try:
            launcher(*arguments)
        except triton.OutOfResources:
            return "too large"
        pairs = [
            (got.detach().float().nan_to_num(), right)
            for got, right in zip(arguments, wanted, strict=True)
            if right is not None
        ]
        if not all((got - right).norm() <= 0.05 * right.norm() for got, right in pairs):
            return "another result"
        if INTERPRETED:
            return 0.0
        return round(1e3 * triton.testing.do_bench(lambda: launcher(*arguments), 1, 6, return_mode="median"), 1)


def main(out):
    device, rows = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0), []
    recorded = recorded_calls(device)
    tries = [(key, tiles) for key in recorded for tiles in neighbours(*key)]
    binaries = [{"hazards": []}] * len(tries)
    if not INTERPRETED:
        with compilers(start_compiler) as pool:
            binaries = list(pool.map(compiled, *zip(*tries, strict=True)))
    for (name, half), arguments in recorded.items():
        getattr(apmg_kernels, name)(*arguments)
        named = inspect.signature(getattr(apmg_kernels, name)).bind(*arguments).arguments
        # Which rows each of the `shares` sums depends on the tiles.
        wanted = [
            value.detach().float().nan_to_num() if torch.is_tensor(value) and argument != "shares" else None
            for argument, value in named.items()
        ]
        for (key, tiles), binary in zip(tries, binaries, strict=True):
            if key == (name, half) and binary:
                result = "a hazard" if binary["hazards"] else timed(name, arguments, tiles, wanted)
                usage = {field: binary[field] for field in ("registers", "spilled", "shared") if field in binary}
                outcome = {"fault": result} if isinstance(result, str) else {"microseconds": result}
                rows.append({"kernel": name if half else f"{name} in fp32", "tiles": list(tiles), **outcome, **usage})
        out.write_text(json.dumps(rows))
    return int(any(row.get("fault") == "another result" for row in rows))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
