"""Long work as a coroutine, which can stop in the middle of a forward call."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from ..model.runner import Runner, own_settings
from ..model.sharing import TokenRun, offer_to_share
from ..support.memo import Clock

# Between two decode steps, a task runs for as long as this many of them take, and so has most of the time.
SLICE_STEPS = 3
LONGEST_SLICE = 0.3  # seconds


class _Closed(BaseException):
    """Unwinds a task. A GreenletExit would end only the innermost of several."""


class Task:
    """It has a stack and context variables of its own. Only the thread that made it may resume it."""

    def __init__(self, work: Callable[["Task"], None], device: torch.device) -> None:
        self.device = device
        self._root = self._next = greenlet(work)
        self._root.gr_context = copy_context()

    @property
    def done(self) -> bool:
        return self._root.dead

    def resume(self, value: Any = None) -> Any:
        """Run until it ends, raises or suspends. Gives what it has suspended with, and hands it `value` in return."""
        return self._switch(value if self._root else self)

    def suspend(self, value: Any = None) -> Any:
        """From inside the work, which may be in a task of its own at that point."""
        return self._switch(value)

    def close(self) -> None:
        """Unwind it, if it is suspended. No garbage collection would."""
        if self._root:
            with suppress(_Closed), torch.inference_mode(False):
                self._next.throw(_Closed)

    def _switch(self, value: Any) -> Any:
        other, self._next = self._next, getcurrent()
        # PyTorch's modes belong to the thread. Leaving this block puts back ours, whatever the other side has set.
        with torch.inference_mode(False), torch.no_grad(), own_settings(self.device):
            return other.switch(value)


@dataclass(eq=False)
class _Work:
    task: Task
    size: float
    owner: Hashable
    paused_at: float = 0.0


class Tasks:
    """The tasks that have begun and not ended, and whose turn it is.

    A new task passes its owner's paused ones only if it has less than half their size, and the one beneath gets a
    slice when it ends. So short requests pass a long one, and none is held up for ever. Owners take turns, the more
    often the fewer `seats` they have.
    """

    def __init__(self, device: torch.device, seats: Mapping[Hashable, int]) -> None:
        self.device, self.seats, self.step_seconds = device, seats, 0.0
        self._works: list[_Work] = []
        self._due = 0.0

    def __len__(self) -> int:
        return len(self._works)

    @property
    def is_due(self) -> bool:
        """Whether the running task has used up its slice. It waits for the work that a GPU has queued."""
        return Clock(self.device).now() >= self._due

    def may_begin(self, owner: Hashable, size: float) -> bool:
        return all(2 * size < work.size for work in self._works if work.owner == owner)

    def begin(self, run: Callable[[Task], None], owner: Hashable, size: float) -> None:
        self._works.append(_Work(Task(run, self.device), size, owner))
        self._resume(self._works[-1])

    def resume(self) -> bool:
        """Give the next task a slice, if there is one. Whether it has ended."""
        latest, now = {work.owner: work for work in self._works}, time.perf_counter()
        work = max(latest.values(), key=lambda work: (now - work.paused_at) / self.seats[work.owner], default=None)
        return work is not None and self._resume(work)

    def close(self) -> None:
        while self._works:
            self._works.pop().task.close()

    def _resume(self, work: _Work) -> bool:
        self._due = time.perf_counter() + min(LONGEST_SLICE, SLICE_STEPS * self.step_seconds)
        work.task.resume()
        work.paused_at = time.perf_counter()
        if work.task.done:
            self._works.remove(work)
        return work.task.done


def run_together(works: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Run each work as far as its first text, read those in one model call, and then run each to its end.

    An error ends all that have not ended yet.
    """
    if len(works) == 1:
        return works[0]()
    calls: dict[Any, tuple[Runner, dict[Task, TokenRun]]] = {}
    with ExitStack() as stack:
        for work in works:
            stack.callback((task := Task(partial(_offering, work), device)).close)
            if (offer := task.resume()) is not None:
                runner, text = offer
                calls.setdefault(runner.shadow, (runner, {}))[1][task] = text
        for runner, texts in calls.values():
            for task, hidden in zip(texts, runner.read_together(list(texts.values())), strict=True):
                task.resume(hidden)


def _offering(work: Callable[[], None], task: Task) -> None:
    offer_to_share.set(lambda *offer: task.suspend(offer))
    try:
        work()
    finally:
        offer_to_share.set(None)  # or the task would hold itself
