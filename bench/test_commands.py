"""The commands as users run them, start-up included, at a usual size and at ten times that."""

import itertools
import subprocess
import sys

import pytest

from apmg_fast import create_model
from apmg_fast.data import read_dataset
from apmg_fast.data.content import read_contents
from apmg_fast.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from bench import inputs

# A child's ru_maxrss starts from its parent's, so the command reports its own peak.
RUNNER = """
import atexit, re, sys
from apmg_fast.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
sys.exit(main())
"""


def run(*arguments):
    result = subprocess.run(
        [sys.executable, "-c", RUNNER, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    assert result.returncode == 0, result.stderr
    return 1024 * int(result.stderr.split()[-1])


@pytest.fixture
def command(measure):
    def timed(case, arguments):
        def call():
            measure.benchmark.extra_info["peak_bytes"] = run(*(arguments() if callable(arguments) else arguments))

        measure(case, "command", call, memory=False, warm=False)

    return timed


@pytest.fixture(params=[1, 10], ids=["usual", "tenfold"])
def scaled(request, smoke):
    if smoke and request.param > 1:
        pytest.skip("one size is enough to check the code")
    return lambda usual: 4 if smoke else usual * request.param


@pytest.fixture
def checkpoint(tmp_path):
    save_checkpoint(tmp_path / "model", Checkpoint(create_model("apmg_tiny", False, height=128, width=64)))
    return tmp_path / "model"


def test_help(command):
    command("`--help`", ["--help"])


def test_indexing(command, scaled, tmp_path):
    inputs.write_mars_index(tmp_path, count := scaled(20_480))
    command(
        f"`data check --counts-only`, MARS layout, {58 * count:,} frames", ["data", "check", tmp_path, "--counts-only"]
    )


def test_data_check(command, scaled, tmp_path):
    inputs.write_tree(tmp_path, count := scaled(125))
    command(f"`data check`, {32 * count:,} JPEGs", ["data", "check", tmp_path])


def test_import(command, scaled, tmp_path):
    pytest.importorskip("av")
    files, runs = inputs.write_video(tmp_path, count := scaled(250)), itertools.count()
    case = f"`data import-tracks`, {count:,} frames of 720p, {10 * count:,} boxes"
    command(case, lambda: ["data", "import-tracks", *files, "--out", tmp_path / str(next(runs))])


def test_embed(command, scaled, checkpoint, tmp_path):
    data = inputs.write_tree(tmp_path / "data", count := scaled(25))
    arguments = ["embed", checkpoint, "--data", data, "--out", tmp_path / "out", "--overwrite"]
    command(f"`embed`, apmg_tiny at 128 x 64, {2 * count:,} tracklets", arguments)


def test_keys(measure, scaled, tmp_path):
    """What keys add to `embed`, on the same tracklets as above."""
    tracklets = read_dataset(inputs.write_tree(tmp_path, count := scaled(25))).tracklets

    def keys():
        return [content.key for content in read_contents(tracklets).values()]

    measure(f"Keys of {2 * count:,} tracklets", "python", keys, memory=False)


def test_search(command, scaled, tmp_path):
    files = (
        inputs.write_gallery(tmp_path / "q", 100, 5376),
        inputs.write_gallery(tmp_path / "g", size := scaled(10_000), 5376),
    )
    command(f"`search`, 100 queries, {size:,} tracklets of 5,376 values", ["search", *files])


@pytest.mark.parametrize("size", [50_000, 500_000, 5_000_000])
def test_search_is_linear(command, smoke, size, tmp_path):
    if smoke and size > 50_000:
        pytest.skip("one size is enough to check the code")
    files = (
        inputs.write_gallery(tmp_path / "q", 100, 64),
        inputs.write_gallery(tmp_path / "g", 4 if smoke else size, 64),
    )
    command(f"`search`, 100 queries, {size:,} tracklets of 64 values", ["search", *files])


def test_report(command, scaled, checkpoint, tmp_path):
    count = scaled(10)
    run("embed", checkpoint, "--data", inputs.write_tree(tmp_path / "data", count), "--out", tmp_path / "all")
    report = ["--report", tmp_path / "report.html", "--report-queries", count, "--overwrite"]
    command(f"`search --report`, {count} queries x 10 matches", ["search", tmp_path / "all", *report])


@pytest.mark.parametrize("action", ["Saving", "Loading"])
def test_checkpoint(measure, smoke, tmp_path, action):
    saved, path = Checkpoint(create_model("apmg_tiny" if smoke else "apmg_base", False)), tmp_path / "model"
    save_checkpoint(path, saved)
    calls = {"Saving": lambda: save_checkpoint(path, saved), "Loading": lambda: load_checkpoint(path).model.freeze()}
    measure(f"{action} apmg_base's checkpoint", "python", calls[action], memory=False)
