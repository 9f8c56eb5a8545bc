"""What the Triton compiler makes of each launch, and the oldest supported Triton."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SHARED_KB = {86: 99, 90: 227}
WITH_PRODUCTS = {"partition", "softsort", "score_gradient", "token_dots", "token_sums", "token_gradient"}
WITH_PRODUCTS |= {"packed_attention", "gelu_product", "int8_product"}
OTHERS = {"round_tokens", "stripe_softmax", "cosine_pool", "cosine_pool_gradient", "add_norm", "add_norm_gradient"}


def environment(version):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT), str(ROOT / "kernels")]
    if version == "oldest":
        if not os.environ.get("APMG_OLDEST_TRITON"):
            pytest.skip("APMG_OLDEST_TRITON does not name a folder with Triton 3.6; `make test` sets it")
        paths.insert(0, os.environ["APMG_OLDEST_TRITON"])
    return variables | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}


def run(version, *arguments):
    output = subprocess.run(
        [sys.executable, *arguments], env=environment(version), cwd=ROOT, capture_output=True, text=True
    )
    assert output.returncode == 0, (output.stdout + output.stderr)[-3000:]
    return output.stdout


# sm_80 gets sm_86's code, and has more shared memory. Only sm_90 has `wgmma`, and so hazards.
@pytest.mark.parametrize(("version", "architecture"), [("installed", 86), ("installed", 90), ("oldest", 90)])
def test_every_launch_compiles_fits_and_has_no_hazard(version, architecture):
    lines = run(version, "-m", "tests.harness.compile_report", str(architecture)).splitlines()
    reports = [json.loads(line) for line in lines]
    assert {report["kernel"] for report in reports} == (WITH_PRODUCTS | OTHERS) - (
        set() if architecture == 90 else {"gelu_product"}
    )
    paper, sizes = ({report["hash"] for report in reports if report["suite"] == suite} for suite in ("paper", "sizes"))
    assert sizes and sizes <= paper, "another batch size or clip length compiled a new kernel"
    for report in reports:
        assert report["triton"].startswith("3.6") or version == "installed"
        assert report["shared"] <= SHARED_KB[architecture] * 1024, report
        assert not report["hazards"], report
        # In fp32 tensor cores would mean TF32.
        assert bool(report["tensor_cores"]) == (report["kernel"] in WITH_PRODUCTS and report["half"]), report
        if report["suite"] == "paper":
            assert report["spilled"] == 0, report
        if report["suite"] == "paper" and report["variant"] == "triton" and report["tensor_cores"]:
            assert report["tensor_cores"] == (
                "wgmma" if architecture == 90 and report["kernel"] != "softsort" else "mma"
            )
            # Two frames of 257 tokens: the class token gets no program of its own.
            assert report["kernel"] != "token_dots" or report["grid"] == [2 * 4, 1], report


RACY = """
import torch, triton, triton.language as tl
from bench.compiling import compile_instead_of_launching, describe

@triton.jit
def product(x, y, out, LEFT: tl.constexpr):
    row = tl.arange(0, 64)[:, None]
    index = row * 768 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, 768, 64):
        computed = tl.where(row == 5, 1.0, tl.load(x + index + start) * tl.load(out + row))
        computed, loaded = (3 * computed).to(tl.bfloat16), tl.load(y + index + start)
        total = tl.dot(computed, tl.trans(loaded), total) if LEFT else tl.dot(loaded, tl.trans(computed), total)
    tl.store(out + index, total)

launches = compile_instead_of_launching(90)
for left in (True, False):
    product[(1,)](torch.empty(8), torch.empty(8).bfloat16(), torch.empty(8), left)
    print(len(describe(launches.pop()[0])["hazards"]))
"""


@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_the_scan_finds_a_computed_left_operand(version, tmp_path):
    (tmp_path / "racy.py").write_text(RACY)
    as_left, as_right = map(int, run(version, tmp_path / "racy.py").split())
    assert as_left > 0 and as_right == 0


def test_the_ops_pass_in_the_oldest_interpreter(tmp_path):
    chosen = "triton and (matches_reference or uint8 or ablations or odd_sizes or not_finite or ties or other_sizes)"
    tests = ["tests/ops/test_accuracy.py", "tests/ops/test_edge_cases.py", "tests/models/test_fast_blocks.py"]
    run("oldest", "-m", "pytest", "-q", "-x", *tests, "-k", chosen, f"--basetemp={tmp_path}")
