"""What the batch is given for one model call."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..backends.reference.selecting import Selection
from ..kv.context import CompressedContext
from ..kv.state import State
from ..model.runner import Runner


@dataclass(eq=False)
class Waking:
    """A decode-time press acts after a call, which takes the sequence's tail and the call's tokens into its entries."""

    tail: Sequence[int]
    """The ids of the tail."""
    n_again: int
    """How many of its last tokens run again in this call, for their queries."""
    calls: tuple[int, ...]
    """See `Layer.calls`."""
    states: Sequence[dict[str, Any]]
    """The press's, for each layer."""
    result: CompressedContext | None = None
    """The batch leaves the sequence's new context here."""


@dataclass(frozen=True, eq=False)
class StepInput:
    """One sequence's share of a step."""

    sequence: Hashable
    """The same object for as long as the sequence lives."""
    context: CompressedContext
    start: int
    """How many tokens of the sequence's own come before these. Any it was fed beyond that were rejected drafts."""
    tokens: Sequence[int]
    n_logits: int
    """Logits are wanted after this many of the last tokens."""
    seed: int | None = None
    room: int | None = None
    """Under a ceiling, the most tokens that the sequence's tail may be given memory for."""
    waking: Waking | None = None
    state: State | None = None
    """On a hybrid model, the `new_state` of its last step. The first needs none: it starts from the context's."""
    new_state: dict[int, Any] = field(default_factory=dict)
    """The batch puts here the state that these tokens leave. It changes no other, so a step can be repeated."""
    selection: Selection | None = None

    @property
    def positions(self) -> range:
        first = self.context.next_position + self.start
        return range(first, first + len(self.tokens))

    def state_at(self, n_tail: int) -> State:
        """After so many tokens of the sequence's own. A state cannot go back, so only two are at hand."""
        if not n_tail or not self.context.state:
            return self.context.state
        assert self.state is not None and n_tail == self.start
        return self.state

    def rope_length(self, runner: Runner) -> int:
        """That of the sequence's own length, as in Transformers' cached decoding, and never below its context's."""
        return max(self.context.rope_length, runner.rope_lengths.at(self.positions.stop))


Calls = Iterator[tuple[list[StepInput], Tensor]]
"""Model calls: each one's logits, and for each row of them the input that it belongs to."""
