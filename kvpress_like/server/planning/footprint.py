"""How much memory a request will take, before any of it has run."""

from dataclasses import dataclass

from ...backends.tails import SMALLEST
from ...compress.ceiling import Ceiling, sized
from ...compress.options import PrefillOptions
from ...compress.peaks import peaks
from ...compress.pressing import backend_for
from ...engine.batch import PIECE_TOKENS
from ...engine.engine import Engine
from ...engine.forcing import MOST_LOGITS
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ...kv.segments import MOST_SEGMENTS, SMALL
from ...model.activations import activation_bytes
from ...model.runner import Runner

FLOAT = 4  # bytes of a logit
INDEX = 24  # about the bytes that a token adds to an index for recall


@dataclass(frozen=True)
class Footprint:
    """In bytes. A base is the context that tokens are read onto."""

    runner: Runner
    config: CompressionConfig
    chunk_size: int | None

    @classmethod
    def of(cls, engine: Engine, config: CompressionConfig, reading: PrefillOptions) -> "Footprint":
        return cls(backend_for(engine.backend, config.method).runner, config, reading.chunk_size)

    def context(self, n_tokens: int, n_base: int = 0, base_bytes: int = 0) -> int:
        whole = base_bytes + self._entries(n_tokens - n_base)
        if self.config.max_cache_bytes is not None:
            return min(whole, Ceiling(self.runner, self.config).max_bytes)
        budget = self.config.final_budget(n_tokens)
        return whole if budget is None else min(whole, self._entries(budget))

    def reading(self, n_tokens: int, n_base: int = 0, base_bytes: int = 0) -> int:
        """The new context, and what the prefill and the press hold beside it and the base."""
        config, options = sized(self.runner, self.config, PrefillOptions(self.chunk_size), n_tokens)
        most = max(peaks(self.runner, config, n_tokens, n_tokens - n_base, options.chunk_size).values())
        return max(most, self.context(n_tokens, n_base, base_bytes))

    def sequence(self, n_question: int, n_logits: int, n_new: int) -> int:
        """An answer's own entries in its next step, with those of the smaller tail that it moves from."""
        capacity = max(SMALLEST, 1 << (n_question + n_new + n_logits - 1).bit_length())
        tail = capacity * self.runner.token_bytes
        if self.config.max_cache_bytes is not None:
            tail = min(tail, Ceiling(self.runner, self.config).max_bytes)
        n_read = n_logits if n_new else min(n_question, PIECE_TOKENS)
        step = activation_bytes(self.runner, n_read) + 3 * n_logits * self.runner.config.vocab_size * FLOAT
        return tail * 3 // 2 + 2 * self.runner.state_bytes + step

    def compacting(self, n_context: int, n_more: int) -> int:
        """A sequence's own context, and the making of it."""
        if self.config.max_cache_bytes is not None:
            n_more = min(n_more, Ceiling(self.runner, self.config).tokens(n_context))
        return self.reading(n_context + min(n_more, PIECE_TOKENS), n_context, self.context(n_context))

    def recalling(self, n_context: int, n_passages: int) -> int:
        """The passages of one answer, and the index that finds them."""
        if not n_passages:
            return 0
        return self._entries(n_passages) + activation_bytes(self.runner, n_passages) + INDEX * n_context

    def turn(self, context: CompressedContext, n_turn: int) -> int:
        """Storing a conversation's next context. A press then makes another of the whole."""
        n_tokens = context.n_tokens + n_turn
        grown = context.nbytes - self.shared(context, n_turn) + self._entries(n_turn)
        return grown + (self.reading(n_tokens, context.n_tokens, context.nbytes) if self.config.press else 0)

    def shared(self, base: CompressedContext | None, n_new: int) -> int:
        """What the context with so many tokens more takes over with no copy: the segments that are not merged."""
        if base is None or self.config.press is not None:
            return 0
        segments = base.layers.segments
        lengths = [*(segment.length for segment in segments), n_new]
        merged = (at for at in range(1, len(segments)) if lengths[at] <= max(SMALL, sum(lengths[at + 1 :])))
        return sum(segment.nbytes for segment in segments[: min(next(merged, len(segments)), MOST_SEGMENTS - 1)])

    def scoring(self, n_tokens: int) -> int:
        """A prompt's own log-probabilities."""
        return self.sequence(n_tokens, min(n_tokens, MOST_LOGITS), 0)

    def _entries(self, n_tokens: int) -> int:
        specs = (self.runner.specs[i] for i in self.runner.holding)
        return self.runner.state_bytes + sum(min(n_tokens, s.window or n_tokens) * s.token_bytes for s in specs)
