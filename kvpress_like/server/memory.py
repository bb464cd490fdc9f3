"""The account of `--cache-mib`: the contexts that are stored, and what running work holds. Any thread may use it."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ..kv.context import CompressedContext
from ..kv.segments import Segment
from ..kv.state import state_bytes

LAYER_BYTES = 2048  # about those of a layer's Python objects, which outweigh a tiny context's tensors


def weight(*contexts: CompressedContext) -> int:
    """The bytes that they take together. A segment counts once."""
    distinct = {*contexts}
    segments = {segment for context in distinct for segment in context.layers.segments}
    return sum(map(_own, distinct)) + sum(map(_shared, segments))


def _own(context: CompressedContext) -> int:
    layers = context.layers
    return layers.own_bytes + state_bytes(context.state) + 12 * context.n_tokens + LAYER_BYTES * (len(layers) + 1)


def _shared(segment: Segment) -> int:
    return segment.nbytes + LAYER_BYTES * len(segment.layers)


@dataclass(frozen=True)
class Need:
    """What some work holds."""

    nbytes: int = 0
    """Beside its contexts."""
    contexts: frozenset[CompressedContext] = field(default_factory=frozenset)
    later: int = 0
    """How much more it may ask for before it ends."""

    def __add__(self, other: "Need") -> "Need":
        return Need(self.nbytes + other.nbytes, self.contexts | other.contexts, self.later + other.later)

    @classmethod
    def of(cls, *contexts: CompressedContext | None, nbytes: int = 0) -> "Need":
        return cls(nbytes, frozenset(filter(None, contexts)))


class Memory:
    """A segment counts once, whoever holds it. Stored contexts give way to claims, the least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._stored: OrderedDict[Hashable, CompressedContext] = OrderedDict()
        self._kept: set[CompressedContext] = set()
        self._claims: dict[Hashable, Need] = {}
        self._lock = threading.RLock()

    def keys(self) -> list[Hashable]:
        with self._lock:
            return list(self._stored)

    def peek(self, key: Hashable) -> CompressedContext | None:
        return self._stored.get(key)

    def get(self, key: Hashable) -> CompressedContext | None:
        """It counts as just used."""
        with self._lock:
            if key in self._stored:
                self._stored.move_to_end(key)
            return self._stored.get(key)

    def put(self, key: Hashable, context: CompressedContext, maker: Hashable = None) -> bool:
        """False if it is too large to store. The claim of its `maker` has had room for it, and now holds it."""
        with self._lock:
            if (claim := self._claims.get(maker)) is not None:
                added = weight(*claim.contexts, context) - weight(*claim.contexts)
                self._claims[maker] = Need(max(0, claim.nbytes - added), claim.contexts | {context}, claim.later)
            if fits := weight(*self._kept, context) <= self.max_bytes:
                self._stored[key] = context
                self._evict()
            return fits

    def pop(self, key: Hashable) -> None:
        with self._lock:
            self._stored.pop(key, None)

    def clear(self) -> bool:
        """Free all that can be made or loaded again. Whether there was any."""
        with self._lock:
            had_any = bool(self._stored)
            self._stored.clear()
        return had_any

    def keep(self, context: CompressedContext) -> bool:
        """Count one that is never evicted. False if it does not fit beside the others of its kind."""
        with self._lock:
            if fits := weight(*self._kept, context) <= self.max_bytes:
                self._kept.add(context)
                self._evict()
            return fits

    def let_go(self, context: CompressedContext) -> None:
        with self._lock:
            self._kept.discard(context)

    def claim(self, holder: Hashable, need: Need, force: bool = False) -> bool:
        """In place of the holder's earlier claim. False, with nothing evicted, if the other claims leave no room."""
        with self._lock:
            claims = self._claims | {holder: need}
            if granted := force or self._can_end(claims.values()):
                self._claims = claims
                self._evict()
            return granted

    def release(self, holder: Hashable) -> None:
        with self._lock:
            self._claims.pop(holder, None)
            self._evict()

    @property
    def is_over(self) -> bool:
        with self._lock:
            return self._bytes(self._claims.values()) > self.max_bytes

    def status(self) -> dict[str, int]:
        with self._lock:
            claims, stored = self._claims.values(), self._stored.values()
            return {
                "cached_contexts": len(stored),
                "cache_bytes": weight(*stored, *self._kept),
                "running_bytes": sum(one.nbytes for one in claims) + weight(*_contexts(claims)),
                "memory_bytes": self._bytes(claims, stored),
                "memory_limit_bytes": self.max_bytes,
            }

    def _can_end(self, claims: Iterable[Need]) -> bool:
        """The banker's rule: they fit now, and one after another can grow to its most. The last may then be alone."""
        order = sorted(claims, key=lambda claim: claim.later)
        peaks = (self._bytes(order[i:]) + claim.later for i, claim in enumerate(order[:-1]))
        return max(peaks, default=self._bytes(order)) <= self.max_bytes

    def _bytes(self, claims: Iterable[Need], stored: Iterable[CompressedContext] = ()) -> int:
        return sum(one.nbytes for one in claims) + weight(*self._kept, *_contexts(claims), *stored)

    def _evict(self) -> None:
        claims = self._claims.values()
        if (excess := self._bytes(claims, self._stored.values()) - self.max_bytes) <= 0:
            return
        in_use, keys = {*self._kept, *_contexts(claims)}, Counter(self._stored.values())
        users = Counter(segment for context in {*in_use, *keys} for segment in context.layers.segments)
        for key, context in list(self._stored.items()):
            if excess > 0 and context not in in_use:
                keys[self._stored.pop(key)] -= 1
                if not keys[context]:
                    users.subtract(segments := context.layers.segments)
                    excess -= _own(context) + sum(_shared(segment) for segment in segments if not users[segment])


def _contexts(claims: Iterable[Need]) -> set[CompressedContext]:
    return {context for claim in claims for context in claim.contexts}
