"""`evaluate` and `score`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import (
    DATA_HELP,
    add_json,
    add_settings,
    command,
    given,
    is_first_rank,
    print_scores,
    print_table,
)
from apmg_fast.retrieval.settings import Machine, Sampling, Scoring


def add_false_accepts(parser: argparse.ArgumentParser) -> None:
    text = "the share of queries for someone who is not in the gallery that may get a match (0.01)"
    parser.add_argument("--false-accepts", type=float, default=argparse.SUPPRESS, metavar="SHARE", help=text)


def _print_open_set(figures: dict[str, Any]) -> None:
    centred = " and each camera's mean taken off" if figures["centred"] else ""
    print(f"\nWith half of the queries' people out of the gallery{centred}:")
    names = {"false_accepts": "false accepts, stated", "accepted": "measured", "kept": "true matches kept"}
    names["kept_in_hindsight"] = "at a threshold chosen in hindsight"
    print_table([list(names.values()), [f"{figures[name]:.4f}" for name in names]])


def evaluate(options: argparse.Namespace) -> None:
    """score a checkpoint on a data set"""
    from apmg_fast.retrieval.evaluation import evaluate_checkpoint

    settings = given(options, Sampling, Scoring, Machine)
    settings |= {"false_accepts": options.false_accepts} if "false_accepts" in options else {}
    metrics = evaluate_checkpoint(options.checkpoint, options.data, **settings)
    if is_first_rank():
        print_scores(metrics, options.json)
        if metrics["open_set"] and not options.json:
            _print_open_set(metrics["open_set"])


def score(options: argparse.Namespace) -> None:
    """score features or distances that any model saved"""
    from apmg_fast.metrics.saved import score_file

    kind, scoring = "features" if options.features else "distances", Scoring.pick(given(options, Scoring))
    print_scores(score_file(options.data, getattr(options, kind), kind, **scoring.values()), options.json)


def register(commands: Any) -> None:
    parser = command(commands, "evaluate", evaluate)
    parser.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
    parser.add_argument("--data", type=Path, metavar="PATH", required=True, help=DATA_HELP)
    add_false_accepts(parser)
    add_json(parser)
    add_settings(parser, "test clips (the checkpoint's unless given)", Sampling)
    add_settings(parser, "scoring (on the training data, the checkpoint's unless given)", Scoring)
    add_settings(parser, "execution", Machine)

    parser = command(commands, "score", score)
    parser.add_argument("--data", type=Path, metavar="PATH", required=True, help=DATA_HELP)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--features", type=Path, metavar="NPY", help="a row for each of `data list --part test`")
    source.add_argument("--distances", type=Path, metavar="NPY", help="`data list --part query` by `--part gallery`")
    add_json(parser)
    add_settings(parser, "scoring", Scoring)
