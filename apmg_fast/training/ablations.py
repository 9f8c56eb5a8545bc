"""The papers' ablations, as settings to lay over a recipe."""

from __future__ import annotations

from typing import Any

Variants = dict[str, dict[str, Any]]

_PAPER = {"raster_path": False}
_BASELINE = {"part_count": 0, "triplet": False}

ABLATIONS: dict[str, dict[str, Variants]] = {
    "apmg": {
        "table2": {
            "cap": _PAPER,
            "plain-16x16-half-the-tokens": {"embedding": "plain"},
            "a2-b8": {**_PAPER, "patch": 2, "window": 8},
            "a8-b2": {**_PAPER, "patch": 8, "window": 2},
            "no-partition": {"embedding": "unsorted"},
            "all-frames": {**_PAPER, "compare_to": "all"},
        },
        "table3": {
            "stripes-1-2-4": _PAPER,
            "stripes-1": {**_PAPER, "stripes": (1,)},
            "stripes-1-2": {**_PAPER, "stripes": (1, 2)},
            "stripes-1-2-4-8": {**_PAPER, "stripes": (1, 2, 4, 8)},
            "mean-pooling": {**_PAPER, "pooling": "mean"},
        },
        "defaults": {
            "default": {},
            "paper-architecture": _PAPER,
            "no-partition": {"embedding": "unsorted"},
            "one-part": {"parts": 1},
            "plain-16x16-half-the-tokens": {"embedding": "plain"},
            "fixed-scores": {"score_grad": "none"},
            "one-stripe": {"stripes": (1,)},
            "mean-pooling": {"pooling": "mean"},
            "reference-backend": {"backend": "reference"},
        },
    },
    "mitwa": {
        "modules": {
            "baseline": {**_BASELINE, "erasing": "none"},
            "fse": _BASELINE,
            "mitwa": {"erasing": "none"},
            "fse-mitwa": {},
        },
        "frames": {f"t{count}": {"frames": count, "test_frames": count} for count in (1, 2, 4, 8)},
        "erase-height": {"half": {"erase_height": 1 / 2}, "third": {"erase_height": 1 / 3}},
    },
}
