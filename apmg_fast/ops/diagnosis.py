"""What is installed, and which backends work on a device."""

from __future__ import annotations

import dataclasses
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from apmg_fast import __version__
from apmg_fast.devices import pick_device, pick_dtype
from apmg_fast.ops import backends, choice, verdicts
from apmg_fast.ops.record import OPS


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _state(backend: str, device: torch.device, examples: list[verdicts.Verdict]) -> dict[str, Any]:
    tried = [verdict for verdict in examples if backend in verdict.microseconds | verdict.faults]
    checks = {verdict.call: verdict.faults.get(backend, "ok") for verdict in tried if backend != "torch"}
    fault = next((f"{name}: {result}" for name, result in checks.items() if result != "ok"), None)
    reason = backends.device_refusal(backend, device) or fault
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
    """On a GPU this tries every op at ViT-B's sizes, and lists all that `auto` has measured there."""
    device = pick_device(device_name)
    calls = [op.example_call(device, pick_dtype("auto", device, training=True)) for op in OPS.values()]
    examples = [choice.verdict_on(call) for call in calls if choice.candidates(call)]
    known = {verdict.call: verdict for verdict in [*examples, *verdicts.stored(device)]}
    return {
        **machine(device_name),
        "backends": {name: _state(name, device, examples) for name in backends.BACKENDS if name != "auto"},
        "verdicts": [dataclasses.asdict(verdict) for verdict in known.values()],
        "verdicts_folder": str(verdicts.folder(device)),
    }


def verdicts_used() -> list[dict[str, Any]]:
    """What `auto` has chosen in this process, for a run's records."""
    return [dataclasses.asdict(verdict) for verdict in choice.used.values()]
