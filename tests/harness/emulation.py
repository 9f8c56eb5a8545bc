"""Runs the `cuda` backend's calls in the emulator, in place of a GPU."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread", "-DEMULATE_WITH_THREADS", "-pthread"],
}


def cuda_include():
    """Where nvcc finds its own headers."""
    if not shutil.which("nvcc") or not shutil.which("g++"):
        pytest.skip("the emulator needs g++ and the CUDA toolkit's headers")
    plan = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    return next(line for line in plan.splitlines() if "INCLUDES=" in line).split('"')[1]


class EmulatorError(Exception):
    pass


class Emulators(contextlib.ExitStack):
    def __init__(self, folder, sources=CSRC):
        super().__init__()
        self.folder, self.sources, self.processes = folder, sources, {}

    def _build(self, sanitizer):
        program = self.folder / f"emulator-{sanitizer}"
        with program.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not program.exists():
                flags = ["-std=c++20", "-O1", "-g1", "-fno-strict-aliasing", *SANITIZERS[sanitizer]]
                source = HERE / "emulator" / "main.cpp"
                subprocess.run(["g++", *flags, f"-I{self.sources}", cuda_include(), source, "-o", program], check=True)
        return program

    def _process(self, sanitizer):
        if sanitizer not in self.processes:
            errors = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
            process = subprocess.Popen(
                self._build(sanitizer), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment
            )
            self.processes[sanitizer] = self.enter_context(process), errors
        return self.processes[sanitizer]

    def _run(self, sanitizer, descending, kernel, tensors, numbers):
        from apmg_fast.ops.extension import DTYPES

        process, errors = self._process(sanitizer)
        words = [kernel, int(descending), len(tensors), len(numbers)]
        for tensor in tensors:
            assert tensor.is_contiguous() and tensor.data_ptr() % 32 == 0
            words += [DTYPES[tensor.dtype], tensor.ndim, *tensor.shape]
        data = b"".join(_bytes(tensor).tobytes() for tensor in tensors)
        process.stdin.write(" ".join(map(str, words + numbers)).encode() + b"\n" + data)
        process.stdin.flush()
        reply = process.stdout.read(len(data))
        if len(reply) < len(data):
            del self.processes[sanitizer]
            process.wait()
            errors.seek(0)
            raise EmulatorError(f"{kernel}: {errors.read().decode()[:4000]}")
        return reply

    def patch(self, monkeypatch, sanitizer="address"):
        """Under ASan each launch runs in both thread orders, which must agree bit for bit."""
        from apmg_fast.ops import extension

        def launch(kernel, tensors, numbers):
            reply = self._run(sanitizer, False, kernel, tensors, numbers)
            if sanitizer == "address" and reply != self._run(sanitizer, True, kernel, tensors, numbers):
                raise EmulatorError(f"{kernel}: the result depends on the order of the threads")
            start = 0
            for tensor in tensors:
                _bytes(tensor)[:] = memoryview(reply)[start : start + tensor.nbytes]
                start += tensor.nbytes

        self._build(sanitizer)
        monkeypatch.setattr(extension, "_launch", launch)
        monkeypatch.setattr(extension, "device_refusal", lambda device: None)


def _bytes(tensor):
    return tensor.detach().view(-1).view(torch.uint8).numpy()
