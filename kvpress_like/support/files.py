"""Writing a file so that it is either whole or as it was, and never over a file of the user's."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".kvpress-like-"


def check_destination(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")


def check_replaceable(path: Path, what: str, is_ours: Callable[[Path], object]) -> None:
    """A command may replace an empty file or its own earlier output. `is_ours` may raise on what it cannot read."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        if path.is_file() and is_ours(path):
            return
    raise ValueError(f"{path} exists and is not {what}: move it away, or choose another place for the output")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block has ended well.

    That path is in a hidden folder, which so also holds any temporary file of the writer's own. The folder is locked
    while in use, so the next write beside it can tell what a killed process left, and removes it.
    """
    check_destination(path)
    for abandoned in path.parent.glob(f"{PREFIX}*.lock"):
        with suppress(OSError, NotImplementedError), FileLock(abandoned, timeout=0):
            _remove(abandoned)
    lock = FileLock(path.with_name(f"{PREFIX}{secrets.token_hex(8)}.lock"))
    partial = Path(lock.lock_file).with_suffix(".partial") / "file"
    try:
        with suppress(OSError, NotImplementedError):  # where nothing can be locked, nothing is taken for abandoned
            lock.acquire()
        partial.parent.mkdir()
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        _remove(Path(lock.lock_file))
        lock.release()


def _remove(lock_file: Path) -> None:
    shutil.rmtree(lock_file.with_suffix(".partial"), ignore_errors=True)
    with suppress(OSError):  # Windows removes it on release
        lock_file.unlink()
