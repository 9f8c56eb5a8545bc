"""`link`."""

from __future__ import annotations

import argparse
from typing import Any

from apmg_fast.cli.options import add_json, command, is_first_rank, print_json, say
from apmg_fast.cli.runs import add_from, add_run, add_run_settings, run_settings
from apmg_fast.linking.recipes import MODEL, RECIPE, UNUSED


def link(options: argparse.Namespace) -> None:
    """give each person one number across cameras, learning from tracks with no labels"""
    from apmg_fast.linking import people

    choices = {name: getattr(options, name) for name in ("out", "threshold", "config", "resume")}
    found = people.link(options.data, options.model, **choices, **run_settings(options))
    if not is_first_rank():
        return
    if options.json:
        return print_json(found)
    counts = "{tracklets} tracklets make {people} people, {alone} of them seen once, at a threshold of {threshold}."
    scores = "Against the data's labels, over pairs: precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}."
    say(counts.format(**found), *([scores.format(**found["pairs"])] if found["pairs"] else []))
    say(f"The people are in {options.out}. Links are guesses from appearance: review {options.out / people.REPORT}")


def register(commands: Any) -> None:
    parser = command(commands, "link", link)
    add_run(parser, [RECIPE])
    parser.usage = "%(prog)s --data PATH --out DIR [options]"
    parser.description = f"{link.__doc__}. The model is {MODEL} unless --model or --from names another."
    add_from(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="X",
        help="the least confidence of a link; regroups a run that is in --out, without training",
    )
    add_json(parser)
    add_run_settings(parser, UNUSED)
