"""Build, test and benchmark on a GPU, offline and within eight minutes, and write one JSON file.

Every step is a process of its own, so that a kernel that poisons the CUDA context or hangs stops nothing
else. With no GPU the same steps run on tiny inputs, which only shows that they work.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import results

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
TESTS = ["tests/ops", "tests/models/test_modules.py", "tests/training/test_runs.py"]
# In order of importance: what the time limit cuts off comes last.
BENCHMARKS = {
    "triton": ["bench/test_ops.py", "-k", "triton and training"],
    "cuda": ["bench/test_ops.py", "-k", "cuda and training"],
    "baselines": ["bench/test_ops.py", "-k", "not triton and not cuda and not forward"],
    "model": ["bench/test_model.py", "-k", "not compiled"],
    "model-compiled": ["bench/test_model.py", "-k", "compiled and 8clips"],
    "forward": ["bench/test_ops.py", "-k", "forward"],
    "trainer": ["bench/test_pipeline.py", "-k", "trainer"],
    "model-compiled-32": ["bench/test_model.py", "-k", "compiled and 32clips"],
}


class Steps:
    def __init__(self, seconds, logs):
        self.deadline, self.logs, self.records = time.monotonic() + seconds, logs, {}
        paths = {
            "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        self.environment = os.environ | paths

    def run(self, name, command, limit, **variables):
        start, log = time.monotonic(), self.logs / f"{name}.log"
        limit = min(limit, self.deadline - start - 6)
        if limit <= 0 or not shutil.which(command[0]):
            self.records[name] = {"status": "out of time" if limit <= 0 else "tool missing"}
            return
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment | variables, stdout=file, stderr=file, start_new_session=True
            )
        try:
            status = "passed" if process.wait(limit) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then still writes what it has measured
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        lines = log.read_text(errors="replace").replace(str(ROOT), ".").splitlines()
        summary = [
            line[:200] for line in lines if re.match(r"FAILED|ERROR |\d+ (passed|failed)|=+ ERROR SUMMARY", line)
        ]
        self.records[name] = {"status": status, "seconds": round(time.monotonic() - start), "summary": summary[-20:]}
        print(f"{name}: {status}", *summary[-20:], sep="\n  ", flush=True)


def checks():
    """Steps that are not timed, and so can share the machine."""
    steps = {"doctor": [sys.executable, "-m", "apmg_fast", "doctor"]}
    if not ON_GPU:
        return steps | {"tests": [*PYTEST, "tests/ops/test_accuracy.py", "-k", "matches_reference and triton and fp16"]}
    for name, chosen in [("triton", "triton"), ("cuda", "cuda and not triton"), ("others", "not triton and not cuda")]:
        steps[f"tests-{name}"] = [*PYTEST, "-n", "3", *TESTS, "-k", f"({chosen}) and not k3"]
    sanitized = [*PYTEST, "tests/ops/test_accuracy.py", "-k", "matches_reference and cuda and bf16"]
    for tool in ("memcheck", "racecheck"):
        only_ours = ["--kernel-name", "regex=(partition|softsort|score_gradient|token_|stripe_softmax|cosine_pool)"]
        steps[f"sanitizer-{tool}"] = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            *only_ours,
            *sanitized,
        ]
    # Fills the compiler's caches on all cores, so that the timed steps hardly compile.
    steps["warm-up"] = [
        *PYTEST,
        "-n",
        "6",
        "--benchmark-disable",
        "bench/test_model.py",
        "bench/test_ops.py",
        "-k",
        "compiled and (8clips or test_ops)",
    ]
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(os.environ.get("OUT") or ROOT / "build" / "gpu-check"),
        help="for the logs and a copy of the results",
    )
    parser.add_argument("--seconds", type=float, default=465, help="the time limit")
    parser.add_argument("--only", nargs="+", default=[], help="run only the steps whose names start with these")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    steps = Steps(options.seconds, options.out)

    def wanted(name):
        return not options.only or name.startswith(tuple(options.only))

    with tempfile.TemporaryDirectory() as scratch:
        build = [sys.executable, "setup.py", "build_ext", "--build-temp", scratch, "--build-lib", scratch]
        steps.run(
            "build",
            [*build, "--inplace"] if ON_GPU else build,
            120,
            **({} if ON_GPU else {"TORCH_CUDA_ARCH_LIST": "9.0"}),
        )

        def check(name, command):
            # The caching allocator would hide a stray access inside its own large blocks.
            variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name.startswith("sanitizer") else {}
            steps.run(name, command, 170, **variables)

        with ThreadPoolExecutor(16) as pool:
            for running in [pool.submit(check, *step) for step in checks().items() if wanted(step[0])]:
                running.result()
        if ON_GPU and wanted("tests-k3"):
            steps.run("tests-k3", [*PYTEST, "tests/ops", "-k", "k3"], 40)
        smoke = [
            "bench/test_ops.py",
            "bench/test_model.py",
            "bench/test_pipeline.py",
            "--smoke",
            "-k",
            "not compiled or pooling",
        ]
        for name, arguments in (BENCHMARKS if ON_GPU else {"smoke": smoke}).items():
            if wanted(f"bench-{name}"):
                steps.run(f"bench-{name}", [*PYTEST, *arguments, f"--benchmark-json={scratch}/{name}.json"], 150)
        measured = results.condense(sorted(Path(scratch).glob("*.json")))

    name = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower() if ON_GPU else "smoke"
    path = options.out / f"{name}.json"
    results.write(path, measured, steps=steps.records)
    if ON_GPU and not options.only:
        shutil.copy(path, results.FOLDER)
    print(json.dumps({name: record["status"] for name, record in steps.records.items()}, indent=1), f"\nWrote {path}")
    # Benchmarks may be cut short by the time limit; checks must finish. The warm-up only fills caches.
    excused = {"bench": ("out of time",), "warm": ("out of time", "failed"), "sanitizer": ("tool missing",)}
    return int(
        any(r["status"] not in ("passed", *excused.get(n.partition("-")[0], ())) for n, r in steps.records.items())
    )


if __name__ == "__main__":
    sys.exit(main())
