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
            facts, stats = entry["extra_info"], entry["stats"]
            own = {**facts, "seconds": stats["median"], **{key: stats[key] for key in ("min", "max", "rounds")}}
            for row in facts.get("variants", [own]):
                rows.append(row | {key: float(f"{row[key]:.4g}") for key in ("seconds", "min", "max")})
    return rows


def merged(old, new):
    """`old` rows, with the cases in `new` replaced."""
    cases = {row["case"] for row in new}
    return [*(row for row in old if row["case"] not in cases), *new]


def header():
    from apmg_fast.ops.diagnosis import machine
    from bench.measure import PRECISION

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown")
    return {
        "date": datetime.date.today().isoformat(),
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)),
        **machine(),
    } | {"precision": PRECISION}


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def write(path, record):
    """One line for each row, so that a change to one figure is a change to one line."""

    def lines(value):
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n ]"

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in record.items()) + "\n}\n")


def main(path, *raw):
    """Put pytest-benchmark's files into a results file, in place of its rows for the same cases."""
    rows = merged(read(path).get("benchmarks", []), condense(raw))
    write(path, header() | {"benchmarks": rows})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
