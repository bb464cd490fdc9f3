"""Points at which long work on a model lets its thread do something else, and then goes on with the same result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar

_meanwhile: ContextVar[Callable[[], None] | None] = ContextVar("kvpress_like_meanwhile", default=None)


@contextmanager
def pausing(meanwhile: Callable[[], None]) -> Iterator[None]:
    """Call `meanwhile` at each `pause` of the block. It may use the model, or raise to end the work."""
    token = _meanwhile.set(meanwhile)
    try:
        yield
    finally:
        _meanwhile.reset(token)


def may_pause() -> bool:
    return _meanwhile.get() is not None


def pause() -> None:
    if (meanwhile := _meanwhile.get()) is not None:
        Context().run(meanwhile)  # so that it sees nothing of the forward call that it interrupts
