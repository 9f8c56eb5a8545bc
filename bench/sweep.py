"""Time each Triton kernel's other tile sizes at the paper's shape in bf16, and print the best.

The winners go into HALF in kernels/apmg_kernels/launch.py. Under TRITON_INTERPRET=1 it tries two tiles on a
tiny input, which checks only that they give the same result.
"""

import itertools
import time

import torch
import triton

import apmg_kernels
from apmg_fast import nn, ops
from apmg_kernels.launch import HALF, Tiles
from bench.measure import DEVICE, ON_GPU

SECONDS_PER_KERNEL = 80


def recorded_calls():
    """The arguments of each tunable launch in a training step."""
    calls, originals = {name: [] for name in HALF}, {name: getattr(apmg_kernels, name) for name in HALF}

    def recording(name):
        return lambda *arguments: (calls[name].append(arguments), originals[name](*arguments))

    for name in HALF:
        setattr(apmg_kernels, name, recording(name))
    clips, length, size, width = (32, 8, (256, 128), 768) if ON_GPU else (1, 2, (32, 16), 64)
    with torch.autocast(DEVICE.type, torch.bfloat16 if ON_GPU else torch.float16):
        tokens = nn.CAPEmbed(width, backend="triton").to(DEVICE)(torch.randn(clips, length, 3, *size, device=DEVICE))
        tokens = tokens.flatten(0, 1).float()
        queries = torch.randn(len(tokens), 3, 12, width, device=DEVICE) * width**-0.5
        out = ops.grouped_attention(
            torch.cat([tokens[:, :1], tokens], 1), queries, stripes=(1, 2, 4), eps=1e-6, backend="triton"
        )
    out.backward(torch.randn_like(out))
    for name, original in originals.items():
        setattr(apmg_kernels, name, original)
    return calls


def neighbours(tiles):
    """`tiles` first, then those that differ from it in one field, in two, and so on."""
    choices = [(32, 64, 128), (32, 64, 128, 256), (16, 32, 64, 128), (4, 8), (1, 2, 3, 4)]
    every = (Tiles(*values) for values in itertools.product(*choices))
    return sorted(every, key=lambda other: sum(a != b for a, b in zip(other, tiles, strict=True)))


def sweep(name, calls):
    def launch():
        for arguments in calls:
            getattr(apmg_kernels, name)(*arguments)

    tensors = [argument for arguments in calls for argument in arguments if isinstance(argument, torch.Tensor)]
    wanted, shipped, times = [tensor.clone() for tensor in tensors], HALF[name], {}
    deadline = time.monotonic() + SECONDS_PER_KERNEL
    for tiles in neighbours(shipped)[: None if ON_GPU else 2]:
        if time.monotonic() > deadline:
            break
        HALF[name] = tiles
        try:
            launch()
        except (triton.CompilationError, triton.OutOfResources):
            continue
        pairs = [(got.float(), right.float()) for got, right in zip(tensors, wanted, strict=True)]
        if all((got - right).norm() <= 0.05 * right.norm() for got, right in pairs):
            times[tiles] = triton.testing.do_bench(launch, warmup=5, rep=25, return_mode="median") if ON_GPU else None
        else:
            print(f"{name}: {tiles} gives another result")
    HALF[name] = shipped
    if not ON_GPU:
        return print(f"{name}: {len(times)} tiles agree; nothing is timed without a GPU")
    for tiles in sorted(times, key=times.get)[:3]:
        print(f"{name}: {tiles} {1e3 * times[tiles]:.0f} us, against {1e3 * times[shipped]:.0f} us now", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    recorded = recorded_calls()
    with torch.no_grad():
        for kernel, its_calls in recorded.items():
            sweep(kernel, its_calls)
