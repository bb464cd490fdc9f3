"""Work that several presses of one prefill share, and the clock that prices it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass
class Clock:
    """Wall time. Given a device, it waits for that device first, so that queued work is counted."""

    device: torch.device | None = None
    computed: float = 0.0
    """Seconds spent computing shared values."""
    used: float = 0.0
    """Seconds that the shared values handed out had cost, each counted once a turn."""
    borrowed: float = 0.0
    """Seconds that known values had cost, where they went into another shared value, whose price they join."""
    turn: int = 0
    """Goes up with each piece of work that is timed."""
    busy: bool = False

    def now(self) -> float:
        if self.device is not None and self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


@dataclass
class Memo:
    clock: Clock = field(default_factory=Clock)
    values: dict[Hashable, tuple[Any, float]] = field(default_factory=dict)
    turns: dict[Hashable, int] = field(default_factory=dict)
    """The turn in which each value was last counted."""
    shared: bool = False
    """Whether more than one press will ask, so that a large value is worth keeping."""

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The value under `key`, computed on first request. Callers must not change it in place."""
        clock, nested = self.clock, self.clock.busy
        counted, self.turns[key] = self.turns.get(key) == clock.turn, clock.turn
        if key not in self.values:
            began, borrowed, clock.busy = clock.now(), clock.borrowed, True
            try:
                value = compute()
            finally:
                clock.busy = nested
            seconds = clock.now() - began
            self.values[key] = value, seconds + clock.borrowed - borrowed
            clock.computed += 0 if nested else seconds
        elif nested and not counted:
            clock.borrowed += self.values[key][1]
        if not nested and not counted:
            clock.used += self.values[key][1]
        return self.values[key][0]
