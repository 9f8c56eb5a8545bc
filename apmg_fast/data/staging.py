"""Add tracklets to a tree all together or not at all, beside other imports into the same tree."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from apmg_fast.files import BusyError, locked

_PREFIX, _READY = ".import-", ".ready"


def _lock(staging: Path) -> contextlib.AbstractContextManager[None]:
    return locked(staging.with_suffix(".lock"), f"another process is adding the same tracklets to {staging.parent}")


def _settle(staging: Path) -> None:
    """Move a complete import's folders into the tree, and remove an incomplete one's."""
    ready = staging.with_suffix(_READY)
    if ready.exists():
        for folder in list(ready.iterdir()):
            folder.rename(staging.parent / folder.name)
        ready.rmdir()
    if staging.exists():
        shutil.rmtree(staging)


@contextlib.contextmanager
def staged(out: Path, name: str) -> Iterator[Path]:
    """A hidden folder whose contents move to `out` if the block succeeds. What killed imports left is settled first."""
    out.mkdir(parents=True, exist_ok=True)
    staging = out / f"{_PREFIX}{name}"
    with _lock(staging):
        for other in {path.with_suffix("") for path in out.glob(f"{_PREFIX}*")} - {staging}:
            with contextlib.suppress(BusyError), _lock(other):
                _settle(other)
        _settle(staging)
        try:
            staging.mkdir()
            yield staging
            staging.rename(staging.with_suffix(_READY))
        finally:
            _settle(staging)
