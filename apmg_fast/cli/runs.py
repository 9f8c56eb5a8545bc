"""The options of the commands that start a run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apmg_fast.cli.options import DATA_HELP, add_settings, given
from apmg_fast.models.config import MODELS, APMGConfig, MITWAConfig, ModelConfig
from apmg_fast.retrieval.settings import Sampling, Scoring
from apmg_fast.training.settings import FROM_DATA, GROUPS, Execution, Training


def add_run(parser: argparse.ArgumentParser, recipes: Sequence[str]) -> None:
    parser.add_argument("--data", type=Path, metavar="PATH", help=DATA_HELP)
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new folder for the results")
    parser.add_argument("--recipe", choices=recipes)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings; flags override it")
    parser.add_argument("--resume", action="store_true", help="continue what is in --out, or start if it is empty")


def add_from(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="from_checkpoint",
        default=argparse.SUPPRESS,
        metavar="CHECKPOINT",
        help="start from this checkpoint or run; the model and its settings come from it",
    )


def add_run_settings(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    parser.epilog = "Values in brackets are the defaults before a recipe changes them."
    add_settings(parser, "training", Training, without)
    add_settings(parser, "either model", ModelConfig)
    add_settings(parser, "APMG", APMGConfig, [*ModelConfig.names(), *FROM_DATA])
    add_settings(parser, "MI-TWA", MITWAConfig, ModelConfig.names())
    add_settings(parser, "test clips", Sampling)
    add_settings(parser, "scoring", Scoring, without)
    add_settings(parser, "execution (may change on --resume)", Execution, ["from_checkpoint"])


def run_settings(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, APMGConfig, MITWAConfig, *GROUPS)
