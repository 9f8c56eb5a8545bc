"""The device and precision to compute in."""

from __future__ import annotations

import os

import torch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def pick_device(name: str) -> torch.device:
    """`auto` is this process's GPU if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}") from error
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"device {device} does not exist: PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    in_use = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return in_use and torch.cpu._is_avx512_bf16_supported()


def pick_dtype(precision: str, device: torch.device, *, training: bool) -> torch.dtype:
    """`auto` is the 16-bit type that the hardware has. Training wants bf16's range, and inference fp16's digits.
    For `int8` this is the type of all but the products."""
    if precision in _DTYPES:
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if training and _has_bf16(device) else torch.float16
    return wide_dtype(device)


def wide_dtype(device: torch.device) -> torch.dtype:
    """The fastest type with fp32's range."""
    return torch.bfloat16 if _has_bf16(device) else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)
