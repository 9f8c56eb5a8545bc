"""The container of every file that apmg-fast stores: safetensors with a versioned JSON header."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from apmg_fast import __version__
from apmg_fast.files import replacing

VERSIONS = {"checkpoint": 1, "training state": 1, "embeddings": 1}
_KEY = "apmg_fast"


def write(
    path: Path, kind: str, tensors: Mapping[str, Any], header: Mapping[str, Any], save_file: Callable[..., None]
) -> None:
    """`save_file` is safetensors' writer for the tensors' framework."""
    text = json.dumps({"kind": kind, "format_version": VERSIONS[kind], "written_by": __version__, **header})
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(dict(tensors), partial, metadata={_KEY: text})
        partial.chmod(mode)  # safetensors makes files private, whatever the umask


@contextlib.contextmanager
def opened(path: Path, kind: str, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open safetensors file and its header. Nothing is unpickled."""
    if not path.is_file():
        raise FileNotFoundError(f"{kind} file {path} does not exist")
    try:
        with safe_open(path, framework) as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            if header.get("kind") != kind:
                raise ValueError(
                    f"{path} is not an apmg-fast {kind} file" + (f": it holds {header['kind']}" if header else "")
                )
            if header["format_version"] > VERSIONS[kind]:
                raise ValueError(
                    f"{path} has format version {header['format_version']}, from apmg-fast {header['written_by']}; "
                    f"this release reads up to version {VERSIONS[kind]}, so upgrade it"
                )
            yield file, header
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """All tensors, as PyTorch's, and the header."""
    with opened(path, kind, "pt") as (file, header):
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
