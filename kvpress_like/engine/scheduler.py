"""The one loop that reads contexts and decodes answers, for the pipeline, the harness and the server."""

import enum
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..kv.context import CompressedContext
from ..support.pausing import pausing
from .batch import SLICE_TOKENS, Batch
from .cache import SequenceCeiling
from .oom_batching import Batcher
from .params import SamplingParams
from .queue import Queue
from .request import Request
from .sampling import choose
from .sequence import SequenceState
from .tasks import Task, Tasks, run_together


class Prefills(enum.Enum):
    """When a request whose context has yet to be read may start. Short contexts start together, and count as one."""

    AT_ONCE = enum.auto()
    ONE_A_STEP = enum.auto()
    """And long work pauses for the decode steps, so that no running answer waits for it."""
    WHEN_IDLE = enum.auto()
    """So that one new context is held at a time."""


class AbandonedError(Exception):
    """Nobody waits for this work any more."""


class Scheduler:
    """It is for one thread at a time. Its `queue` is for any.

    Long work is a task: a prefill with its press, a long question, a compaction or a `finish`. Under `ONE_A_STEP` it
    yields to the loop at a `pause()`, and otherwise it runs to its end.
    """

    def __init__(
        self,
        batch: Batch,
        new_sequence: Callable[
            [CompressedContext, Sequence[int], SamplingParams, SequenceCeiling | None], SequenceState
        ],
        max_sequences: int,
        prefills: Prefills = Prefills.AT_ONCE,
        make_room: Callable[[], bool] = bool,
        isolate: bool = False,
    ) -> None:
        """`make_room` is the `Batcher`'s. With `isolate` an error ends only the requests that cause it."""
        self.batch, self.new_sequence, self.max_sequences, self.prefills = batch, new_sequence, max_sequences, prefills
        self.batcher = Batcher(max_sequences, isolate, make_room)
        self.queue = Queue()
        self.tasks = Tasks(batch.runner.device, self.queue.seats)
        self.running: list[Request] = []
        """Those that decode. One that is in a task is not among them meanwhile."""
        self._ended: list[Request] = []
        self._put_off = False

    @property
    def n_sequences(self) -> int:
        """The requests that have been admitted and not yet released."""
        return self.queue.seats.total()

    def submit(self, requests: Iterable[Request]) -> None:
        self.queue.submit(requests)

    def run(self) -> Iterator[list[Request]]:
        """The decode loop. Yields after each check, with the requests that it has ended."""
        try:
            while self.n_sequences or self.queue.waiting:
                ended = self.check()
                self._retire_ended()
                yield ended
                ended.clear()  # their contexts go before the next is read
                self.advance()
        finally:
            self.close()

    def check(self) -> list[Request]:
        """Begins each iteration: checks the new tokens for EOS and other stops. Gives the requests that have ended."""
        for request in self.running:
            if request.goes_on:
                request.sequence.check()
        if ended := [request for request in self.running if not request.goes_on]:
            self.running[:] = [request for request in self.running if request not in ended]
            self._ended += ended
        return ended

    def advance(self) -> None:
        """The rest of an iteration: a slice of long work, new requests, and one decode step."""
        # Nothing new begins as a task ends, so that its sequences get their step and the task beneath its slice.
        if not self.tasks.resume():
            self._retire_ended()
            self._begin_long_steps()
            self._admit()
        ready = [request for request in self._ready() if self._long_step(request) is None]
        # An owner's only answer gets its first token ahead of the others' step, which is never put off twice.
        first = [
            request for request in ready if self.queue.seats[request.owner] == 1 and not request.sequence.model_calls
        ]
        self._put_off = 0 < len(first) < len(ready) and not self._put_off
        if self._put_off:
            return self._call_model(first)
        began = time.perf_counter()
        self._call_model(ready)
        self.tasks.step_seconds = time.perf_counter() - began

    def finish(self, requests: Sequence[Request]) -> list[SequenceState]:
        """Run the requests to their end, and give their sequences."""
        self.submit(requests)
        deque(self.run(), maxlen=0)
        return [request.sequence for request in requests]

    def close(self) -> None:
        """Give up the paused tasks."""
        self.tasks.close()

    def _begin(
        self, work: Callable[[list[Request]], None], requests: list[Request], size: float, exclusive: bool
    ) -> None:
        def run(task: Task) -> None:
            pauses = self.prefills is Prefills.ONE_A_STEP
            with pausing(partial(self._pause, task, requests, exclusive) if pauses else None):
                work(requests)

        self.tasks.begin(run, requests[0].owner, size)

    def _pause(self, task: Task, requests: Sequence[Request], exclusive: bool) -> None:
        unread = {request.key for request in requests if callable(request.context)}
        if all(request.cancelled for request in requests) and not self.queue.wants(unread):
            raise AbandonedError
        wanted = not exclusive and (self.running or self.queue.waiting or self._ended or len(self.tasks) > 1)
        if wanted and (self.queue.is_urgent or self.tasks.is_due):
            task.suspend()

    def _ready(self) -> list[Request]:
        """The requests whose sequences await a step and have the memory for it."""
        return [request for request in self.running if request.awaits_step and request.grow()]

    def _admit(self) -> None:
        if stalled := [request for request in self.running if request.awaits_step and not request.grow()]:
            if len(stalled) == self.n_sequences:  # none will end and leave room, so the longest answer goes on alone
                max(stalled, key=lambda request: len(request.sequence.token_ids)).grow(force=True)
            return
        if self.n_sequences < self.batcher.size:  # memory was short, and sequences have left since
            self.batcher.size = self.max_sequences
        if not self.queue.waiting:
            self.queue.latest.clear()
        may_read = self.prefills is not Prefills.WHEN_IDLE or not self.n_sequences
        while self.queue.waiting and (
            group := self.queue.take(self.batcher.size - self.n_sequences, may_read, self.tasks.may_begin, self.running)
        ):
            self._begin(self._start, group, min(request.size for request in group), group[0].exclusive)
            may_read = self.prefills is Prefills.AT_ONCE

    def _start(self, unstarted: list[Request]) -> None:
        """Read their contexts. If that fails, those that have not started yet try again in halves."""

        def start(request: Request) -> None:
            if callable(request.context):
                request.context = self.queue.latest[request.key] = request.context()
            request.compression = request.context.compression
            if request.params is not None:
                request.sequence = self.new_sequence(request.context, request.prompt, request.params, request.ceiling)
            request.started(request.context)
            leave(request, None)

        def leave(request: Request, error: Exception | None) -> None:
            unstarted.remove(request)
            request.error, self.queue.freed = error, True
            self.running.append(request)

        def start_all(requests: Sequence[Request]) -> list[None]:
            run_together([partial(start, one) for one in requests if one in unstarted], self.batch.runner.device)
            return [None] * len(requests)

        for outcomes in self.batcher.run(start_all, list(unstarted)):
            for request, error in outcomes:
                if error is not None:
                    leave(request, error)

    def _retire_ended(self) -> None:
        for request in list(self._ended):
            finishes = request.finish is not None and request.error is None and not request.cancelled
            if finishes and not self.tasks.may_begin(request.owner, 0):
                continue
            self._ended.remove(request)
            if finishes:
                self._begin(self._finish, [request], 0, False)
            else:
                self._release(request)

    def _finish(self, requests: list[Request]) -> None:
        [request] = requests

        @torch.inference_mode()
        def finish(_: Any) -> list[None]:
            assert request.finish is not None
            request.finish(request.sequence, self.batch)
            return [None]

        [[(_, request.error)]] = self.batcher.run(finish, requests, repeatable=False)
        self._release(request)

    def _release(self, request: Request) -> None:
        self.batch.release(request.sequence and request.sequence.cache)
        request.release()
        self.queue.seats[request.owner] -= 1
        self.queue.freed = True
        if request.error is None:
            return
        # The error's frames hold the request, so that only a garbage collection would free its context.
        traceback.clear_frames(request.error.__traceback__)
        if not self.batcher.isolate:
            try:
                raise request.error
            finally:
                request.error = None

    def _long_step(self, request: Request) -> int | None:
        """The size of a sequence's next step, if that is to be a task: a long question, or a compaction."""
        if self.prefills is not Prefills.ONE_A_STEP:
            return None
        cache = request.sequence.cache
        return cache.n_unread if cache.n_unread > SLICE_TOKENS else 0 if cache.is_full else None

    def _begin_long_steps(self) -> None:
        def step(requests: list[Request]) -> None:
            self._call_model(requests)
            self.running += requests

        for request in self._ready():
            if (size := self._long_step(request)) is not None and self.tasks.may_begin(request.owner, size):
                self.running.remove(request)
                self._begin(step, [request], size, not self.batch.of(request.sequence.context).shares_calls)

    def _call_model(self, requests: Sequence[Request]) -> None:
        # A failed step spoils the sequences that cannot repeat it, so they share one only if they share the model call.
        groups: dict[Hashable, list[Request]] = {}
        for request in (request for request in requests if request.goes_on):
            context = request.sequence.context
            kind = context.decode_press is None if self.batch.of(context).shares_calls else request
            groups.setdefault(kind, []).append(request)
        for plain, group in groups.items():
            repeatable = plain is True and not any(request.sequence.params.logits_processor for request in group)
            for outcomes in self.batcher.run(self._step, group, repeatable):
                for request, error in outcomes:
                    request.error = error
                    if request.context is not request.sequence.context:  # it has been compacted, and shares no more
                        request.context, request.key = request.sequence.context, object()

    @torch.inference_mode()
    def _step(self, requests: Sequence[Request]) -> list[None]:
        sequences = [request.sequence for request in requests]
        logits = self.batch.step([sequence.feed(self.batch) for sequence in sequences])
        for sequence, chosen in zip(sequences, choose(sequences, logits), strict=True):
            sequence.receive(self.batch, chosen)
        return [None] * len(sequences)
