"""A run's JSON-lines log, TensorBoard events and plots."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from apmg_fast.files import write_text


class Log:
    """Starts again from `history`, so that epochs lost in a crash do not appear twice."""

    def __init__(self, folder: Path, history: Sequence[Mapping[str, float]], step: int) -> None:
        self.path = folder / "log.jsonl"
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in history))
        self.board = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None)

    def add(self, record: Mapping[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in record.items():
            if name != "step":
                self.board.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self.board.close()


def _plot(path: Path, x: Sequence[float], y: Sequence[float], **labels: str) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, y, marker=".")
    axes.set(**labels)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def plot_run(folder: Path, history: Sequence[Mapping[str, float]], metrics: Mapping[str, Any]) -> None:
    _plot(
        folder / "loss.png", [r["epoch"] for r in history], [r["loss"] for r in history], xlabel="epoch", ylabel="loss"
    )
    if cmc := metrics.get("cmc", [])[:20]:
        title = f"{metrics['protocol']}, mAP {metrics['mAP']:.3f}"
        _plot(
            folder / "cmc.png",
            range(1, len(cmc) + 1),
            cmc,
            xlabel="rank",
            ylabel="share of queries matched",
            title=title,
        )
