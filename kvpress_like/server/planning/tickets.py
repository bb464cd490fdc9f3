"""What the worker is given."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...engine.batch import Batch
from ...engine.cache import SequenceCeiling
from ...engine.params import SamplingParams
from ...engine.sequence import SequenceState
from ...kv.context import CompressedContext
from ..errors import ApiError
from ..protocols.pieces import Piece, ReplyForm, Token
from ..storage.memory import Need
from ..storage.named import Named


@dataclass(frozen=True)
class Scored:
    """A prompt whose own log-probabilities are wanted."""

    ids: Sequence[int]
    after: CompressedContext | None
    """The named context that it follows, once the request has started."""
    n_added: int
    """Its first token is left out if the server has added it."""


@dataclass(frozen=True)
class Demand:
    """The memory of one answer."""

    context: Callable[[], Need]
    """To get its context, from what is stored at that moment."""
    sequence: Callable[[int], int] = lambda n_new: 0
    """Beside its context, once it has so many tokens."""
    compacts: int = 0
    """For a sequence that makes contexts of its own: by compaction, or with the passages that it recalls."""
    start: int = 0
    """Beside those, until its sequence first runs."""
    turn: Callable[[CompressedContext, int], int] = lambda context, n_tokens: 0
    """To store its context with a turn of so many tokens."""


@dataclass(frozen=True)
class Plan:
    """One answer to make, checked and in token ids."""

    context: Callable[[Hashable], tuple[CompressedContext, int, Sequence[str]]]
    """Gives it, how many of its tokens were stored, and warnings. It takes the holder of the claim on memory."""
    demand: Demand
    key: Hashable
    """Equal for plans that one compressed context serves."""
    n_context: int
    size: int
    """See `Request`, as for `exclusive`."""
    exclusive: bool
    question: Sequence[int] = ()
    params: SamplingParams | None = None
    """None asks for the context alone."""
    form: ReplyForm = field(default_factory=ReplyForm)
    ceiling: SequenceCeiling | None = None
    scored: Scored | None = None
    named: Named | None = None
    keep_turn: (
        Callable[[Hashable, Callable[[], bool], CompressedContext, SequenceState, Batch, Mapping[str, Any]], None]
        | None
    ) = None
    """Stores the conversation with its reply, for the next turn, if its holder can claim the memory."""


@dataclass(eq=False)
class Ticket:
    plan: Plan
    notify: Callable[[Piece | ApiError], Any]
    """Called on the worker's thread. Nothing follows an ending or an error."""
    tag: str
    """Its owner's."""
    index: int = 0
    streamed: bool = False
    announced: bool = False
    context: CompressedContext | None = None
    """The one that it began with, if that is needed later."""
    held: Need = field(default_factory=Need)
    """Its claim on memory while its sequence runs."""
    n_cached: int = 0
    warnings: Sequence[str] = ()
    echoed: Sequence[Token] = ()
    reply: Any = None
    submitted_ns: int = 0
    answered_ns: int = 0
    """When the first token came."""
