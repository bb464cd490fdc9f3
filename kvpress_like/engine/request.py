"""What the scheduler is asked for."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..kv.context import CompressedContext
from .batch import Batch
from .cache import SequenceCeiling
from .params import SamplingParams
from .sequence import SequenceState


@dataclass(eq=False)
class Request:
    """One answer to make. The scheduler fills in the fields from `sequence` on. A server defines the methods."""

    context: CompressedContext | Callable[[], CompressedContext]
    """A function is called only when there is room for the sequence, and its result is freed after its last one."""
    prompt: Sequence[int]
    """The ids that follow the context."""
    params: SamplingParams | None
    """None asks for the context alone."""
    key: Hashable = None
    """Equal for requests whose functions give the same context, so that one call serves them."""
    ceiling: SequenceCeiling | None = None
    finish: Callable[[SequenceState, Batch], None] | None = None
    """Called once the sequence has ended by itself, while the batch still has its tail."""
    size: float = math.inf
    """About how many tokens it has to read before its answer begins."""
    exclusive: bool = False
    """Whether its context must be read with no other use of the model in between."""
    owner: Hashable = None
    """Whose it is, where several share the scheduler."""
    sequence: Any = None
    compression: Mapping[str, Any] | None = None
    """That of the context that it began with."""
    error: Exception | None = None
    reused: bool = False
    """Whether its context was there already."""
    cancelled: bool = False
    admitted_ns: int = 0

    def claim(self, known: CompressedContext | None, alone: bool) -> bool:
        """Take its memory if there is room, and always if it is alone. `known` is its context, if another has it."""
        return True

    def started(self, context: CompressedContext) -> None:
        """Before its sequence first runs."""

    def grow(self, force: bool = False) -> bool:
        """Take the memory for its sequence's next step if there is room, or by force."""
        return True

    def release(self) -> None:
        """It has left the scheduler."""

    @property
    def goes_on(self) -> bool:
        return self.sequence is not None and self.sequence.running and self.error is None and not self.cancelled

    @property
    def awaits_step(self) -> bool:
        """The check comes first, so that no token, not even the first, is followed by a call that it made needless."""
        return self.goes_on and not self.sequence.unchecked
