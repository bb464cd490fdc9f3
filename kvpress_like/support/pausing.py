"""Points at which long work on a model lets its thread do something else, and then goes on with the same result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_at_pause: ContextVar[Callable[[], None] | None] = ContextVar("kvpress_like_at_pause", default=None)


@contextmanager
def pausing(at_pause: Callable[[], None] | None) -> Iterator[None]:
    """Call `at_pause` at each `pause` of the block. It may suspend the work's task, or raise to end the work."""
    token = _at_pause.set(at_pause)
    try:
        yield
    finally:
        _at_pause.reset(token)


def may_pause() -> bool:
    return _at_pause.get() is not None


def pause() -> None:
    if (at_pause := _at_pause.get()) is not None:
        at_pause()
