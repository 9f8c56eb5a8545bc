"""Check and time the package on a GPU, offline, in stages that each end within eight minutes.

After every step it rewrites one JSON file and one archive of logs. With no GPU the stages run on tiny inputs,
which only shows that they work.
"""

import argparse
import json
import os
import re
import sys
import tarfile
import tempfile
import threading
from pathlib import Path

import torch

from bench import report, results
from bench.measure import CLIPS, ON_GPU
from bench.steps import ROOT, Step, Steps

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
TESTS = [
    "tests/ops",
    "tests/models/test_modules.py",
    "tests/models/test_head.py",
    "tests/models/test_fast_blocks.py",
    "tests/models/test_int8.py",
    "tests/test_on_gpu.py",
]
# The caching allocator would hide a stray access inside its own large blocks.
UNCACHED = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
# Each process that fills the compiler's caches would start a pool of compilers as large as the machine.
FEW_COMPILERS = (("TORCHINDUCTOR_COMPILE_THREADS", "4"), ("OMP_NUM_THREADS", "1"))
OUR_KERNELS = (
    "partition|summarise|softsort|score_|token_|stripe_softmax|cosine_pool|add_norm|packed_attention|gelu_product"
    "|round_tokens|int8_product"
)


def build(scratch):
    command = [PYTHON, "setup.py", "build_ext", "--build-temp", scratch, "--build-lib", scratch, "--inplace"]
    return Step("build", command, 150, (("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability())),))


def doctor():
    """It also leaves the verdicts that `auto` measures, while the card is otherwise idle."""
    return Step("doctor", [PYTHON, "-m", "apmg_fast", "doctor", "--json"], 120)


def timed(name, scratch, *arguments):
    smoke = [] if ON_GPU else ["--smoke"]
    return Step(f"time-{name}", [*PYTEST, *arguments, *smoke, f"--benchmark-json={scratch}/{name}.bench"], 200)


def warming(test, chosen, *variants):
    """Fills the compiler's caches beside other such steps, so that the timed one hardly compiles."""
    command = [*PYTEST, "--benchmark-disable", test, "-k", chosen, "--variants", *variants]
    return Step("-".join(["warm", *re.findall(r"\w+", chosen), *variants]), command, 200, FEW_COMPILERS, needed=False)


def right(steps, scratch):
    """Do the kernels and the trainer give the right results?"""
    if not ON_GPU:
        return steps.run(
            Step("tests", [*PYTEST, "tests/ops/test_accuracy.py", "-k", "matches_reference and triton and fp16"], 200)
        )
    steps.run(
        Step("tests", [*PYTEST, "-n", "12", "--dist", "worksteal", *TESTS, "-m", "not large"], 280, FEW_COMPILERS)
    )
    sanitized = [*PYTEST, *TESTS, "-m", "sanitized", "-k", "not torch"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--kernel-name", f"regex=({OUR_KERNELS})", "--tool"]
    checks = [Step(tool, [*sanitizer, tool, *sanitized], 120, UNCACHED) for tool in ("memcheck", "racecheck")]
    steps.together([*checks, Step("large-tests", [*PYTEST, *TESTS, "-m", "large"], 120)], 3)


def model(steps, scratch):
    """How fast is the whole model?"""
    test = "bench/test_model.py"
    if ON_GPU:
        variants = ["reference-compiled", "samelayers-compiled", "default-compiled"]
        warm = [
            warming(test, f"{kind} and 8clips", variant) for kind in ("training", "embedding") for variant in variants
        ]
        steps.together([*warm, *(warming(test, other, variants[0]) for other in ("32clips", "1clips"))], 8)
    steps.run(timed("model", scratch, test, "-k", f"{CLIPS}clips"))
    steps.run(timed("other-models", scratch, test, "bench/test_pipeline.py::test_trainer", "-k", f"not {CLIPS}clips"))


def ops(steps, scratch):
    """How fast is each op?"""
    test = "bench/test_ops.py"
    if ON_GPU:
        variants = ["reference-compiled", "classtoken-compiled", "torch-compiled", "auto-compiled"]
        warm = [warming(test, f"head and {load}", *variants) for load in ("8clips-training", "32clips", "forward")]
        warm += [
            warming(test, f"{op} and {clips}", *variants)
            for op in ("paper", "default")
            for clips in ("8clips", "32clips")
        ]
        steps.together([*warm, warming(test, "attention or pooling", *variants)], 8)
    steps.run(timed("ops", scratch, test))


def sweep(steps, scratch):
    """Would other tile sizes be faster?"""
    variables = (("OMP_NUM_THREADS", "1"),) if ON_GPU else (("TRITON_INTERPRET", "1"),)
    steps.run(Step("sweep", [PYTHON, "-m", "bench.sweep", f"{scratch}/sweep.json"], 400, variables))


STAGES = {stage.__name__: stage for stage in (right, model, ops, sweep)}
MAIN_CASES = {"model": f"APMG training step, {CLIPS} clips", "ops": f"MG head, forward + backward, {CLIPS} clips"}


class Record:
    """The results file. A stage replaces its own part, and keeps the others' from earlier runs on this card."""

    def __init__(self, out, scratch):
        name = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower() if ON_GPU else "smoke"
        self.paths = [folder / f"{name}.json" for folder in ([results.FOLDER, out] if ON_GPU else [out])]
        self.archive, self.scratch, self.lock = out / "logs.tar.gz", scratch, threading.Lock()
        self.earlier, self.header = results.read(self.paths[0]), results.header()
        self.stage, self.steps, self.benchmarks, self.tiles = "setup", [], [], []

    def add(self, step):
        with self.lock:
            self.steps.append({"stage": self.stage, **step})
            print(f"{step['step']}: {step['status']} in {step['seconds']} s", *step["summary"], sep="\n  ", flush=True)
            self.benchmarks = results.condense(sorted(self.scratch.glob("*.bench")))
            self.tiles = report.best_tiles(results.read(self.scratch / "sweep.json"))
            stages = {step["stage"] for step in self.steps}
            kept = [old for old in self.earlier.get("steps", []) if old["stage"] not in stages]
            record = self.header | {
                "steps": [step for step in kept + self.steps if step["needed"]],
                "benchmarks": results.merged(self.earlier.get("benchmarks", []), self.benchmarks),
                "verdicts": self._verdicts() or self.earlier.get("verdicts", []),
                "tiles": self.tiles or self.earlier.get("tiles", []),
            }
            for path in self.paths:
                results.write(path, record)
            with tarfile.open(self.archive, "w:gz") as archive:
                for log in [*self.scratch.glob("*.log"), *self.scratch.glob("sweep.json")]:
                    archive.add(log, log.name)

    def _verdicts(self):
        """Those of `doctor`, which had the card to itself."""
        log = self.scratch / "doctor.log"
        found = log.exists() and re.search(r"^\{.*^\}", log.read_text(), re.MULTILINE | re.DOTALL)
        return json.loads(found[0])["verdicts"] if found else []

    def shortfalls(self, stages):
        cases = {row["case"] for row in self.benchmarks}
        yield from (f"{s['step']}: {s['status']}" for s in self.steps if s["needed"] and s["status"] != "passed")
        yield from (f"no figure for {MAIN_CASES[s]}" for s in stages if s in MAIN_CASES and MAIN_CASES[s] not in cases)
        if "sweep" in stages and not self.tiles:
            yield "the sweep timed nothing"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or ROOT / "build" / "gpu-check",
        help="for the logs and the results",
    )
    parser.add_argument("--seconds", type=float, default=465, help="each stage's time limit")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is called {', '.join(unknown)}")
    stages = [name for name in STAGES if name in (options.stages or STAGES)]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # Verdicts that were timed beside other steps must not outlive the check.
        os.environ["XDG_CACHE_HOME"] = scratch
        record = Record(options.out, Path(scratch))
        steps = Steps(options.seconds, Path(scratch), record.add)
        compiling = Step("compile", [PYTHON, "-m", "bench.compiling"], 100, needed=False)
        steps.together([build(scratch), compiling] if ON_GPU else [], 2)
        steps.run(doctor())
        for record.stage in stages:
            STAGES[record.stage](steps, scratch)
            steps = Steps(options.seconds, Path(scratch), record.add)
    shortfalls = list(record.shortfalls(stages))
    print(f"\nWrote {record.paths[-1]} and {record.archive}\n")
    print(*report.tile_lines(record.tiles), *report.every_row(record.benchmarks), *shortfalls, sep="\n")
    return int(bool(shortfalls))


if __name__ == "__main__":
    sys.exit(main())
