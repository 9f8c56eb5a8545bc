"""`train`, `ablate` and `compare`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import (
    add_json,
    command,
    is_first_rank,
    print_json,
    print_scores,
    print_table,
    say,
)
from apmg_fast.cli.runs import add_from, add_run, add_run_settings, run_settings
from apmg_fast.training.ablations import ABLATIONS
from apmg_fast.training.recipes import RECIPES
from apmg_fast.training.settings import Job


def _job(options: argparse.Namespace) -> Job:
    from apmg_fast.training.run_folder import resolve_job

    settings, resuming = run_settings(options), options.out if options.resume else None
    return resolve_job(options.data, options.model, options.recipe, settings, options.config, resuming)


def train(options: argparse.Namespace) -> None:
    """train a model and score it"""
    job = _job(options)
    from apmg_fast.training import loop, series

    if options.all_splits:
        summary = series.train_splits(job, options.out, options.resume)
        if is_first_rank():
            print(series.table({job.model: summary}), end="")
        return
    metrics = loop.train(job, options.out, options.resume)
    if is_first_rank():
        print_scores(metrics)
        say(f"The checkpoint, metrics and logs are in {options.out}")


def ablate(options: argparse.Namespace) -> None:
    """train a set of variants over several seeds, and tabulate them"""
    from apmg_fast.training import series

    summaries = series.ablate(
        _job(options), options.set, options.out, options.seeds, options.only or (), options.all_splits, options.resume
    )
    if is_first_rank():
        print(series.table(summaries), end="")


def compare(options: argparse.Namespace) -> None:
    """show how two runs differ in their settings and scores"""
    from apmg_fast.training import comparison

    result, names = comparison.compare(options.first, options.second), (options.first, options.second)
    if options.json:
        return print_json(result)
    rows = [["", *names, "difference", "95% interval"]]
    rows += [[name, *values, "", ""] for name, values in result["settings"].items()]
    for name, difference in result["difference"].items():
        span = "{:+.4f} to {:+.4f}".format(*result["interval"][name]) if result["interval"] else ""
        rows.append([name, *(f"{score:.4f}" for score in result[name]), f"{difference:+.4f}", span])
    print_table(rows)
    say(f"{result['scored']} queries of {result['identities']} identities, {result['protocol']}.", *result["notes"])


def _add_job(parser: argparse.ArgumentParser, without: tuple[str, ...] = ()) -> None:
    parser.usage = "%(prog)s --data PATH --model NAME --out DIR [options]"
    add_run(parser, sorted({name for recipes in RECIPES.values() for name in recipes}))
    parser.add_argument("--all-splits", action="store_true", help="run all ten splits of iLIDS-VID or PRID-2011")
    add_run_settings(parser, without)


def register(commands: Any) -> None:
    parser = command(commands, "train", train)
    _add_job(parser)
    add_from(parser)
    parser = command(commands, "ablate", ablate)
    parser.add_argument("--set", required=True, choices=[name for sets in ABLATIONS.values() for name in sets])
    parser.add_argument("--only", nargs="+", metavar="VARIANT", help="just these variants of the set")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N", help="(0 1 2)")
    _add_job(parser, without=("seed",))
    parser = command(commands, "compare", compare)
    parser.add_argument("first", type=Path, metavar="RUN", help="a run's folder, or a file with `evaluate --json`")
    parser.add_argument("second", type=Path, metavar="RUN", help="another; differences are this one less the first")
    add_json(parser)
