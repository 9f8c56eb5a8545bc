"""What `auto` has measured, kept on disk so that later processes agree and pay nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from apmg_fast.ops import backends
from apmg_fast.ops.record import Signature


@dataclass(frozen=True)
class Verdict:
    call: str
    choice: str  # a backend's variant; empty if the trials did not finish
    microseconds: dict[str, float]  # of each variant that passed
    faults: dict[str, str]  # of the others

    @property
    def finished(self) -> bool:
        return bool(self.choice)


def _sources() -> list[Path]:
    """The code that a verdict depends on: the ops, and each backend's kernels."""
    here = Path(__file__).parent
    files = [*here.glob("*.py"), *here.parent.glob("_cuda*.so")]
    if backends.is_built("triton"):
        files += Path(str(backends.module_of("triton").__file__)).parent.glob("*.py")
    return sorted(files)


def _card(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return [device.type]
    driver = Path("/proc/driver/nvidia/version")
    card = torch.cuda.get_device_properties(device)
    return [card.name, str(card.multi_processor_count), driver.read_text() if driver.exists() else ""]


@functools.cache
def _setting(device: torch.device) -> str:
    triton = importlib.import_module("triton").__version__ if backends.is_built("triton") else ""
    digest = hashlib.sha256(json.dumps([*_card(device), torch.__version__, triton]).encode())
    for source in _sources():
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def folder(device: torch.device) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "apmg-fast", "verdicts", _setting(device))


def _path(call: Signature) -> Path:
    return folder(call.device) / f"{call.op.name}-{hashlib.sha256(str(call).encode()).hexdigest()[:16]}.json"


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def read(call: Signature) -> Verdict:
    """The stored verdict, or an unfinished one that knows nothing."""
    return _read(_path(call)) or Verdict(str(call), "", {}, {})


def stored(device: torch.device) -> list[Verdict]:
    return [verdict for path in sorted(folder(device).glob("*.json")) if (verdict := _read(path))]


def write(call: Signature, verdict: Verdict) -> Verdict:
    """Store `verdict`, and return the one that counts: of processes that measured at once, the first one's."""
    path = _path(call)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not read(call).finished:
            path.unlink()
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            json.dump(dataclasses.asdict(verdict), file, indent=1)
            file.flush()
            os.link(file.name, path)
    return first if (first := read(call)).finished else verdict
