"""Which backend runs an op, and why another cannot."""

from __future__ import annotations

import functools
import importlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from apmg_fast.errors import BackendError
from apmg_fast.ops.arguments import require_choice

BACKENDS = ("auto", "reference", "torch", "triton", "cuda")

# Each module offers `device_refusal`, `shape_refusal` and the kernels listed in docs/kernels.md.
KERNEL_MODULES = {"triton": "apmg_kernels", "cuda": "apmg_fast.ops.extension"}

# The kernel backends that `auto` tries on each type of device, before `torch`.
AUTO_ORDER = {"cuda": ("triton", "cuda")}

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_verdicts: dict[tuple[str, str, torch.device, torch.dtype], bool] = {}


@functools.cache
def _load(backend: str) -> ModuleType | str:
    try:
        return importlib.import_module(KERNEL_MODULES[backend])
    except ImportError as error:
        return str(error)


def is_built(backend: str) -> bool:
    return backend not in KERNEL_MODULES or not isinstance(_load(backend), str)


def kernels(backend: str) -> ModuleType:
    module = _load(backend)
    if isinstance(module, str):
        raise BackendError(f"backend {backend!r} cannot run: {module}")
    return module


def device_refusal(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device` at all, or None."""
    if backend not in KERNEL_MODULES:
        return None
    module = _load(backend)
    return module if isinstance(module, str) else module.device_refusal(device)


def refusal(backend: str, op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> str | None:
    """Why `backend` cannot run this call, or None. Serves both `auto` and a choice by name."""
    if backend not in KERNEL_MODULES:
        return None
    if dtype not in KERNEL_DTYPES:
        return f"its kernels take float32, float16 and bfloat16, not {dtype}"
    return device_refusal(backend, device) or kernels(backend).shape_refusal(op, sizes)


def _trusted(backend: str, op: str, device: torch.device, dtype: torch.dtype) -> bool:
    from apmg_fast.ops.self_check import failure  # imports the ops, which import this module

    key = (backend, op, device, dtype)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        # A fresh thread has none of the caller's grad mode, autocast, checkpoint hooks or tracing.
        with ThreadPoolExecutor(1) as thread:
            problem = thread.submit(failure, backend, op, device, dtype).result()
        if problem:
            warnings.warn(
                f"the {backend} kernel for {op} ({dtype}, {device}) failed its check and is not used: {problem}",
                RuntimeWarning,
                stacklevel=2,
            )
        _verdicts[key] = problem is None
    return _verdicts[key]


@torch.compiler.assume_constant_result
def _resolve(requested: str, op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> str:
    if requested != "auto":
        if reason := refusal(requested, op, device, dtype, sizes):
            raise BackendError(f"backend {requested!r} cannot run {op}: {reason}")
        return requested
    for backend in AUTO_ORDER.get(device.type, ()):
        if refusal(backend, op, device, dtype, sizes) is None and _trusted(backend, op, device, dtype):
            return backend
    return "torch"


def choose(requested: str, op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> str:
    """The backend for one call. `sizes` leave out batch and clip length, so that those stay dynamic."""
    require_choice("backend", requested, BACKENDS)
    if requested in ("reference", "torch"):
        return requested
    return _resolve(requested, op, device, dtype, *[int(guard_scalar(size)) for size in sizes])
