"""The backends, and why one cannot run a call."""

from __future__ import annotations

import functools
import importlib
import inspect
from types import ModuleType, SimpleNamespace

import torch

from apmg_fast.errors import BackendError
from apmg_fast.ops.record import Signature

BACKENDS = ("auto", "reference", "torch", "triton", "cuda")

# Each module offers `device_refusal`, `SHAPE_REFUSALS` and the launchers listed in docs/kernels.md.
KERNEL_MODULES = {"triton": "apmg_kernels", "cuda": "apmg_fast.ops.extension"}


@functools.cache
def _load(backend: str) -> ModuleType | str:
    try:
        return importlib.import_module(KERNEL_MODULES[backend])
    except ImportError as error:
        return str(error)


def is_built(backend: str) -> bool:
    return backend not in KERNEL_MODULES or not isinstance(_load(backend), str)


def module_of(backend: str) -> ModuleType:
    module = _load(backend)
    if isinstance(module, str):
        raise BackendError(f"backend {backend!r} cannot run: {module}")
    return module


def variants(backend: str, dtype: torch.dtype) -> list[str]:
    """The backend with each of its tile sizes: "triton", "triton/1" and so on."""
    count = getattr(module_of(backend), "tilings", lambda dtype: 1)(dtype)
    return [backend, *(f"{backend}/{tiling}" for tiling in range(1, count))]


@functools.cache
def _retiled(backend: str, tiling: int) -> SimpleNamespace:
    return SimpleNamespace(
        **{
            name: functools.partial(call, tiling=tiling) if "tiling" in inspect.signature(call).parameters else call
            for name, call in inspect.getmembers(module_of(backend), inspect.isfunction)
        }
    )


def kernels(variant: str) -> ModuleType | SimpleNamespace:
    """The launchers of one of `variants`."""
    backend, _, tiling = variant.partition("/")
    return _retiled(backend, int(tiling)) if tiling else module_of(backend)


def device_refusal(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device` at all, or None."""
    if backend not in KERNEL_MODULES:
        return None
    module = _load(backend)
    return module if isinstance(module, str) else module.device_refusal(device)


def refusal(backend: str, call: Signature) -> str | None:
    """Why the kernels of `backend` cannot run this call, or None. Serves both `auto` and a choice by name."""
    if call.dtype not in call.op.kernel_dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in call.op.kernel_dtypes)
        return f"its kernels take {names}, not {call.dtype}"
    if reason := device_refusal(backend, call.device):
        return reason
    least = getattr(module_of(backend), "LEAST_CAPABILITY", {}).get(call.op.name)
    if least and call.device.type == "cuda" and torch.cuda.get_device_capability(call.device) < least:
        return "its kernels for that op need a GPU of compute capability {}.{} or later".format(*least)
    shape_refusal = module_of(backend).SHAPE_REFUSALS.get(call.op.name)
    return shape_refusal(call.sizes) if shape_refusal else "it has no kernels for that op"
