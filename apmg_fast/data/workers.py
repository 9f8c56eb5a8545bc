"""Spread work on files over processes that never outlive their parent."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from tqdm import tqdm

from apmg_fast.data.records import Tracklet

Result = TypeVar("Result")


def cores() -> int:
    """This rank's share of the cores that it may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _follow_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the work, and says so once
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def each_tracklet(
    function: Callable[[Tracklet], Result], tracklets: Sequence[Tracklet], title: str, chunk: int
) -> list[Result]:
    """`function` of each, with a progress bar. A `chunk` of tracklets is enough work to be worth a process."""
    bar = {"desc": title, "total": len(tracklets), "unit": "tracklet", "leave": False, "disable": None, "delay": 1}
    count = min(cores(), len(tracklets) // chunk)
    if count < 2:
        return list(tqdm(map(function, tracklets), **bar))
    pool = ProcessPoolExecutor(count, initializer=_follow_parent)
    try:
        return list(tqdm(pool.map(function, tracklets, chunksize=chunk), **bar))
    except BrokenProcessPool as error:
        raise ChildProcessError(f"a process that was {title} frames was killed, perhaps for lack of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)
