"""`link`: learn from the tracks, embed them, group them, and write the people."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from apmg_fast import ranks
from apmg_fast.data import Tracklet, read_dataset
from apmg_fast.data.content import Contents, read_contents, require_present
from apmg_fast.data.together import COLUMNS, Appearances
from apmg_fast.devices import pick_device
from apmg_fast.files import locked, write_bytes, write_json
from apmg_fast.linking.grouping import group
from apmg_fast.linking.objective import TrackRun, unlabelled
from apmg_fast.linking.recipes import MODEL, RECIPE, UNUSED, link_values
from apmg_fast.linking.report import write_report
from apmg_fast.linking.scoring import pair_scores
from apmg_fast.linking.tables import Sighting, require_unedited, write_tables
from apmg_fast.metrics.ranking import encode
from apmg_fast.models.checkpoint import FILE_NAME, Checkpoint, save_checkpoint
from apmg_fast.retrieval.embeddings import Embeddings, read_embeddings
from apmg_fast.retrieval.gallery import embed_data
from apmg_fast.retrieval.settings import Machine
from apmg_fast.training import loop, run_folder
from apmg_fast.training.settings import Job, read_config
from apmg_fast.training.splits import Splits

EMBEDDINGS, REPORT, SUMMARY = "embeddings.safetensors", "report.html", "link.json"
FEWEST_TO_LEARN, FEWEST_TO_GROUP = 16, 4

Place = str | os.PathLike[str]


def _job(data: Place | None, model: str | None, settings: Mapping[str, Any], resuming: Path | None) -> Job:
    for name in set(UNUSED).intersection(settings):
        raise ValueError(f"link has no setting {name!r}, since it learns from no labels and no camera's name")
    recorded = resuming is not None and run_folder.read_record(resuming) is not None
    if data is None and not recorded:
        raise ValueError("--data is required, unless --out holds a run to resume or regroup")
    if not recorded and not settings.get("from_checkpoint"):
        model = model or MODEL
    job = run_folder.resolve_job(data, model, RECIPE, settings, resuming=resuming, over_recipe=link_values)
    return dataclasses.replace(job, objective="tracks")


def _require_enough(job: Job, count: int) -> None:
    if count < FEWEST_TO_GROUP:
        raise ValueError(
            f"{job.data} has {count} distinct tracklets, and it takes {FEWEST_TO_GROUP} to tell alike from unlike; "
            "import more footage, or compare them with `apmg-fast search`"
        )
    if job.training.epochs and count < FEWEST_TO_LEARN:
        raise ValueError(
            f"{job.data} has {count} distinct tracklets, and learning takes {FEWEST_TO_LEARN} or more; import more "
            "footage into the same folder, or link without learning: --epochs 0, best with --from CHECKPOINT"
        )


def _keep_starting_model(job: Job, splits: Splits, folder: Path, resume: bool) -> None:
    """A checkpoint is copied as it is, so that its embeddings of other footage can be searched with the new ones."""
    run_folder.require_usable(folder, job, splits, resume)
    ranks.any_rank(False)  # all have looked before the folder changes
    if ranks.is_first() and not (folder / FILE_NAME).exists():
        torch.manual_seed(job.training.seed)
        model = None if job.execution.from_checkpoint else loop.new_model(job, 0, pretrained=True)
        run_folder.record(folder, job, splits)
        write_json(folder / run_folder.METRICS, {})
        if model is None:
            write_bytes(folder / FILE_NAME, Path(job.execution.from_checkpoint).read_bytes())
        else:
            save_checkpoint(folder / FILE_NAME, Checkpoint(model, settings=job.sampling.values(), steps=(0, 0)))


def _embeddings(job: Job, contents: Contents, folder: Path) -> Embeddings:
    """Those in the folder, unless the data has changed."""
    path, described = folder / EMBEDDINGS, [(t.name, t.identity, t.camera, c.key) for t, c in contents.items()]
    kept = read_embeddings(path) if ranks.from_first(path.exists()) else None
    if not kept or described != [
        *zip(kept.names, kept.identities, kept.cameras, kept.column("key").to_pylist(), strict=True)
    ]:
        machine = Machine.pick(job.execution.values()).values()
        embed_data(folder / FILE_NAME, job.data, path, overwrite=True, **job.sampling.values(), **machine)
    ranks.any_rank(False)
    return read_embeddings(path)


def _sightings(
    tracklets: Sequence[Tracklet], file: Embeddings, threshold: float | None
) -> tuple[list[Sighting], float]:
    apart = Appearances(*map(file.column, COLUMNS)).pairs()
    grouping = group(file.rows(), encode(file.cameras, [])[0], apart, threshold)
    people = (encode(grouping.people.tolist(), [])[0] + 1).tolist()
    confidences = [None if np.isnan(value) else round(value, 4) for value in grouping.confidences.tolist()]
    return list(map(Sighting, tracklets, file.table.to_pylist(), people, confidences)), grouping.threshold


def link(
    data: Place | None = None,
    model: str | None = None,
    *,
    out: Place,
    threshold: float | None = None,
    config: Place | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `apmg-fast link` does, and return the contents of link.json. Under torchrun, every rank calls it.

    With a `threshold`, a run that is already in `out` is regrouped. `settings` are the command's flags.
    """
    if threshold is not None and not (math.isfinite(threshold) and 0 <= threshold <= 1):
        raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
    folder, resume = Path(out), resume or threshold is not None
    job = _job(data, model, {**(read_config(Path(config)) if config else {}), **settings}, folder if resume else None)
    device, dataset = pick_device(job.execution.device), read_dataset(job.data)
    loop.require_runnable(job, device)
    contents = read_contents(dataset.tracklets)
    require_present(contents.items())
    splits = unlabelled(contents)
    _require_enough(job, len(splits.train))
    run_folder.require_usable(folder, job, splits, resume)
    require_unedited(folder)
    with ranks.joined(device), contextlib.ExitStack() as stack:
        if ranks.is_first():
            stack.enter_context(locked(folder / ".linking", f"another process is linking in {folder}"))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            if job.training.epochs:
                loop.train(job, folder, resume, splits, TrackRun)
            else:
                _keep_starting_model(job, splits, folder, resume)
        ranks.any_rank(False)  # the checkpoint is there
        file, summary = _embeddings(job, contents, folder), {}
        if ranks.is_first():
            sightings, used = _sightings(dataset.tracklets, file, threshold)
            identities = [None if t.identity in dataset.not_people else t.identity for t in dataset.tracklets]
            summary = {
                "tracklets": len(sightings),
                "people": max(sighting.person for sighting in sightings),
                "alone": sum(sighting.confidence is None for sighting in sightings),
                "threshold": used,
                "pairs": pair_scores([sighting.person for sighting in sightings], identities),
            }
            write_tables(folder, sightings)
            write_report(folder / REPORT, sightings, used)
            write_json(folder / SUMMARY, summary)
        return ranks.from_first(summary)
