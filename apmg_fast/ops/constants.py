"""Small constant tensors that are built once for each device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

kept: dict[tuple[Any, ...], Tensor] = {}


def constant(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep the results of `build`. Sending them again would wait for the GPU, which a CUDA graph cannot do."""

    @functools.wraps(build)
    def call(*arguments: Any) -> Tensor:
        if torch.compiler.is_compiling() or torch._guards.active_fake_mode():
            return build(*arguments)
        if (key := (build, *arguments)) not in kept:
            with torch.inference_mode(False):  # or no later call could save it for a backward pass
                kept[key] = build(*arguments)
        return kept[key]

    return call
