"""Long work as a coroutine, which can stop in the middle of a forward call."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from ..model.runner import Runner, own_settings
from ..model.sharing import Text, offer_to_share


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


def run_together(works: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Run each work as far as its first text, read those in one model call, and then run each to its end.

    An error ends all that have not ended yet.
    """
    if len(works) == 1:
        return works[0]()
    calls: dict[Any, tuple[Runner, dict[Task, Text]]] = {}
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
