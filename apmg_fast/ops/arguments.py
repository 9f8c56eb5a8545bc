"""Checks and conversions that every op applies to its arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def require_shape(name: str, tensor: Tensor, *shape: int | str, pixels: bool = False) -> None:
    """Require a floating-point tensor of this shape, or with `pixels` a uint8 one. A name stands for any size."""
    fits = tensor.ndim == len(shape) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), got {tuple(tensor.shape)}")
    if not tensor.is_floating_point() and not (pixels and tensor.dtype == torch.uint8):
        raise ValueError(f"{name} must be a floating-point tensor, got {tensor.dtype}")


def require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def compute_dtype(**tensors: Tensor | None) -> torch.dtype:
    """The dtype of an op's matrix products: autocast's if it is on, else the one that all but uint8 tensors share."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first_name, first = given[0] if given[0][1].is_floating_point() else given[1]
    autocast = torch.is_autocast_enabled(first.device.type) and first.dtype != torch.float64
    for name, tensor in given:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {first.device}")
        if not autocast and tensor.dtype not in (first.dtype, torch.uint8):
            raise ValueError(
                f"{name} is {tensor.dtype} but {first_name} is {first.dtype}; cast one, or use torch.autocast"
            )
    return torch.get_autocast_dtype(first.device.type) if autocast else first.dtype


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switches autocast off only where it is on: an exported program records each switch, and then does not load."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def dense(tensor: Tensor) -> Tensor:
    """The layout that kernels may assume: contiguous and aligned to 32 bytes, as tensor cores need."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 32 else tensor
