"""Run the GPU check's steps. Each is a process of its own, so that a kernel that hangs or crashes stops no other."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Step(NamedTuple):
    name: str
    command: list
    seconds: float
    variables: tuple = ()  # pairs
    needed: bool = True  # a step that only fills caches may fail


class Steps:
    """`on_record` hears of each step as it ends."""

    def __init__(self, seconds, logs, on_record):
        self.deadline, self.logs, self.on_record = time.monotonic() + seconds, logs, on_record
        self.environment = os.environ | {
            "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }

    def _status(self, step, log):
        limit = min(step.seconds, self.deadline - time.monotonic() - 6)
        if limit <= 0 or not shutil.which(step.command[0]):
            return "out of time" if limit <= 0 else "tool missing"
        environment = self.environment | dict(step.variables)
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return "passed" if process.wait(limit) == 0 else "failed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then still writes what it has measured
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return "out of time"

    def run(self, step):
        start, path = time.monotonic(), self.logs / f"{step.name}.log"
        with path.open("w") as log:
            status = self._status(step, log)
        lines = path.read_text(errors="replace").replace(str(ROOT), ".").splitlines()
        summary = [line[:160] for line in lines if re.match(r"FAILED|ERROR |\d+ (passed|failed)|=+ \w+ SUMMARY", line)]
        record = {
            "step": step.name,
            "status": status,
            "seconds": round(time.monotonic() - start),
            "needed": step.needed,
        }
        self.on_record(record | {"summary": summary[-12:]})

    def together(self, steps, at_once):
        """For steps that are not timed."""
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(self.run, steps))
