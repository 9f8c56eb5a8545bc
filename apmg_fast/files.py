"""Write files so that a crash leaves either the old one or the new one, and one process writes at a time."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial"

# The system's locks belong to a process, and so would not keep out its own other threads.
_held: dict[Path, object] = {}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk is reported with no file's name; this adds it."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with writing(path):
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))  # in JSON, that keeps a path that is not UTF-8


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file's contents are put to use is reported as that file's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise ValueError(f"{path} is malformed: {reason}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


class BusyError(FileExistsError):
    """Another process holds the lock."""


def _acquire(lock: Path, busy: str) -> int:
    while True:
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            raise BusyError(busy) from None
        except OSError:
            pass  # some cluster file systems have no locks
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)  # its last holder removed it in the meantime


@contextlib.contextmanager
def locked(lock: Path, busy: str) -> Iterator[None]:
    """Hold the file `lock`, or raise `busy`. It proves that the folder can be written, and leaves nothing behind:
    not even the folders that it had to make, unless they were put to use."""
    lock, token = lock.resolve(), object()
    if _held.setdefault(lock, token) is not token:
        raise BusyError(busy)
    made = [folder for folder in lock.parents if not folder.exists()]
    try:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = _acquire(lock, busy)
        except BusyError:
            raise
        except OSError as error:
            raise OSError(error.errno, f"cannot write in {lock.parent}: {error.strerror}") from error
        try:
            yield
        finally:
            if not os.fstat(descriptor).st_size:  # or it is someone else's file of that name
                lock.unlink(missing_ok=True)
            os.close(descriptor)
    finally:
        del _held[lock]
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()
