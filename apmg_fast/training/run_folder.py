"""A run's folder: what it records, and who may write to it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from apmg_fast import __version__
from apmg_fast.data.reading.layouts import location
from apmg_fast.files import interpreting, locked, read_json, write_json, write_text
from apmg_fast.models.checkpoint import FILE_NAME, STATE_NAME, load_checkpoint
from apmg_fast.training.fine_tuning import inherited_settings
from apmg_fast.training.inventory import Entry, digest, inventory, lost_frames
from apmg_fast.training.settings import Execution, Job, make_job, read_config
from apmg_fast.training.splits import Splits

RECORD, STATE, METRICS = "run.json", STATE_NAME, "metrics.json"
KERNELS = "kernels.json"
_INVENTORY = ".inventory.json"
_COMMANDS = {"identities": "train", "tracks": "link"}


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    record = read_json(path)
    fields = {"model": str, "recipe": str, "data": str, "settings": dict}
    if not isinstance(record, dict) or not all(isinstance(record.get(name), kind) for name, kind in fields.items()):
        raise ValueError(f"{path} is not the record of an apmg-fast run; choose another --out")
    return record


def resolve_job(
    data: str | os.PathLike[str] | None,
    model: str | None,
    recipe: str | None,
    settings: Mapping[str, Any],
    config: Path | None = None,
    resuming: Path | None = None,
    over_recipe: Callable[[str], Mapping[str, Any]] = lambda model: {},
) -> Job:
    """`settings` override the `config` file, which overrides the run in `resuming`, or else the recipe."""
    record = (read_record(resuming) if resuming else None) or {}
    data, model = data or record.get("data"), model or record.get("model")
    settings = {**(read_config(config) if config else {}), **settings}
    if settings.get("from_checkpoint"):
        model, settings = inherited_settings(model, settings)
    if data is None or model is None:
        raise ValueError("--data and either --model or --from are required, unless --resume finds a run in --out")
    recipe = recipe or record.get("recipe") or "default"
    same = (model, recipe) == (record.get("model"), record.get("recipe"))
    values = {**(record["settings"] if same else over_recipe(model)), **settings}
    return make_job(data, model, recipe, **values)


def _describe(job: Job) -> dict[str, Any]:
    record = {
        "model": job.model,
        "recipe": job.recipe,
        "data": str(job.data),
        "objective": job.objective,
        "own": job.own.parts() if job.own else [],
        "settings": job.values(),
        "versions": {"apmg-fast": __version__, "torch": version("torch"), "timm": version("timm")},
    }
    return json.loads(json.dumps(record))  # as it will read back, with lists for tuples


def _lost_frames(folder: Path, record: Mapping[str, Any], splits: Splits) -> int:
    if "inventory" not in record:  # version 0.1.0 recorded counts, and its checkpoint one frame of each camera
        if record.get("training_set") != digest([(t.identity, t.camera, len(t)) for t in splits.train]):
            raise ValueError("it has other tracklets")
        if (folder / FILE_NAME).exists() and not load_checkpoint(folder).site.trained_on(splits.contents):
            raise ValueError("it has other frames")
        return 0
    if record["inventory"] == digest(inventory(splits)):
        return 0
    if not (path := folder / _INVENTORY).exists():
        raise ValueError("it has other frames")
    with interpreting(path):
        before = [Entry(*entry) for entry in json.loads(path.read_bytes())]
    return lost_frames(before, splits)


def require_outside_data(folder: Path, job: Job) -> None:
    if folder.resolve().is_relative_to(location(job.data).resolve()):
        raise ValueError(f"{folder} is inside the data, where its plots would pass for frames; choose another --out")


def require_usable(folder: Path, job: Job, splits: Splits, resume: bool) -> int:
    """Refuse a folder that holds anything but this very run, to be resumed.
    Returns the number of training frames that were deleted since it began."""
    require_outside_data(folder, job)
    record = read_record(folder)
    if record is None:
        # What a run that was killed before its record leaves behind is hidden.
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty and holds no run; choose another --out")
        return 0
    described = _describe(job)
    if (objective := record.get("objective", "identities")) != job.objective:
        raise FileExistsError(f"{folder} holds a run of `{_COMMANDS.get(objective)}`; choose another --out")
    if not resume:
        raise FileExistsError(f"{folder} already holds a run; add --resume to continue it, or choose another --out")
    if (own := record.get("own", [])) != described["own"]:
        given = " and ".join(f"its own {part}" for part in own) or "no model or loss of its own"
        raise ValueError(f"the run in {folder} was given {given}; resume it with the same call")
    before, now = ({"model": r["model"], **r["settings"]} for r in (record, described))
    changed = [
        f"{name} was {before[name]}, not {value}"
        for name, value in now.items()
        if name not in Execution.names() and before.get(name, value) != value
    ]
    if changed:
        raise ValueError(f"a run resumes with its own settings, and in {folder} " + "; ".join(changed))
    if (folder / FILE_NAME).exists() and not (folder / STATE).exists() and not (folder / METRICS).exists():
        raise FileExistsError(
            f"{folder} has a model but no training state ({STATE}), so it cannot go on and will not start again; "
            "score the model with `apmg-fast evaluate`, or choose another --out"
        )
    try:
        return _lost_frames(folder, record, splits)
    except ValueError as error:
        raise ValueError(
            f"the training set is not the one that {folder} was started on ({record['data']}): {error}"
        ) from error


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Lock the folder against a second trainer."""
    return locked(folder / ".lock", f"another process is training in {folder}")


def record(folder: Path, job: Job, splits: Splits) -> None:
    """Record the run if it is new, and its inventory if it has none."""
    described = read_record(folder) or _describe(job)
    if "inventory" not in described:
        entries = inventory(splits)
        write_text(folder / _INVENTORY, json.dumps(entries))
        write_json(folder / RECORD, {**described, "inventory": digest(entries)})
