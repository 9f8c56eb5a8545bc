"""A run's folder: what it records, and who may write to it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from apmg_fast import __version__
from apmg_fast.files import write_json
from apmg_fast.training.settings import Execution, Job

if TYPE_CHECKING:
    from apmg_fast.data.records import Tracklet

RECORD, STATE, METRICS = "run.json", "resume.safetensors", "metrics.json"


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    return json.loads(path.read_bytes()) if path.is_file() else None


def _describe(job: Job, train: Sequence[Tracklet]) -> dict[str, Any]:
    listing = json.dumps([(t.identity, t.camera, len(t)) for t in train])
    record = {
        "model": job.model,
        "recipe": job.recipe,
        "data": str(job.data),
        "training_set": hashlib.sha256(listing.encode()).hexdigest(),
        "settings": job.values(),
        "versions": {"apmg-fast": __version__, "torch": version("torch"), "timm": version("timm")},
    }
    return json.loads(json.dumps(record))  # as it will read back, with lists for tuples


def require_usable(folder: Path, job: Job, train: Sequence[Tracklet], resume: bool) -> None:
    """Refuse a folder that holds anything but this very run, to be resumed."""
    if folder.resolve().is_relative_to(job.data.resolve()):
        raise ValueError(f"{folder} is inside the data, where its plots would pass for frames; choose another --out")
    record, wanted = read_record(folder), _describe(job, train)
    if record is None:
        # What a run that was killed before its record leaves behind is hidden.
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty and holds no run; choose another --out")
        return
    if not resume:
        raise FileExistsError(f"{folder} already holds a run; add --resume to continue it, or choose another --out")
    if record["training_set"] != wanted["training_set"]:
        raise ValueError(f"the training set is not the one that {folder} was started on ({record['data']})")
    before, now = ({"model": r["model"], **r["settings"]} for r in (record, wanted))
    changed = [
        f"{name} was {before[name]}, not {value}"
        for name, value in now.items()
        if name not in Execution.names() and before.get(name, value) != value
    ]
    if changed:
        raise ValueError(f"a run resumes with its own settings, and in {folder} " + "; ".join(changed))


@contextlib.contextmanager
def claim(folder: Path, job: Job, train: Sequence[Tracklet]) -> Iterator[None]:
    """Lock the folder against a second trainer, and record the run if it is new."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
        except (BlockingIOError, PermissionError):
            raise FileExistsError(f"another process is training in {folder}") from None
        except OSError:
            pass  # some cluster file systems have no locks
        if not (folder / RECORD).exists():
            write_json(folder / RECORD, _describe(job, train))
        yield
