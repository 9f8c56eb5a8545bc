"""What the commands share: their declaration, flags made from settings, and printing."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from apmg_fast.settings import Settings
from apmg_fast.text import printable

DATA_HELP = "a benchmark's folder, a folder tree or a CSV manifest"


def command(commands: Any, name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
    """A command whose help is the docstring of `run`."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_settings(
    parser: argparse.ArgumentParser, title: str, group: type[Settings], without: Iterable[str] = ()
) -> None:
    """A flag for each setting. One that is not given is left out of the result, so that it overrides nothing."""
    section = parser.add_argument_group(title)
    for field in dataclasses.fields(group):
        if field.name in without:
            continue
        default: Any = field.default
        shown = (
            " ".join(map(str, default))
            if isinstance(default, tuple)
            else f"{default:g}"
            if type(default) is float
            else default
        )
        options: dict[str, Any] = {"help": field.metadata["help"] + (f" ({shown})" if shown != "" else "")}
        if isinstance(default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif isinstance(default, tuple):
            options |= {"type": type(default[0]), "nargs": "+", "metavar": "N"}
        elif field.metadata["choices"]:
            options["choices"] = field.metadata["choices"]
        else:
            options |= {"type": type(default), "metavar": "TEXT" if isinstance(default, str) else "N"}
        section.add_argument("--" + field.name.replace("_", "-"), default=argparse.SUPPRESS, **options)


def given(options: argparse.Namespace, *groups: type[Settings]) -> dict[str, Any]:
    return {name: getattr(options, name) for group in groups for name in group.names() if name in options}


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_scores(metrics: Mapping[str, Any], as_json: bool = False) -> None:
    if as_json:
        return print_json(metrics)
    say(*metrics.get("notes", ()))
    if best := metrics.get("validation"):
        print(f"Kept epoch {best['epoch']}, with a validation mAP of {best['mAP']:.4f}.")
    if "mAP" in metrics:
        figures = ["mAP", "rank1", "rank5", "rank10", "rank20"]
        rows: list[list[Any]] = [["protocol", *figures, "scored", "skipped"]]
        for result in metrics.get("protocols", {"": metrics}).values():
            name = result["protocol"] + (", re-ranked" if metrics["reranked"] else "")
            rows.append([name, *(f"{result[figure]:.4f}" for figure in figures), result["scored"], result["skipped"]])
        print_table(rows)
        if ends := metrics.get("interval"):
            spans = ", ".join(f"{name} {low:.4f} to {high:.4f}" for name, (low, high) in ends.items())
            print(f"95% interval over {len(metrics['by_identity']['queries'])} identities: {spans}")
