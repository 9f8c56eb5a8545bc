"""Tile sizes, and the one place where kernels are launched."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Tiles(NamedTuple):
    """Upper bounds on a matrix product's tile: `outer` x `across`, summed over `inner` at a time."""

    outer: int
    across: int
    inner: int
    warps: int
    stages: int


# Chosen from the compiler's reports: 64 rows or more for Hopper's wgmma, no spills, and shared memory
# within sm_86's 99 KB. `make gpu-sweep` times the alternatives.
HALF = {
    "partition": Tiles(64, 64, 64, 4, 2),
    "score_gradient": Tiles(64, 64, 64, 4, 2),
    "token_dots": Tiles(64, 128, 64, 4, 3),
    "token_sums": Tiles(128, 128, 32, 8, 3),
    "token_gradient": Tiles(64, 64, 32, 4, 2),
}

# Exact fp32 products run on the ordinary cores, whose operands take far more registers.
FLOAT = {
    "partition": Tiles(64, 16, 16, 4, 1),
    "score_gradient": Tiles(32, 16, 64, 4, 1),
    "token_dots": Tiles(32, 64, 16, 4, 2),
    "token_sums": Tiles(64, 64, 16, 8, 2),
    "token_gradient": Tiles(32, 64, 16, 8, 1),
}


def tiles(kernel: str, dtype: torch.dtype) -> Tiles:
    return (FLOAT if dtype == torch.float32 else HALF)[kernel]


def block(size: int, limit: int) -> int:
    """The power of two that covers `size`, from 16 (the least that `tl.dot` takes) to `limit`."""
    return max(16, min(limit, triton.next_power_of_2(size)))


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run on the device of `first`, in its current stream."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants)
