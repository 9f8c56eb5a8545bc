"""The settings of a model's use, in training's evaluation and afterwards."""

from __future__ import annotations

from dataclasses import dataclass

from apmg_fast.settings import Settings, setting


@dataclass(frozen=True)
class Sampling(Settings):
    """How a tracklet becomes an embedding. A checkpoint's values are the defaults for its use."""

    test_frames: int = setting(8, "frames in a test clip", low=1, high=256)
    sampling: str = setting("even", "one evenly spaced clip, or all frames in clips", choices=("even", "dense"))
    test_flip: bool = setting(False, "average each test clip's embedding with its mirror image's")


@dataclass(frozen=True)
class Scoring(Settings):
    exclude: str = setting(
        "same_camera",
        "matches that do not count: all from the query's camera, or only the query itself",
        choices=("same_camera", "self"),
    )
    rerank: bool = setting(False, "k-reciprocal re-ranking")
    split: int = setting(0, "which of the ten splits of iLIDS-VID or PRID-2011", low=0)


@dataclass(frozen=True)
class Export(Settings):
    precision: str = setting("fp32", "of the matrix products", choices=("fp32", "int8"))


@dataclass(frozen=True)
class Machine(Settings):
    """Where and how fast things run. These may differ when a run is resumed."""

    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    backend: str = setting("auto", "what computes the ops", choices=("auto", "reference", "torch", "triton", "cuda"))
    precision: str = setting("auto", "of the matrix products", choices=("auto", "bf16", "fp16", "fp32", "int8"))
    workers: int = setting(-1, "processes that decode frames; -1 is none on a CPU and up to 8 for a GPU", low=-1)
    batch_frames: int = setting(64, "frames embedded at once", low=1)
