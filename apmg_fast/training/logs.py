"""A run's JSON-lines log, TensorBoard events and plots."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from apmg_fast.files import replacing, write_text, writing


class Log:
    """Starts again from `history`, so that epochs lost in a crash do not appear twice.

    Events are written here, because SummaryWriter's thread meets a full disk with a traceback.
    """

    def __init__(self, folder: Path, history: Sequence[Mapping[str, float]], step: int) -> None:
        self.path = folder / "log.jsonl"
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in history))
        self.events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self.events.parent.mkdir(exist_ok=True)
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # drops the steps from there on

    def _event(self, **fields: Any) -> None:
        with writing(self.events), self.events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add(self, record: Mapping[str, float]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        values = [Summary.Value(tag=name, simple_value=value) for name, value in record.items() if name != "step"]
        self._event(step=record["step"], summary=Summary(value=values))


def _plot(path: Path, x: Sequence[float], y: Sequence[float], **labels: str) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, y, marker=".")
    axes.set(**labels)
    axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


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
