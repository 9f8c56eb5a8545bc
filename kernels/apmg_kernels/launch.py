"""Tile sizes, and the one place where kernels are launched."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    """Upper bounds on a program's tile: `outer` x `across`, summed over `inner` at a time."""

    outer: int
    across: int
    inner: int
    warps: int
    stages: int


# Each kernel's tilings, among which `auto` chooses. The first is the fastest that `make gpu-check` found on an
# H100 within sm_86's 99 KB of shared memory, and the second suits a card with fewer resources.
HALF = {
    "partition": (Tiles(64, 64, 64, 4, 2), Tiles(64, 32, 64, 4, 1)),
    "score_gradient": (Tiles(64, 64, 64, 4, 2), Tiles(64, 32, 64, 4, 2)),
    "score_tokens": (Tiles(64, 64, 64, 8, 3), Tiles(32, 64, 64, 4, 2)),
    "token_dots": (Tiles(64, 128, 64, 4, 3), Tiles(64, 64, 32, 4, 3)),
    "token_sums": (Tiles(128, 128, 32, 8, 3), Tiles(64, 64, 32, 4, 3)),
    "token_gradient": (Tiles(32, 64, 128, 4, 2), Tiles(16, 64, 128, 4, 2)),
    "add_norm": (Tiles(2, 1024, 0, 4, 1), Tiles(1, 1024, 0, 2, 1)),
    "add_norm_gradient": (Tiles(1, 1024, 0, 4, 4), Tiles(2, 1024, 0, 8, 3)),
    "packed_attention": (Tiles(64, 0, 64, 4, 2), Tiles(128, 0, 64, 4, 2)),
    "query_gradient": (Tiles(64, 0, 64, 4, 2), Tiles(64, 0, 32, 4, 3)),
    "key_gradient": (Tiles(64, 0, 32, 4, 3), Tiles(64, 0, 64, 4, 2)),
    "linear_gelu": (Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 32, 4, 4)),
    "gelu_gradient": (Tiles(128, 128, 64, 8, 3), Tiles(64, 128, 64, 4, 3)),
    "int8_product": (Tiles(128, 128, 128, 8, 3), Tiles(64, 128, 64, 4, 4)),
}

# Exact fp32 products run on the ordinary cores, whose operands take far more registers.
FLOAT = {
    "summarise": Tiles(32, 32, 64, 4, 1),
    "partition": Tiles(64, 16, 16, 4, 1),
    "score_gradient": Tiles(32, 16, 64, 4, 1),
    "score_tokens": Tiles(32, 64, 16, 4, 2),
    "token_dots": Tiles(32, 64, 16, 4, 2),
    "token_sums": Tiles(64, 64, 16, 8, 2),
    "token_gradient": Tiles(16, 64, 16, 8, 1),
}


def tilings(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.float32 else 2


def tiles(kernel: str, dtype: torch.dtype, tiling: int = 0) -> Tiles:
    return FLOAT[kernel] if dtype == torch.float32 else HALF[kernel][tiling]


# Triton's own `cdiv` and `next_power_of_2` take microseconds each on the host.
def steps(size: int, step: int) -> int:
    return -(-size // step)


def cover(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def block(size: int, limit: int) -> int:
    """The power of two that covers `size`, from 16 (the least that `tl.dot` takes) to `limit`."""
    return max(16, min(limit, cover(size)))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run on the device of the first tensor, in its current stream."""
    with torch.cuda.device_of(next(argument for argument in arguments if isinstance(argument, Tensor))):
        kernel[grid](*arguments, **constants)
