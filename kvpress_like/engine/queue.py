"""The requests that wait, and which of them is admitted next."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

from ..kv.context import CompressedContext
from ..model.sharing import SHARED_TOKENS, SHORT_TOKENS
from .request import Request


class Queue:
    """`submit` and `cancel` are for any thread.

    Requests start in order of arrival. None passes one that waits for memory, so the others end and leave it room.
    Between owners, the one with the fewest sequences goes first, and one with none needs no free seat.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: deque[Request] = deque()
        self.seats: Counter[Hashable] = Counter()
        """By owner, the requests that have been admitted and not yet released."""
        self.latest: dict[Hashable, CompressedContext] = {}
        """By key, the contexts that were made last, for as long as the next request may want one."""
        self.freed = False
        """Whether memory may have been freed since a claim failed."""
        self._short: Request | None = None
        """The request that waits for memory."""

    def submit(self, requests: Iterable[Request]) -> None:
        with self.changed:
            self.waiting.extend(requests)
            self.changed.notify()

    def cancel(self, request: Request) -> None:
        with self.changed:
            request.cancelled = True
            if request in self.waiting:
                self.waiting.remove(request)

    @property
    def is_urgent(self) -> bool:
        """Whether an owner waits who has nothing running."""
        return any(not self.seats[one.owner] and one is not self._short for one in tuple(self.waiting))

    def wants(self, keys: Container[Hashable]) -> bool:
        with self.changed:
            return any(request.key in keys for request in self.waiting)

    def take(
        self, n_free: int, may_read: bool, may_begin: Callable[[Hashable, float], bool], running: Sequence[Request]
    ) -> list[Request]:
        """One request, or several whose short contexts are read together. Without `may_read`, its context is there."""
        group = list[Request]()
        with self.changed:
            shared = bool(self.waiting) and self.waiting[0].owner is not None
            for request in sorted(self.waiting, key=lambda one: self.seats[one.owner]) if shared else self.waiting:
                if not (begins := may_begin(request.owner, request.size)) and request is not self._short:
                    continue
                if ((n_free := n_free - 1) < 0 and self.seats[request.owner]) or not begins:
                    break
                if any(request.key == one.key for one in group):  # it keeps its seat until that context is there
                    continue
                if group and not _read_together([*group, request]):
                    break
                if not group and request.key not in self.latest:
                    self.latest.clear()
                if ((known := self._known(request, running)) is None and not may_read) or not self._claim(
                    request, known
                ):
                    break
                request.reused, request.admitted_ns = known is not None, time.perf_counter_ns()
                request.context = request.context if known is None else known
                group.append(request)
                self.seats[request.owner] += 1
                if known is not None:
                    break
            for request in group:
                self.waiting.remove(request)
        return group

    def _known(self, request: Request, running: Sequence[Request]) -> CompressedContext | None:
        if not callable(request.context):
            return request.context
        started = {one.key: one.context for one in running if not callable(one.context)} | self.latest
        return started.get(request.key)

    def _claim(self, request: Request, known: CompressedContext | None) -> bool:
        if request is self._short and not self.freed:
            return False
        if not (claimed := request.claim(known, not self.seats.total())):
            self._short, self.freed = request, False
        elif request is self._short:
            self._short = None
        return claimed


def _read_together(requests: Sequence[Request]) -> bool:
    short = all(request.size <= SHORT_TOKENS and not request.exclusive for request in requests)
    short &= len({request.owner for request in requests}) == 1
    return short and sum(request.size for request in requests) <= SHARED_TOKENS
