"""`evaluate` and `score`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import DATA_HELP, add_json, add_settings, command, given, print_scores
from apmg_fast.retrieval.settings import Machine, Sampling, Scoring


def evaluate(options: argparse.Namespace) -> None:
    """score a checkpoint on a data set"""
    import dataclasses

    from apmg_fast import ranks
    from apmg_fast.data import read_dataset
    from apmg_fast.retrieval.embedder import load
    from apmg_fast.retrieval.evaluation import evaluate_dataset

    embedder = load(options.checkpoint, **given(options, Sampling, Machine))
    scoring = Scoring.pick(given(options, Scoring))
    dataset = read_dataset(options.data, scoring.split)
    if embedder.site.recognised(dataset.tracklets):
        # On its own data a model is scored as its run was; elsewhere that run's choices mean nothing.
        split_read, scoring = scoring.split, Scoring.pick({**embedder.settings, **given(options, Scoring)})
        if dataset.splits > 1 and scoring.split != split_read:
            dataset = read_dataset(options.data, scoring.split)
    elif embedder.has_cameras:
        note = "This is not the training data, so every camera gets the neutral embedding."
        dataset = dataclasses.replace(dataset, notes=(*dataset.notes, note))
    with ranks.joined(embedder.device):
        metrics = evaluate_dataset(embedder, dataset, scoring)
        if ranks.is_first():
            print_scores(metrics, options.json)


def _read_array(path: Path) -> Any:
    import numpy as np

    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers, as numpy.save writes: {error}") from error


def score(options: argparse.Namespace) -> None:
    """score features or distances that any model saved"""
    from apmg_fast.data import read_dataset
    from apmg_fast.metrics.protocols import score_distances, score_features

    scoring = Scoring.pick(given(options, Scoring))
    dataset = read_dataset(options.data, scoring.split)
    if options.features:
        metrics = score_features(dataset, _read_array(options.features), scoring.exclude, scoring.rerank)
    elif scoring.rerank:
        raise ValueError("re-ranking compares gallery items with each other, so it needs --features")
    else:
        metrics = score_distances(dataset, _read_array(options.distances), scoring.exclude)
    print_scores({**metrics, "layout": dataset.layout, "notes": list(dataset.notes)}, options.json)


def register(commands: Any) -> None:
    parser = command(commands, "evaluate", evaluate)
    parser.add_argument("checkpoint", type=Path, help="model.safetensors, or its run's folder")
    parser.add_argument("--data", type=Path, metavar="PATH", required=True, help=DATA_HELP)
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
