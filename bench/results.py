"""The files in bench/results: pytest-benchmark's output, cut down to what the tables need."""

import datetime
import json
import os
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "results"


def condense(paths):
    rows = []
    for path in paths:
        for entry in json.loads(path.read_text() or "{}").get("benchmarks", []):
            facts = dict(entry["extra_info"])
            calls, stats = facts.pop("calls"), entry["stats"]
            times = {
                name: float(f"{stats[key] / calls:.4g}")
                for name, key in [("seconds", "median"), ("min", "min"), ("max", "max")]
            }
            rows.append({**facts, **times, "rounds": stats["rounds"]})
    return rows


def write(path, benchmarks, **sections):
    from apmg_fast.ops.diagnosis import machine

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown")
    header = {"date": datetime.date.today().isoformat(), "cpu": cpu, "cores": len(os.sched_getaffinity(0)), **machine()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**header, **sections, "benchmarks": benchmarks}, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]), condense(map(Path, sys.argv[2:])))
