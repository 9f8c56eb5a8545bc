"""Why a run ended early."""

from __future__ import annotations

from pathlib import Path


class DivergedError(RuntimeError):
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
