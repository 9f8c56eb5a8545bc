"""The benchmark code that `make gpu-check` does not reach without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import frontier, gpu_check, report, results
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


@pytest.mark.skipif(DEVICE == "cuda", reason="it would write over this card's results")
@pytest.mark.parametrize("stage", ["right", "model", "sweep"])
def test_a_gpu_check_that_runs_out_of_time_fails_and_leaves_two_files(stage, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert gpu_check.main([stage, "--seconds", "0", "--out", str(tmp_path)]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs.tar.gz", "smoke.json"]
    assert {step["status"] for step in results.read(tmp_path / "smoke.json")["steps"]} == {"out of time"}
    last = {"right": "tests: out of time", "model": "no figure for APMG training step", "sweep": "timed nothing"}
    assert last[stage] in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("name", ["cpu-bf16.json", "cpu.json"])
def test_the_performance_page_shows_the_committed_results(tmp_path, capsys, name):
    report.main(results.FOLDER / name, tmp_path / "chart.svg")
    assert capsys.readouterr().out in (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert json.loads((results.FOLDER / name).read_text())["cpu"] in (tmp_path / "chart.svg").read_text()


def test_the_chart_of_variants_is_drawn_from_the_manuals_table(tmp_path):
    variants = frontier.read_table((ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8"))
    frontier.chart(variants, tmp_path / "chart.svg")
    assert len(variants) > 5
    for chart in (tmp_path / "chart.svg", ROOT / "docs" / "frontier.svg"):
        assert all(f">{name}<" in chart.read_text(encoding="utf-8") for name in variants)
