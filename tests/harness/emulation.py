"""Runs the `cuda` backend's calls in the emulator, in place of a GPU."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SANITIZERS = {
    "address": ["-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all"],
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
    """`blocks` maps each launcher's name to the number of blocks in each launch of its last call."""

    def __init__(self, folder, sources=CSRC):
        super().__init__()
        self.folder, self.sources, self.processes, self.blocks = folder, sources, {}, {}

    def _build(self, sanitizer):
        program = self.folder / f"emulator-{sanitizer}"
        with program.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not program.exists():
                flags = ["-std=c++20", "-O1", "-g1", "-fno-strict-aliasing", *SANITIZERS[sanitizer]]
                flags.append("-fcf-protection=none")  # a shadow stack would not follow the fibres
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

    def _run(self, sanitizer, descending, name, arguments):
        """The bytes of each tensor after the call."""
        process, errors = self._process(sanitizer)
        sizes = [argument.nbytes for argument in arguments if isinstance(argument, torch.Tensor)]
        process.stdin.write(_line(name, int(descending)) + b"".join(map(_encoded, arguments)))
        process.stdin.flush()
        blocks, reply = process.stdout.readline(), [process.stdout.read(size) for size in sizes]
        if list(map(len, reply)) != sizes:
            del self.processes[sanitizer]
            process.wait()
            errors.seek(0)
            raise EmulatorError(f"{name}: {errors.read().decode()[:4000]}")
        self.blocks[name] = list(map(int, blocks.split()))
        return reply

    def patch(self, monkeypatch, sanitizer="address"):
        """Under ASan each launch runs in both thread orders, which must agree bit for bit."""
        from apmg_fast.ops import extension

        def launch(launcher, *arguments):
            name = launcher.__name__
            reply = self._run(sanitizer, False, name, arguments)
            if sanitizer == "address" and reply != self._run(sanitizer, True, name, arguments):
                raise EmulatorError(f"{name}: the result depends on the order of the threads")
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            for tensor, data in zip(tensors, reply, strict=True):
                _bytes(tensor)[:] = memoryview(data)

        self._build(sanitizer)
        monkeypatch.setattr(extension, "_launch", launch)
        monkeypatch.setattr(extension, "device_refusal", lambda device: None)


def _bytes(tensor):
    return tensor.detach().view(-1).view(torch.uint8).numpy()


def _line(*words):
    return " ".join(map(str, words)).encode() + b"\n"


def _encoded(argument):
    """An argument as emulator/main.cpp reads it."""
    if isinstance(argument, torch.Tensor):
        assert argument.is_contiguous() and argument.data_ptr() % 32 == 0
        return _line(argument.dtype, argument.nbytes, argument.ndim, *argument.shape) + _bytes(argument).tobytes()
    return _line(len(argument), *argument) if isinstance(argument, Sequence) else _line(argument)
