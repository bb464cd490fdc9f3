"""A scheduler for a server: one request's long work pauses now and then, so that the other rows keep decoding."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..kv.context import CompressedContext
from ..support.memo import Clock
from ..support.pausing import pausing
from .batch import SLICE_TOKENS
from .scheduler import Request, Scheduler, goes_on
from .sequence import SequenceState

# Between two decode steps, long work runs for as long as this many of them take, and so has most of the time.
SLICE_STEPS = 3
LONGEST_SLICE = 0.3  # seconds


class AbandonedError(Exception):
    """Nobody waits for this work any more."""


@dataclass(eq=False)
class Job(Request):
    size: int = 1
    """About how many tokens it has to read before its answer begins."""
    exclusive: bool = False
    """Whether its context must be read with no other use of the model in between."""
    started: Callable[[CompressedContext], None] | None = None
    """Called with its context, before its row first runs."""
    claim: Callable[[CompressedContext | None, bool], bool] = lambda known, alone: True
    """Takes its memory if there is room, and always if it is alone. It gets the context, if another request has it."""
    grow: Callable[[SequenceState, bool], bool] = lambda row, force: True
    """Takes the memory for its row's next step if there is room, or by force."""
    release: Callable[[], None] = lambda: None


class Interleaver(Scheduler):
    """Long work is a prefill, a long question, a fold or a `finish`. It runs turns of the loop from inside its pauses.

    Such a turn may begin long work of its own, but only of less than half the size, and nothing inside a fold or a
    `finish`. So short requests pass a long one, and none is held up for ever.

    No request passes one that waits for memory, to start or to go on. So the others end and leave it room.
    """

    def __init__(self, *args: Any, report: Callable[[Sequence[Request]], None], **settings: Any) -> None:
        """`report` is called after each check, with the requests that it has ended."""
        super().__init__(*args, **settings)
        self.report = report
        self._begun: set[Request] = set()
        self._aside: list[tuple[Request, int]] = []
        self._ended: deque[Request] = deque()
        self._short: Request | None = None
        """The request that waits for memory."""
        self._freed = False
        self._clock = Clock(self.batch.runner.device)  # it waits for the work that a GPU has queued
        self._due = self._step_seconds = 0.0

    @property
    def n_rows(self) -> int:
        return len(self._begun)

    def turn(self) -> None:
        while self._ended and self._may_begin(0):
            with self._long_work(request := self._ended.popleft(), 0):
                self._retire(request)
        stalled = [job for job in self.running if _awaits_step(job) and not _has_room(job)]
        if not stalled:
            self._admit()
        elif len(stalled) == self.n_rows:  # none will end and leave room, so the longest answer goes on alone
            _has_room(max(stalled, key=lambda job: len(job.row.token_ids)), force=True)
        for request in list(self.running):
            size = self._work_before_step(request)
            if size is not None and self._may_begin(size):
                with self._long_work(request, size, not self.batch.of(request.row.context).shares_calls):
                    self._call_model([request])
                self.running.append(request)
        began, ready = time.perf_counter(), filter(_may_step, self.running)
        self._call_model([request for request in ready if self._work_before_step(request) is None])
        self._step_seconds = time.perf_counter() - began
        self.report(ended := self._check())
        for request in ended:
            if request.finish is None or request.error is not None or request.cancelled:
                self._retire(request)
            else:
                self._ended.append(request)

    def _next(self) -> Request | None:
        for job in self.waiting:
            if isinstance(job, Job) and self._may_begin(job.size):
                return job
            if job is self._short:
                break
        return None

    def _claim(self, request: Request, known: CompressedContext | None) -> bool:
        assert isinstance(request, Job)
        if request is self._short and not self._freed:
            return False
        if not (claimed := request.claim(known, not self._begun)):
            self._short, self._freed = request, False
        elif request is self._short:
            self._short = None
        return claimed

    def _start(self, requests: Sequence[Request]) -> list[None]:
        [job] = requests
        assert isinstance(job, Job)
        self._begun.add(job)
        try:
            with self._long_work(job, job.size, job.exclusive):
                super()._start(requests)
                if job.started is not None:
                    assert isinstance(job.context, CompressedContext)
                    job.started(job.context)
        finally:
            self.running.append(job)
            self._freed = True
        return [None]

    def _retire(self, request: Request) -> None:
        super()._retire(request)
        assert isinstance(request, Job)
        self._begun.remove(request)
        request.release()
        self._freed = True

    def _work_before_step(self, request: Request) -> int | None:
        """The size of the long work in a row's next step; None if it is an ordinary step."""
        if request not in self.running or not _may_step(request):
            return None
        cache = request.row.cache
        n_unread = len(cache.ids) - cache.n_tail
        return n_unread if n_unread > SLICE_TOKENS else 0 if cache.is_full else None

    def _may_begin(self, size: int) -> bool:
        return all(2 * size < other for _, other in self._aside)

    @contextmanager
    def _long_work(self, request: Request, size: int, exclusive: bool = False) -> Iterator[None]:
        """The request is not among the `running` meanwhile, so that no turn touches it."""

        def meanwhile() -> None:
            with self.changed:
                shared = callable(request.context) and any(one.key == request.key for one in self.waiting)
            if request.cancelled and not shared:
                raise AbandonedError
            if not exclusive and (self.running or self.waiting or self._ended) and self._clock.now() >= self._due:
                self.turn()
                self._rest()

        if request in self.running:
            self.running.remove(request)
        self._aside.append((request, size))
        self._rest()
        try:
            with pausing(meanwhile):
                yield
        finally:
            self._aside.pop()

    def _rest(self) -> None:
        self._due = time.perf_counter() + min(LONGEST_SLICE, SLICE_STEPS * self._step_seconds)


def _may_step(request: Request) -> bool:
    return _awaits_step(request) and _has_room(request)


def _has_room(request: Request, force: bool = False) -> bool:
    assert isinstance(request, Job)
    return request.grow(request.row, force)


def _awaits_step(request: Request) -> bool:
    return goes_on(request) and not request.row.unchecked
