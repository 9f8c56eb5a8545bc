"""The benchmark code that `make gpu-check` does not reach without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from apmg_kernels.launch import HALF
from bench import report, results
from tests.harness.oracle import DEVICE

ROOT = Path(__file__).parents[1]


def test_the_commands_benchmarks_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would record nothing
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "bench/test_commands.py",
        "--smoke",
        f"--basetemp={tmp_path / 'run'}",
    ]
    subprocess.run([*command, f"--benchmark-json={tmp_path / 'raw.json'}"], cwd=ROOT, check=True)
    rows = results.condense([tmp_path / "raw.json"])
    assert len(rows) >= 8 and all(row["peak_bytes"] > 1e6 for row in rows if row["variant"] == "command")


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU this is the real sweep, which takes minutes")
def test_the_sweep_runs():
    output = subprocess.check_output([sys.executable, "-m", "bench.sweep"], cwd=ROOT, text=True)
    assert output.count("2 tiles agree") == len(HALF)


def test_the_performance_page_shows_the_committed_results(tmp_path, capsys):
    report.main(results.FOLDER / "cpu.json", tmp_path / "chart.svg")
    assert capsys.readouterr().out in (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert json.loads((results.FOLDER / "cpu.json").read_text())["cpu"] in (tmp_path / "chart.svg").read_text()
