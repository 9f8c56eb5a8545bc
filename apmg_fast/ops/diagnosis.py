"""What is installed, and which backends work on a device."""

from __future__ import annotations

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from apmg_fast import __version__
from apmg_fast.devices import pick_device
from apmg_fast.ops import backends, self_check


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _state(backend: str, device: torch.device) -> dict[str, Any]:
    reason, checks = backends.device_refusal(backend, device), {}
    if reason is None and device.type == "cuda" and backend in backends.KERNEL_MODULES:
        for op in self_check.OPS:
            for dtype in backends.KERNEL_DTYPES:
                checks[f"{op} {dtype}"] = self_check.failure(backend, op, device, dtype, "reference") or "ok"
        reason = next((f"{name}: {result}" for name, result in checks.items() if result != "ok"), None)
    return {"built": backends.is_built(backend), "usable": reason is None, "reason": reason, "checks": checks}


def machine(device_name: str = "auto") -> dict[str, Any]:
    device = pick_device(device_name)
    packages = {name: _version(name) for name in ("torch", "triton", "timm", "numpy")}
    return {
        "versions": {
            "apmg-fast": __version__,
            "python": platform.python_version(),
            **packages,
            "torch's CUDA": torch.version.cuda,
        },
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device),
    }


def diagnose(device_name: str = "auto") -> dict[str, Any]:
    device = pick_device(device_name)
    return {
        **machine(device_name),
        "backends": {name: _state(name, device) for name in backends.BACKENDS if name != "auto"},
    }
