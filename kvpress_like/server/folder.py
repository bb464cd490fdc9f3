"""Contexts on disk, within a size limit. Several servers may share the folder, and any of them may be killed."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from ..kv.context import CompressedContext
from ..support.files import PREFIX
from .segment_files import SegmentFiles, names_in

SUFFIX = ".safetensors"
PREFIXES = "prefixes"  # the folder of the files that the server makes, and deletes, of its own accord
PREFIX_NAME = re.compile(r"[0-9a-f]{16}(\.[0-9a-f]{8})*-\d+-[0-9a-f]{32}-(document|turn)")
KEYS = "keys"  # it has a folder of named contexts for each API key


class Folder:
    """A named context is known by its path in the folder, less the suffix. It goes only when a client says so."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self.prefixes, self.max_bytes = path, path / PREFIXES, max_bytes
        self.heir_file = path / KEYS / "first"
        self.segments = SegmentFiles(self.prefixes, self._versions)
        try:
            self.prefixes.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.prefixes / "lock")
            self.sweep()
        except OSError as error:
            raise OSError(f"cannot keep contexts in {path}: {error.strerror}") from error

    def heir(self, candidate: str) -> str:
        """The API key that has the contexts which belong to no key: the first that the folder was ever served with."""
        with self.lock:
            if not (self.heir_file.exists() and self.heir_file.read_text()):
                self.heir_file.parent.mkdir(exist_ok=True)
                self.heir_file.write_text(candidate)
            return self.heir_file.read_text()

    def named(self) -> dict[str, os.stat_result]:
        homes = {"": self.path} | {f"{KEYS}/{home.name}/": home for home in self.path.glob(f"{KEYS}/*/")}
        return {start + name: status for start, home in homes.items() for name, status in _files(home)}

    def stored(self) -> dict[str, os.stat_result]:
        return {name: status for name, status in _files(self.prefixes) if PREFIX_NAME.fullmatch(name)}

    def file(self, name: str) -> Path:
        return (self.prefixes if PREFIX_NAME.fullmatch(name) else self.path) / (name + SUFFIX)

    def token_ids(self, name: str, start: int = 0, stop: int | None = None) -> list[int]:
        """Without loading the rest. A file that has gone, or is no context, has none."""
        with suppress(OSError, SafetensorError), safe_open(self.file(name), "pt") as file:
            return file.get_tensor("token_ids")[start:stop].tolist()
        return []

    def size(self, name: str) -> int:
        """Of a prefix, with the files that hold its segments."""
        status, files = self.file(name).stat(), self._versions()
        parts = (files.get(segment, self.prefixes / segment) for segment in names_in(self.file(name), status))
        return status.st_size + sum(path.stat().st_size for path in parts)

    @property
    def nbytes(self) -> int:
        files = (self.named() | self.stored()).values()
        return sum(status.st_size for status in files) + sum(self.segments.sizes().values())

    def has_room(self, nbytes: int) -> bool:
        """Beside the named contexts."""
        return nbytes + sum(status.st_size for status in self.named().values()) <= self.max_bytes

    def write(self, name: str, context: CompressedContext) -> bool:
        """False if it does not fit. A name that is taken is a `FileExistsError`."""
        with self.lock:
            if self.file(name).exists():
                raise FileExistsError(name)
            is_prefix = PREFIX_NAME.fullmatch(name)
            written = self.segments.written(context) if is_prefix else {}
            if not self.has_room(added := context.nbytes - sum(segment.nbytes for segment in written.values())):
                return False
            self._make_room(added, written)
            self.file(name).parent.mkdir(parents=True, exist_ok=True)
            if is_prefix:
                self.segments.write(self.file(name), context)
            else:
                context.save(self.file(name))
            if not self.has_room(0):  # by its header
                self.remove(name)
            self._make_room(0)
            return self.file(name).exists()

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.file(name))

    def remove(self, name: str) -> None:
        """Its segments stay until the next `sweep` or `write`."""
        self.file(name).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove the segments that no prefix needs."""
        with self.lock:
            self._make_room(0)

    def remove_unfinished(self) -> None:
        """What killed servers were writing among the prefixes. One that still writes holds the lock."""
        with self.lock:
            for partial in self.prefixes.glob(f"{PREFIX}*.partial"):
                shutil.rmtree(partial)

    def _versions(self) -> dict[str, Path]:
        return {version(name, status): self.file(name) for name, status in self.named().items()}

    def _make_room(self, nbytes: int, needed: Iterable[str] = ()) -> None:
        """The least recently used prefixes go first, and a segment goes with the last that needs it."""
        stored, sizes = sorted(self.stored().items(), key=lambda item: item[1].st_mtime_ns), self.segments.sizes()
        needs = {name: names_in(self.file(name), status) for name, status in stored}
        users = Counter(chain(needed, *needs.values()))

        def free(segments: Iterable[str]) -> int:
            unused = [segment for segment in segments if segment in sizes and not users[segment]]
            for segment in unused:
                (self.prefixes / segment).unlink(missing_ok=True)
            return sum(map(sizes.__getitem__, unused))

        free(sizes)
        excess = self.nbytes + nbytes - self.max_bytes
        for name, status in stored:
            if excess <= 0:
                break
            self.remove(name)
            users.subtract(needs[name])
            excess -= status.st_size + free(needs[name])


def version(name: str, status: os.stat_result) -> str:
    """Differs for each file that has had this name."""
    return f"{name} {status.st_size} {status.st_mtime_ns}"


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(OSError):  # another server has just removed it
            yield path.name.removesuffix(SUFFIX), path.stat()
