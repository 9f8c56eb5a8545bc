"""The entry point. Commands import what they need when they run, so that --help needs no torch."""

from __future__ import annotations

import argparse
import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from apmg_fast import __version__
from apmg_fast.cli import data, doctor, export, link, retrieve, score, train
from apmg_fast.cli.options import is_first_rank
from apmg_fast.errors import BackendError, DivergedError, MissingExtraError, StoppedError
from apmg_fast.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apmg-fast", description="Video person re-identification.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (link, train, score, retrieve, export, data, doctor):
        module.register(commands)
    return parser


class _Terminated(BaseException):
    """SIGTERM, raised so that a command cleans up as it does for Ctrl-C."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated


def _complain(message: object) -> None:
    from tqdm import tqdm  # which steps around a progress bar

    with contextlib.suppress(OSError):  # the status still tells
        tqdm.write("apmg-fast: " + printable(" ".join(str(message).split("\n"))), sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank():
            _complain(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def _as_command() -> Iterator[None]:
    """Show the library's warnings, clean up after SIGTERM, and fail if standard output does not take everything."""
    with contextlib.ExitStack() as stack:
        logger, handler = logging.getLogger("apmg_fast"), _Warnings()
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        if (original := sys.__stdout__) is not None and original is sys.stdout:
            # A stream of our own: the interpreter's ignores a short write under -u, and flushes too late to fail.
            options: dict[str, Any] = {"encoding": original.encoding, "errors": "backslashreplace", "closefd": False}
            stream = stack.enter_context(open(original.fileno(), "w", **options))
            stack.enter_context(contextlib.redirect_stdout(stream))
        yield


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with _as_command():
            options = build_parser().parse_args(arguments)
            return options.run(options) or 0
    except StoppedError as stop:
        _complain(stop)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Terminated:
        return 128 + signal.SIGTERM
    except BrokenPipeError:  # as in `apmg-fast search ... | head`
        return 128 + signal.SIGPIPE
    except MemoryError as error:
        _complain(f"error: out of memory. {error}")
        return 1
    except (ValueError, OSError, BackendError, DivergedError, MissingExtraError) as error:
        _complain(f"error: {error}")
        return 1
