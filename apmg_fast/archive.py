"""The container of every file that apmg-fast stores: safetensors with a versioned JSON header."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from safetensors import SafetensorError, safe_open

from apmg_fast import __version__
from apmg_fast.files import interpreting, replacing

VERSIONS = {"checkpoint": 2, "training state": 1, "embeddings": 2}
_KEY = "apmg_fast"


def _metadata(kind: str, header: Mapping[str, Any]) -> dict[str, str]:
    return {_KEY: json.dumps({"kind": kind, "format_version": VERSIONS[kind], "written_by": __version__, **header})}


def write(
    path: Path, kind: str, tensors: Mapping[str, Any], header: Mapping[str, Any], save_file: Callable[..., None]
) -> None:
    """`save_file` is safetensors' writer for the tensors' framework."""
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(dict(tensors), partial, metadata=_metadata(kind, header))
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        partial.chmod(mode)  # safetensors makes files private, whatever the umask


class Stream(NamedTuple):
    """A tensor that need not fit in memory. `dtype` is safetensors' name for it, and `size` is in bytes."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    pieces: Iterable[Any]


def write_streams(path: Path, kind: str, tensors: Mapping[str, Stream], header: Mapping[str, Any]) -> None:
    """Like `write`, a piece at a time, which safetensors' own writers cannot do."""
    index: dict[str, Any] = {"__metadata__": _metadata(kind, header)}
    end = 0
    for name, tensor in tensors.items():
        index[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.size)}
        end += tensor.size
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            if (written := sum(map(file.write, tensor.pieces))) != tensor.size:
                raise ValueError(f"{name} of shape {tensor.shape} needs {tensor.size:,} bytes, but got {written:,}")


def position(file: BinaryIO, name: str) -> int:
    """Where a tensor starts, in a file that `opened` accepts."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    return 8 + length + json.loads(file.read(length))[name]["data_offsets"][0]


@contextlib.contextmanager
def _mapped(path: Path, framework: str) -> Iterator[Any]:
    """By its descriptor, because safetensors takes no path that is not UTF-8."""
    with path.open("rb") as raw, safe_open(f"/dev/fd/{raw.fileno()}", framework) as file:
        yield file


def _header(path: Path, file: Any) -> dict[str, Any]:
    with interpreting(path):
        header = {**json.loads((file.metadata() or {}).get(_KEY, "{}"))}
        if "kind" in header and (type(header["format_version"]) is not int or header["format_version"] < 1):
            raise ValueError(f"its format version is {header['format_version']!r}")
    return header


def kind_of(path: Path) -> str | None:
    """What a file holds, if it is one of ours."""
    with contextlib.suppress(SafetensorError, ValueError, OSError), _mapped(path, "np") as file:
        return _header(path, file).get("kind")
    return None


@contextlib.contextmanager
def opened(path: Path, kind: str, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open safetensors file and its header. Nothing is unpickled."""
    if not path.is_file():
        raise FileNotFoundError(f"{kind} file {path} does not exist")
    try:
        with _mapped(path, framework) as file:
            header = _header(path, file)
            if header.get("kind") != kind:
                held = f": it holds {header['kind']}" if "kind" in header else ""
                raise ValueError(f"{path} is not an apmg-fast {kind} file{held}")
            if header["format_version"] > VERSIONS[kind]:
                raise ValueError(
                    f"{path} has format version {header['format_version']}, from apmg-fast {header.get('written_by')}; "
                    f"this release reads up to version {VERSIONS[kind]}, so upgrade it"
                )
            yield file, header
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """All tensors, as PyTorch's, and the header."""
    with opened(path, kind, "pt") as (file, header):
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
