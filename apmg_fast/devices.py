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


def pick_dtype(precision: str, device: torch.device, *, training: bool) -> torch.dtype:
    """`auto` is the half precision that the hardware has. On a CPU only training uses it, so that
    embeddings agree between machines, batch sizes and the exported model."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if training and native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)
