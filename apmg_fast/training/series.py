"""Many runs under one folder: variants, seeds and a benchmark's splits. Each resumes by itself."""

from __future__ import annotations

import contextlib
import itertools
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from apmg_fast import ranks
from apmg_fast.data import read_dataset
from apmg_fast.data.listing import natural
from apmg_fast.devices import pick_device
from apmg_fast.files import read_json, write_json, write_text
from apmg_fast.metrics.protocols import RANKS
from apmg_fast.training import run_folder
from apmg_fast.training.ablations import ABLATIONS, Variants
from apmg_fast.training.loop import require_runnable, train
from apmg_fast.training.recipes import family
from apmg_fast.training.settings import Job, make_job
from apmg_fast.training.splits import Splits, read_splits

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


def _holds_files(path: Path) -> bool:
    """A run that was killed before its record leaves only folders and hidden files."""
    return not path.is_dir() or any(map(_holds_files, path.glob("[!.]*")))


def _runs_in(folder: Path, resume: bool, pattern: str) -> list[Path]:
    """The places of the runs in a series' folder, which all fit `pattern`. Any other folder is refused."""
    if run_folder.read_record(folder) is not None:
        raise FileExistsError(f"{folder} holds a single run; choose another --out")
    entries = [entry for entry in folder.glob("[!.]*") if _holds_files(entry)]
    if entries and not resume:
        raise FileExistsError(f"{folder} is not empty; add --resume to continue it, or choose another --out")
    runs = sorted(path.parent.relative_to(folder) for path in folder.rglob(run_folder.RECORD))
    if (entries and not runs) or not all(re.fullmatch(pattern, str(place)) for place in runs):
        raise FileExistsError(f"{folder} is not empty, and is not the folder of this series; choose another --out")
    return runs


@contextlib.contextmanager
def _claimed(job: Job, folder: Path) -> Iterator[None]:
    if not job.training.score_test and not job.training.validation:
        raise ValueError("with --no-score-test a series needs --validation, or it has nothing to report")
    run_folder.require_outside_data(folder, job)
    with (
        ranks.joined(pick_device(job.execution.device)),
        run_folder.claim(folder) if ranks.is_first() else contextlib.nullcontext(),
    ):
        yield


def _train_all(
    jobs: Mapping[Path, Job], folder: Path, earlier: Mapping[Path, Job] | None = None
) -> dict[Path, dict[str, Any]]:
    """The results of `jobs`, and of those `earlier` ones that are finished. All are checked before the first is run."""
    everything = {**(earlier or {}), **jobs}
    splits: dict[int, Splits] = {}
    for place, job in everything.items():
        if place in jobs:
            require_runnable(job, pick_device(job.execution.device))
        if job.scoring.split not in splits:
            splits[job.scoring.split] = read_splits(job)
        run_folder.require_usable(folder / place, job, splits[job.scoring.split], resume=True)
    ranks.any_rank(False)  # no rank starts while another still looks at the folder
    results = {}
    for number, (place, job) in enumerate(jobs.items(), 1):
        if ranks.is_first():
            print(f"Run {number} of {len(jobs)}: {place}", file=sys.stderr)
        results[place] = train(job, folder / place, resume=True, splits=splits[job.scoring.split])
    for place in everything.keys() - jobs.keys():
        if (path := folder / place / run_folder.METRICS).exists():
            results[place] = read_json(path)
    return results


def train_splits(job: Job, folder: Path, resume: bool) -> dict[str, Any]:
    """Train on each of a benchmark's splits, and write their summary as metrics.json."""
    splits = _splits(job, True)
    if len(splits) == 1:
        raise ValueError(f"{job.data} has one split; --all-splits is for iLIDS-VID and PRID-2011")
    with _claimed(job, folder):
        _runs_in(folder, resume, "|".join(splits))
        results = _train_all({Path(name): _changed(job, split) for name, split in splits.items()}, folder)
        summary = summarise(list(results.values()))
        if ranks.is_first():
            write_json(folder / run_folder.METRICS, summary)
    return summary


def _variants(model: str, name: str, only: Sequence[str]) -> Variants:
    sets = ABLATIONS[family(model)]
    if name not in sets:
        raise ValueError(f"--set for {model} must be one of {', '.join(sets)}; got {name!r}")
    if unknown := [variant for variant in only if variant not in sets[name]]:
        raise ValueError(f"{name} has no variant {unknown[0]!r}; it has {', '.join(sets[name])}")
    return sets[name]


def ablate(
    job: Job,
    name: str,
    folder: Path,
    seeds: Sequence[int] = (0, 1, 2),
    only: Sequence[str] = (),
    all_splits: bool = False,
    resume: bool = False,
) -> dict[str, dict[str, Any]]:
    """Train each variant of the set `name`, or `only` some, with each seed. table.md and table.json cover every
    finished run in `folder`, those of earlier calls too."""
    variants, splits = _variants(job.model, name, only), _splits(job, all_splits)

    def job_at(place: Path) -> Job:
        variant, seed, *part = place.parts
        return _changed(job, {**variants[variant], "seed": int(seed.removeprefix("seed-")), **splits["".join(part)]})

    places = [Path(v, f"seed-{seed}", part) for seed, v, part in itertools.product(seeds, only or variants, splits)]
    pattern = f"({'|'.join(variants)})/seed-[0-9]+/?({'|'.join(splits)})"
    with _claimed(job, folder):
        jobs, earlier = (
            {place: job_at(place) for place in some} for some in (places, _runs_in(folder, resume, pattern))
        )
        results = _train_all(jobs, folder, earlier)
        ordered = sorted(results, key=lambda place: natural(str(place)))
        rows = {variant: [results[place] for place in ordered if place.parts[0] == variant] for variant in variants}
        summaries = {variant: summarise(runs) for variant, runs in rows.items() if runs}
        if ranks.is_first():
            write_json(folder / "table.json", summaries)
            write_text(folder / "table.md", table(summaries))
    return summaries
