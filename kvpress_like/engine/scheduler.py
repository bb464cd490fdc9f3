"""The decode loop, and the queue of requests that feeds it. The pipeline, the harness and the server all use it."""

import enum
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..kv.context import CompressedContext
from .batch import Batch
from .cache import SequenceCeiling
from .oom_batching import Batcher
from .params import SamplingParams
from .sampling import choose
from .sequence import SequenceState


class Prefills(enum.Enum):
    """When a request whose context has yet to be read may start."""

    AT_ONCE = enum.auto()
    ONE_A_STEP = enum.auto()
    """So that no row waits for two prefills between its tokens."""
    WHEN_IDLE = enum.auto()
    """So that one new context is held at a time."""


@dataclass(eq=False)
class Request:
    """One answer to make. The scheduler fills in the fields from `row` on."""

    context: CompressedContext | Callable[[], CompressedContext]
    """A function is called only when there is room for the row, and its result is freed after its last row."""
    prompt: Sequence[int]
    """The ids that follow the context."""
    options: SamplingParams | None
    """None asks for the context alone."""
    key: Hashable = None
    """Equal for requests whose functions give the same context, so that one call serves them."""
    ceiling: SequenceCeiling | None = None
    finish: Callable[[SequenceState, Batch], None] | None = None
    """Called once the row has ended by itself, while the batch still has its tail."""
    row: Any = None
    compression: Mapping[str, Any] | None = None
    """That of the context that it began with."""
    error: Exception | None = None
    reused: bool = False
    """Whether its context was there already."""
    cancelled: bool = False
    admitted_ns: int = 0


class Scheduler:
    """`run` is for one thread; `submit` and `cancel` are for any."""

    def __init__(
        self,
        batch: Batch,
        new_row: Callable[[CompressedContext, Sequence[int], SamplingParams, SequenceCeiling | None], SequenceState],
        max_rows: int,
        prefills: Prefills = Prefills.AT_ONCE,
        make_room: Callable[[], bool] = bool,
        isolate: bool = False,
    ) -> None:
        """`make_room` is the `Batcher`'s. With `isolate` an error ends only the requests that cause it."""
        self.batch, self.new_row, self.max_rows, self.prefills = batch, new_row, max_rows, prefills
        self.batcher = Batcher(max_rows, isolate, make_room)
        self.changed = threading.Condition()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._latest: dict[Hashable, CompressedContext] = {}

    @property
    def n_rows(self) -> int:
        return len(self.running)

    def submit(self, requests: Iterable[Request]) -> None:
        with self.changed:
            self.waiting.extend(requests)
            self.changed.notify()

    def cancel(self, request: Request) -> None:
        with self.changed:
            request.cancelled = True
            if request in self.waiting:
                self.waiting.remove(request)

    def run(self) -> Iterator[list[Request]]:
        """Decode until no request is left. Yields after each check, with the requests that it has ended."""
        while self.running or self.waiting:
            # The check comes first, so that no token, not even the first, is followed by a call it made needless.
            deque(map(self._retire, ended := self._check()), maxlen=0)
            yield ended
            ended.clear()  # their contexts go before the next is read
            self._admit()
            self._call_model(self.running)

    def finish(self, requests: Sequence[Request]) -> list[SequenceState]:
        """Run the requests to their end, and give their rows."""
        self.submit(requests)
        deque(self.run(), maxlen=0)
        return [request.row for request in requests]

    def _check(self) -> list[Request]:
        """Gives the requests that have ended."""
        for request in filter(goes_on, self.running):
            request.row.check()
        ended = [request for request in self.running if not goes_on(request)]
        for request in ended:
            self.running.remove(request)
        return ended

    def _retire(self, request: Request) -> None:
        if request.finish is not None and request.error is None and not request.cancelled:
            [[(_, request.error)]] = self.batcher.run(self._finish, [request], repeatable=False)
        self.batch.release(request.row and request.row.cache)
        if request.error is None:
            return
        # The error's frames hold the request, so that only a garbage collection would free its context.
        traceback.clear_frames(request.error.__traceback__)
        if not self.batcher.isolate:
            try:
                raise request.error
            finally:
                request.error = None

    def _next(self) -> Request | None:
        """In order of arrival."""
        return self.waiting[0] if self.waiting else None

    def _admit(self) -> None:
        if self.n_rows < self.batcher.size:  # memory was short, and rows have left since
            self.batcher.size = self.max_rows
        may_read = self.prefills is not Prefills.WHEN_IDLE or not self.running
        if not self.waiting:
            self._latest.clear()
        while self.n_rows < self.batcher.size:
            with self.changed:
                if (request := self._next()) is None or request.key not in self._latest:
                    self._latest.clear()
                if request is None or ((known := self._known(request)) is None and not may_read):
                    return
                if not self._claim(request, known):
                    return
                self.waiting.remove(request)
                self.running.append(request)
            request.reused, request.admitted_ns = known is not None, time.perf_counter_ns()
            request.context = request.context if known is None else known
            [[(_, request.error)]] = self.batcher.run(self._start, [request])
            may_read = self.prefills is Prefills.AT_ONCE

    def _claim(self, request: Request, known: CompressedContext | None) -> bool:
        """Take the memory for a request that is about to start. False leaves it waiting."""
        return True

    def _known(self, request: Request) -> CompressedContext | None:
        if not callable(request.context):
            return request.context
        started = {one.key: one.context for one in self.running if not callable(one.context)} | self._latest
        return started.get(request.key)

    def _start(self, requests: Sequence[Request]) -> list[None]:
        [request] = requests
        if callable(request.context):
            request.context = self._latest[request.key] = request.context()
        request.compression = request.context.compression
        if request.options is not None:
            request.row = self.new_row(request.context, request.prompt, request.options, request.ceiling)
        return [None]

    @torch.inference_mode()
    def _finish(self, requests: Sequence[Request]) -> list[None]:
        [request] = requests
        assert request.finish is not None
        request.finish(request.row, self.batch)
        return [None]

    def _call_model(self, requests: Sequence[Request]) -> None:
        # A failed step spoils the rows that cannot repeat it, so rows share one only if they share the model call.
        groups: dict[Hashable, list[Request]] = {}
        for request in filter(goes_on, requests):
            context = request.row.context
            groups.setdefault(
                context.decode_press is None if self.batch.of(context).shares_calls else request, []
            ).append(request)
        for plain, group in groups.items():
            repeatable = plain is True and not any(request.row.options.logits_processor for request in group)
            for outcomes in self.batcher.run(self._step, group, repeatable):
                for request, error in outcomes:
                    request.error = error
                    if request.context is not request.row.context:  # it has folded, and shares no more
                        request.context, request.key = request.row.context, object()

    @torch.inference_mode()
    def _step(self, requests: Sequence[Request]) -> list[None]:
        rows = [request.row for request in requests]
        logits = self.batch.step([row.feed(self.batch) for row in rows])
        for row, chosen in zip(rows, choose(rows, logits), strict=True):
            row.receive(self.batch, chosen)
        return [None] * len(rows)


def goes_on(request: Request) -> bool:
    return request.row is not None and request.row.running and request.error is None and not request.cancelled
