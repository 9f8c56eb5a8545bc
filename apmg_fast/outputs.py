"""What is checked before the work, so that its result can be written and destroys nothing."""

from __future__ import annotations

import contextlib
import mimetypes
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from apmg_fast import archive
from apmg_fast.files import locked

# What a data set's folder or a run's is read through, besides images and archives.
_RECORDS = (".csv", ".txt", ".mat", ".json", ".jsonl")


def _require_replaceable(path: Path, inputs: Iterable[Path]) -> None:
    for source in filter(Path.exists, inputs):
        inside = path.suffix.lower() in _RECORDS and path.resolve().is_relative_to(source.resolve())
        if inside or path.samefile(source):
            raise FileExistsError(f"{path} is one of this command's inputs; choose another name")
    if (mimetypes.guess_type(path.name)[0] or "").startswith("image/") or path.suffix.lower() == ".webp":
        raise FileExistsError(f"{path} is an image, and may be one of the inputs' frames; choose another name")
    if (kind := archive.kind_of(path)) in ("checkpoint", "training state"):
        raise FileExistsError(f"{path} holds a {kind}, which no other result replaces; choose another name")


@contextlib.contextmanager
def claimed(path: Path, inputs: Iterable[Path] = (), overwrite: bool = False) -> Iterator[None]:
    """Keep the file `path` for this process while it computes the result. `inputs` are files or folders."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file; name one")
    with locked(path.with_name(f".{path.name}.claimed"), f"another process is writing {path}"):
        if path.exists():
            _require_replaceable(path, inputs)
            if not overwrite:
                raise FileExistsError(f"{path} exists; choose another name or add --overwrite")
        yield


def require_space(path: Path, size: int) -> None:
    """Refuse work whose `size` bytes will not fit in `path`'s folder, which exists."""
    free = shutil.disk_usage(path.parent).free
    if size > free:
        raise OSError(f"writing {path} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free")
