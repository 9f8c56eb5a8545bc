"""Errors that the command line reports as messages, besides ValueError and OSError."""

from __future__ import annotations

from pathlib import Path


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot run."""


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


class DivergedError(RuntimeError):
    """Training cannot go on."""

    def __init__(self, cause: str, folder: Path) -> None:
        super().__init__(
            f"training stopped because {cause}. Any checkpoint in {folder} is from before that. "
            "Try a lower --learning-rate, or --precision fp32"
        )


class StoppedError(RuntimeError):
    """A signal arrived, and the run saved itself."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(f"saved after step {step}; add --resume to continue")
        self.signal = signal
