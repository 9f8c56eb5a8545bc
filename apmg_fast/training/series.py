"""Many runs under one folder: variants, seeds and a benchmark's splits. Each resumes by itself."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apmg_fast import ranks
from apmg_fast.data import read_dataset
from apmg_fast.devices import pick_device
from apmg_fast.files import write_json, write_text
from apmg_fast.metrics.protocols import RANKS
from apmg_fast.training import run_folder
from apmg_fast.training.ablations import Variants
from apmg_fast.training.loop import train
from apmg_fast.training.settings import Job, make_job

_FIGURES = ("mAP", *(f"rank{k}" for k in RANKS))


def summarise(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means, with sample standard deviations under "spread". Runs that scored no test give their validation."""
    scores = [result if "mAP" in result else result["validation"] for result in results]
    columns = {name: [score[name] for score in scores] for name in _FIGURES if name in scores[0]}
    return {
        **{name: statistics.fmean(values) for name, values in columns.items()},
        "spread": {name: statistics.stdev(values) if len(values) > 1 else None for name, values in columns.items()},
        "protocol": results[0].get("protocol", "validation"),
        "runs": columns,
    }


def table(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """Markdown, in per cent."""

    def cell(summary: Mapping[str, Any], name: str) -> str:
        spread = summary["spread"][name]
        return f"{100 * summary[name]:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")

    lines = ["| Variant | mAP | Rank-1 | Runs | Protocol |", "|---|---|---|---|---|"]
    for name, row in summaries.items():
        lines.append(
            f"| {name} | {cell(row, 'mAP')} | {cell(row, 'rank1')} | {len(row['runs']['mAP'])} | {row['protocol']} |"
        )
    return "\n".join(lines) + "\n"


def _changed(job: Job, settings: Mapping[str, Any]) -> Job:
    return make_job(job.data, job.model, job.recipe, **{**job.values(), **settings})


def _splits(job: Job, all_splits: bool) -> dict[str, dict[str, int]]:
    count = read_dataset(job.data).splits if all_splits else 1
    return {f"split-{split}": {"split": split} for split in range(count)} if count > 1 else {"": {}}


def _train_all(jobs: Mapping[Path, Job], folder: Path, resume: bool) -> dict[Path, dict[str, Any]]:
    first = next(iter(jobs.values()))
    if not first.training.score_test and not first.training.validation:
        raise ValueError("with --no-score-test a series needs --validation, or it has nothing to report")
    if run_folder.read_record(folder) is not None:
        raise FileExistsError(f"{folder} holds a single run; choose another --out")
    if not resume and folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; add --resume to continue it, or choose another --out")
    results = {}
    with ranks.joined(pick_device(first.execution.device)):
        for number, (place, job) in enumerate(jobs.items(), 1):
            if ranks.is_first():
                print(f"Run {number} of {len(jobs)}: {place}", file=sys.stderr)
            results[place] = train(job, folder / place, resume=True)
    return results


def train_splits(job: Job, folder: Path, resume: bool) -> dict[str, Any]:
    """Train on each of a benchmark's splits, and write their summary as metrics.json."""
    splits = _splits(job, True)
    if len(splits) == 1:
        raise ValueError(f"{job.data} has one split; --all-splits is for iLIDS-VID and PRID-2011")
    results = _train_all({Path(name): _changed(job, split) for name, split in splits.items()}, folder, resume)
    summary = summarise(list(results.values()))
    if ranks.is_first():
        write_json(folder / run_folder.METRICS, summary)
    return summary


def ablate(
    job: Job, variants: Variants, seeds: Sequence[int], all_splits: bool, folder: Path, resume: bool
) -> dict[str, dict[str, Any]]:
    """Train each variant with each seed, and write table.md and table.json."""
    jobs = {
        Path(variant, f"seed-{seed}", part): _changed(job, {**variants[variant], "seed": seed, **split})
        for seed, variant, (part, split) in itertools.product(seeds, variants, _splits(job, all_splits).items())
    }
    results = _train_all(jobs, folder, resume)
    summaries = {
        variant: summarise([result for place, result in results.items() if place.parts[0] == variant])
        for variant in variants
    }
    if ranks.is_first():
        write_json(folder / "table.json", summaries)
        write_text(folder / "table.md", table(summaries))
    return summaries
