"""The entry point. Commands import what they need when they run, so that --help needs no torch."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from apmg_fast import __version__
from apmg_fast.cli import data, doctor, retrieve, score, train
from apmg_fast.errors import BackendError, DivergedError, MissingExtraError, StoppedError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apmg-fast", description="Video person re-identification.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, score, retrieve, data, doctor):
        module.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        return options.run(options) or 0
    except StoppedError as stop:
        print(f"apmg-fast: {stop}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `apmg-fast search ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, BackendError, DivergedError, MissingExtraError) as error:
        print(f"apmg-fast: error: {error}", file=sys.stderr)
        return 1
