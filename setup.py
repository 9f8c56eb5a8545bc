"""Builds the CUDA extension through CMake and Ninja when nvcc is there. pyproject.toml has the rest."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

DEFAULT_ARCHITECTURES = "8.0 8.6 8.9 9.0+PTX"
WITHOUT_EXTENSION = (
    "To install without the CUDA extension, and use the other backends: APMG_FAST_NO_CUDA=1 pip install ."
)


def find_nvcc() -> str | None:
    if os.environ.get("APMG_FAST_NO_CUDA", "0") not in ("", "0"):
        return None
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def architectures() -> str:
    """TORCH_CUDA_ARCH_LIST in CMake's spelling, without the GPUs that lack bf16 tensor cores."""
    wanted, names = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES, []
    for entry in wanted.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise CompileError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it like {DEFAULT_ARCHITECTURES!r}")
        if int(match[1]) >= 8:
            names.append(match[1] + match[2] + ("" if match[3] else "-real"))
    if not names:
        raise CompileError(f"TORCH_CUDA_ARCH_LIST={wanted!r} has no GPU of 8.0 or later. {WITHOUT_EXTENSION}")
    return ";".join(names)


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import pybind11

        build, target = Path(self.build_temp).resolve(), Path(self.get_ext_fullpath(extension.name)).resolve()
        # pip's build tools live in a new folder each time, so a configuration cannot be reused.
        configure = [
            "cmake", "--fresh", "-S", "csrc", "-B", build, "-G", "Ninja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-DCMAKE_CUDA_COMPILER={find_nvcc()}",
            f"-DCMAKE_CUDA_ARCHITECTURES={architectures()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]  # fmt: skip
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", build], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"the CUDA extension did not build; the reason is above. {WITHOUT_EXTENSION}") from error


setup(
    ext_modules=[Extension("apmg_fast._cuda", sources=[])] if find_nvcc() else [],
    cmdclass={"build_ext": CMakeBuild},
)
