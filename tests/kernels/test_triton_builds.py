"""What the Triton compiler makes of each launch, and the oldest supported Triton."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SHARED_KB = {80: 163, 86: 99, 90: 227}
WITH_PRODUCTS = {"partition", "softsort", "score_gradient", "token_dots", "token_sums", "token_gradient"}
OTHERS = {"stripe_softmax", "cosine_pool", "cosine_pool_gradient"}


def environment(version):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT), str(ROOT / "kernels")]
    if version == "oldest":
        if not os.environ.get("APMG_OLDEST_TRITON"):
            pytest.skip("APMG_OLDEST_TRITON does not name a folder with Triton 3.6; `make test` sets it")
        paths.insert(0, os.environ["APMG_OLDEST_TRITON"])
    return variables | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("version", ["installed", "oldest"])
@pytest.mark.parametrize("architecture", SHARED_KB)
def test_every_launch_compiles_and_fits(version, architecture):
    command = [sys.executable, "-m", "tests.harness.compile_report", str(architecture)]
    output = subprocess.run(command, env=environment(version), cwd=ROOT, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr[-3000:]
    reports = [json.loads(line) for line in output.stdout.splitlines()]
    assert {report["kernel"] for report in reports} == WITH_PRODUCTS | OTHERS
    paper, sizes = ({report["hash"] for report in reports if report["suite"] == suite} for suite in ("paper", "sizes"))
    assert sizes and sizes <= paper, "K8: another batch size or clip length compiled a new kernel"
    for report in reports:
        assert report["triton"].startswith("3.6") or version == "installed"
        assert report["shared"] <= SHARED_KB[architecture] * 1024, report
        # In fp32 tensor cores would mean TF32.
        assert bool(report["tensor_cores"]) == (report["kernel"] in WITH_PRODUCTS and report["dtype"] != "float32"), (
            report
        )
        if report["suite"] == "paper":
            assert report["spilled"] == 0, report
            if architecture == 90 and report["tensor_cores"] and report["kernel"] != "softsort":
                assert report["tensor_cores"] == "wgmma", report


def test_the_ops_pass_in_the_oldest_interpreter(tmp_path):
    chosen = "triton and not (random_shapes or k1_ or k8 or k9 or k13 or 1024 or 384)"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "tests/ops/test_accuracy.py", "tests/ops/test_edge_cases.py"]
    output = subprocess.run(
        [*command, "-k", chosen, f"--basetemp={tmp_path}"],
        env=environment("oldest"),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stdout[-3000:]
