"""The devices and shapes that these kernels cover."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton


def device_refusal(device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else "under TRITON_INTERPRET=1 it takes only CPU tensors"
    if device.type != "cuda" or not torch.cuda.is_available():
        return "it needs tensors on a GPU (or TRITON_INTERPRET=1, set before Python starts, to interpret on a CPU)"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return None


# Ops that need a later GPU than the rest. Without Hopper's copy engine, the MLP's kernels spill and do not prefetch.
LEAST_CAPABILITY = {"mlp": (9, 0)}


def _up_to(size: str, limit: int, rule: str) -> Callable[[Any], str | None]:
    return lambda sizes: f"{rule.format(limit)}, not {getattr(sizes, size)}" if getattr(sizes, size) > limit else None


# For each op that has kernels here: its sizes -> why they are not covered, or None.
SHAPE_REFUSALS = {
    "partition": _up_to("patches", 64, "a window may hold up to {} patches (window=8)"),
    "grouped_attention": _up_to("length", 8191, "tokens may hold up to {} per frame"),
    "temporal_cosine_pool": _up_to("width", 8192, "x may be up to {} wide"),
    "add_norm": _up_to("width", 2048, "tokens may be up to {} wide"),
    "packed_attention": lambda sizes: (
        None if sizes.head_width in (16, 32, 64, 128) else "heads must be 16, 32, 64 or 128 wide"
    ),
    "mlp": lambda sizes: "its widths must be multiples of 8" if sizes.width % 8 or sizes.hidden % 8 else None,
    "int8_linear": _up_to("width", 8192, "x may be up to {} wide"),
}
