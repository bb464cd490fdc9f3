"""The contexts that the server keeps: in memory, and on disk if it has a folder. Any thread may use the store."""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...engine.engine import Engine
from ...kv.context import CompressedContext
from ...model.vision.images import ImageToken
from ...support.pausing import pause
from ..errors import logger
from .eviction import Limits
from .folder import PREFIX_NAME, Folder, version
from .memory import Memory, Need, weight
from .owners import Owner, digest, tag_of

# Contexts that wait for the disk cannot be evicted. So only a few may wait, or more that take little of the memory.
FEW_UNWRITTEN, UNWRITTEN_SHARE = 8, 0.25


class Key(NamedTuple):
    """Of the context of a prompt's first tokens. As a string it is a file's name."""

    family: str
    """See `family_of`."""
    n_tokens: int
    digest: str
    kind: str
    """A "document" is kept for other conversations. A "turn" is dropped once its conversation is two turns further."""

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @property
    def tag(self) -> str | None:
        """Its owner's. A file that an earlier release wrote has none, or under a salt one of no owner."""
        return next(iter(self.family.split(".")[1:]), None)

    @property
    def sources(self) -> set[str]:
        """The tags of the named contexts that it has grown from."""
        return set(self.family.split(".")[2:])

    @classmethod
    def parse(cls, name: str) -> "Key":
        family, n_tokens, digest, kind = name.split("-")
        return cls(family, int(n_tokens), digest, kind)

    @classmethod
    def of(cls, family: str, ids: Sequence[int], kind: str) -> "Key":
        return cls(family, len(ids), _digests(ids, [len(ids)])[len(ids)], kind)


def family_of(owner: Owner, salt: Any, versions: Sequence[str], *making: Any) -> str:
    """A digest of all that makes a context what it is, but for its tokens. The tags after it are for deleting."""
    return ".".join([digest(owner.id, salt, tuple(versions), making), owner.tag, *map(tag_of, versions)])


class Store:
    def __init__(self, engine: Engine, limits: Limits, folder: Folder | None) -> None:
        self.engine, self.folder, self.memory = engine, folder, Memory(limits)
        self.held: dict[str, CompressedContext] = {}
        """With no folder, the named contexts, by their versions."""
        self._unwritten: dict[Key, CompressedContext] = {}
        self._lock, self._disk = threading.RLock(), ThreadPoolExecutor(1, "disk")
        self._reader = ThreadPoolExecutor(1, "reader")

    def prefixes(self, family: str, ids: Sequence[int]) -> list[Key]:
        """The keys of the stored contexts that these tokens begin with, the longest first."""
        keys = {*self._in_memory(), *self._on_disk()}
        keys = {key for key in keys if key.family == family and key.n_tokens <= len(ids)}
        digests = _digests(ids, sorted({key.n_tokens for key in keys}))
        return sorted((key for key in keys if key.digest == digests[key.n_tokens]), reverse=True)

    def longest_common(self, family: str, ids: Sequence[int], block: int = 1) -> tuple[Key, int] | None:
        """The stored context that shares the most first tokens with these, and how many. The shortest of equals.

        Unless it shares all of its own, only whole blocks count.
        """
        best, wanted = next(((key, key.n_tokens) for key in self.prefixes(family, ids)), None), _numbers(ids)
        for key in sorted({key for key in [*self._in_memory(), *self._on_disk()] if key.family == family}):
            if min(key.n_tokens, len(ids)) > (longest := best[1] if best else 0):
                # Most are ruled out by the one token that they would have to share next.
                if list(self._token_ids(key, longest, longest + 1)) != [wanted[longest]]:
                    continue
                same = np.array(held := self._token_ids(key, 0, len(ids))) == wanted[: len(held)]
                if (count := int(np.append(same, False).argmin()) // block * block) > longest:
                    best = key, count
        return best

    def peek(self, key: Key) -> CompressedContext | None:
        """If it is in memory."""
        return self.memory.peek(key) or self._unwritten.get(key)

    def file_bytes(self, name: str) -> int:
        with suppress(OSError):
            return self.folder.size(name) if self.folder else 0
        return 0

    def get(self, key: Key, maker: Hashable) -> CompressedContext | None:
        """`maker` has claimed the memory to load it, as for `Memory.put`."""
        if (context := self.memory.get(key) or self._unwritten.get(key)) is None and self.folder is not None:
            try:
                self.remember(key, context := self.load(str(key)), maker)
            except FileNotFoundError:
                return None
            except (ValueError, OSError) as error:
                logger.warning(f"A stored context is dropped: {error}")
                with suppress(OSError):
                    self.folder.remove(str(key))
        return context

    def remember(self, key: Key, context: CompressedContext, maker: Hashable) -> bool:
        """In memory only. False if it is too large. What has grown from a deleted context is not kept."""
        with self._lock:
            return self._is_orphan(key) or self.memory.put(key, context, maker)

    def put(self, key: Key, context: CompressedContext, maker: Hashable) -> bool:
        """As `remember`, and it reaches the disk a moment later."""
        kept = self.remember(key, context, maker)
        if self.folder is None or not context.holds_entries or self.folder.room(key.tag) < context.nbytes:
            return kept
        with self._lock:
            waiting = [*self._unwritten.values(), context]
            if len(waiting) <= FEW_UNWRITTEN or weight(*waiting) <= UNWRITTEN_SHARE * self.memory.limits.max_bytes:
                self._unwritten[key] = context
                self.memory.claim(key, Need.of(context), force=True)
                self._disk.submit(self._write, self.folder, key)
            else:
                logger.warning("The disk is too slow for the new contexts, so one is not written")
        return True

    def touch(self, key: Key) -> None:
        """Count it as just used."""
        self.memory.get(key)
        if self.folder is not None:
            self.folder.touch(str(key))

    def drop(self, key: Key) -> None:
        self._forget(key)
        if self.folder is not None:
            self._disk.submit(self.folder.remove, str(key))
        self.sweep()

    def sweep(self) -> None:
        """Have the folder keep to its limits, a moment later."""
        if self.folder is not None:
            self._disk.submit(self.folder.sweep)

    def load(self, name: str) -> CompressedContext:
        """From the folder onto the model's devices. On the model's thread, other answers go on meanwhile."""
        assert self.folder is not None
        segments, path = self.folder.segments, self.folder.file(name)
        named, loading = version(name, path.stat()), self._reader.submit(segments.read, path)
        while not wait([loading], 0.002).done:
            pause()
        loaded, names = loading.result()
        context = self.engine.adopt(replace(loaded, source=name))
        if not PREFIX_NAME.fullmatch(name) and context.nbytes == loaded.nbytes:
            names = [named]  # so the conversations about it need no copy of it on disk
        return replace(segments.known_as(context, names), source=None, model=self.engine.identity)

    def purge(self, owner: Owner, runs: Sequence[Sequence[int]]) -> None:
        """After a named context has gone: remove what has grown from it, and the owner's copies of these tokens."""
        known, texts = {one.tag for one in self.memory.limits.owners}, [as_text(ids) for ids in runs if ids]

        def is_copy(key: Key) -> bool:
            owned = key.tag == owner.tag or (owner.inherits and key.tag not in known)
            held = as_text(self._token_ids(key, 0, key.n_tokens)) if owned and texts else ""
            return any(text in held for text in texts)

        with self.folder.lock if self.folder else nullcontext():  # no server writes meanwhile
            self.forget_orphans()
            for key in filter(is_copy, self._in_memory()):
                self._forget(key)
            if self.folder is None:
                return
            living = self._living()
            for key in self._on_disk():
                if key.sources - living or is_copy(key):
                    self.folder.remove(str(key))
            self.folder.sweep()
            self.folder.remove_unfinished()

    def forget_orphans(self) -> None:
        """Free what has grown from named contexts that are gone, whichever server has deleted them."""
        with self._lock:
            derived = [key for key in self._in_memory() if key.sources]
            living = self._living() if derived else set()
            for key in derived:
                if key.sources - living:
                    self._forget(key)

    def status(self) -> dict[str, int]:
        return self.memory.status() | {"disk_bytes": self.folder.nbytes if self.folder else 0}

    def flush(self) -> None:
        """Wait for the disk."""
        self._disk.submit(int).result()

    def close(self) -> None:
        self._disk.shutdown()
        self._reader.shutdown()

    def _token_ids(self, key: Key, start: int, stop: int) -> Sequence[int]:
        if (context := self.peek(key)) is not None:
            return context.token_ids[start:stop]
        return self.folder.token_ids(str(key), start, stop) if self.folder else ()

    def _in_memory(self) -> list[Key]:
        with self._lock:
            return [key for key in [*self.memory.keys(), *self._unwritten] if isinstance(key, Key)]

    def _on_disk(self) -> list[Key]:
        return list(map(Key.parse, self.folder.stored() if self.folder else ()))

    def _living(self) -> set[str]:
        """The tags of the named contexts that exist."""
        versions = [version(*item) for item in self.folder.named().items()] if self.folder else list(self.held)
        return set(map(tag_of, versions))

    def _is_orphan(self, key: Key) -> bool:
        return bool(key.sources and key.sources - self._living())

    def _forget(self, key: Key) -> None:
        with self._lock:
            self.memory.pop(key)
            self._unwritten.pop(key, None)

    def _write(self, folder: Folder, key: Key) -> None:
        try:
            with folder.lock:
                if (context := self._unwritten.get(key)) is not None and not self._is_orphan(key):
                    folder.write_prefix(str(key), key.tag, context)
        except (OSError, ValueError) as error:
            logger.warning(f"A context is not written to disk: {error}")
        finally:
            with self._lock:
                self._unwritten.pop(key, None)
                self.memory.release(key)


def as_text(ids: Sequence[int]) -> str:
    return "".join(map(chr, ids))


def _numbers(ids: Sequence[int]) -> np.ndarray:
    """An image's tokens stand for that very image."""
    numbers = [int.from_bytes(one.image.digest[:8], signed=True) if type(one) is ImageToken else one for one in ids]
    return np.array(numbers, "<i8")


def _digests(ids: Sequence[int], lengths: Sequence[int]) -> dict[int, str]:
    """Of the first tokens, for each of these ascending lengths."""
    tokens, running, digests = _numbers(ids), hashlib.sha256(), {}
    for start, end in zip([0, *lengths], lengths, strict=False):
        running.update(tokens[start:end].tobytes())
        digests[end] = running.hexdigest()[:32]
    return digests
