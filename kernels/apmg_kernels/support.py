"""The devices and shapes that these kernels cover."""

from __future__ import annotations

import torch
import triton

MAX_WINDOW_PATCHES, MAX_TOKENS, MAX_POOL_WIDTH = 64, 8191, 8192


def device_refusal(device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else "under TRITON_INTERPRET=1 it takes only CPU tensors"
    if device.type != "cuda" or not torch.cuda.is_available():
        return "it needs tensors on a GPU (or TRITON_INTERPRET=1, set before Python starts, to interpret on a CPU)"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return None


def shape_refusal(op: str, sizes: tuple[int, ...]) -> str | None:
    if op == "cap" and sizes[0] > MAX_WINDOW_PATCHES:
        return f"a window may hold up to {MAX_WINDOW_PATCHES} patches (window=8), not {sizes[0]}"
    if op == "grouped_attention" and sizes[0] > MAX_TOKENS:
        return f"tokens may hold up to {MAX_TOKENS} per frame, not {sizes[0]}"
    if op == "temporal_cosine_pool" and sizes[0] > MAX_POOL_WIDTH:
        return f"x may be up to {MAX_POOL_WIDTH} wide, not {sizes[0]}"
    return None
