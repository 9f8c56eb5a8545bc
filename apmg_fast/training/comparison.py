"""Two runs side by side: the settings that differ, and the paired difference of their scores."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from apmg_fast.files import interpreting, read_json
from apmg_fast.metrics.intervals import FIGURES, LEVEL, PAIRED, paired_interval
from apmg_fast.models.checkpoint import FILE_NAME
from apmg_fast.retrieval.settings import Sampling
from apmg_fast.training.run_folder import METRICS, read_record

_RECORDED = ("model", "recipe", "data", "objective", "own")
_NOTE = (
    f"The {LEVEL:.0%} interval covers the choice of identities, and leaves out seed noise: two seeds of one recipe "
    "can differ by more. Train several before you credit a setting."
)


class _Result(NamedTuple):
    settings: dict[str, Any]
    scores: dict[str, Any]


def _read(path: Path) -> _Result:
    path = path.parent if path.name == FILE_NAME else path
    file = path / METRICS if path.is_dir() else path
    rescore = "save `apmg-fast evaluate RUN --data PATH --json` in a file, and compare that"
    if path.is_dir() and not file.exists():
        raise ValueError(f"{path} has no {METRICS}, so it is not a finished run; {rescore}")
    metrics = read_json(file)
    record = read_record(file.parent) if file.name == METRICS else None
    with interpreting(file):
        scores = metrics if "mAP" in metrics else metrics.get("validation", {})
        settings = {name: metrics[name] for name in ("model", *Sampling.names()) if name in metrics}
        settings |= {"rerank": metrics["reranked"]} if "reranked" in metrics else {}
        if "by_identity" in scores:
            if record:
                settings |= {name: record[name] for name in _RECORDED if name in record} | record["settings"]
            return _Result(settings, {name: scores[name] for name in PAIRED})
    raise ValueError(f"{file} has no scores for each identity; {rescore}")


def compare(first: Path | str, second: Path | str) -> dict[str, Any]:
    """Each is a run's folder, or a file with the JSON of `evaluate` or `score`. A run that scored no test gives its
    validation. "settings" are those that both record and that differ. A difference is `second` less `first`."""
    (settings, a), (others, b) = _read(Path(first)), _read(Path(second))
    if (a["test_set"], a["protocol"]) != (b["test_set"], b["protocol"]):
        raise ValueError(
            f"{first} ({a['protocol']}, {a['scored']} queries) and {second} ({b['protocol']}, {b['scored']} queries) "
            "were not scored on the same queries and gallery by the same rules, so their scores cannot be paired; "
            "save `apmg-fast evaluate RUN --data PATH --json` for both with one PATH, and compare those files"
        )
    with interpreting(Path(f"{first} or {second}")):
        return {
            "settings": {
                name: [value, others[name]] for name, value in settings.items() if others.get(name, value) != value
            },
            "protocol": a["protocol"],
            "scored": a["scored"],
            "identities": len(a["by_identity"]["queries"]),
            **{name: [a[name], b[name]] for name in FIGURES},
            "difference": {name: b[name] - a[name] for name in FIGURES},
            "interval": paired_interval(a["by_identity"], b["by_identity"]),
            "notes": [_NOTE],
        }
