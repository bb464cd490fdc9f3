"""What the store has of a prompt's context, and what it keeps of a conversation."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...engine.batch import Batch
from ...engine.sequence import SequenceState
from ...frontend.conversation import TAIL_TOKENS, Conversation, Turn, n_held
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ..storage.memory import Need
from ..storage.named import Named
from ..storage.store import Key, Store
from .footprint import Footprint

BLOCK = 16
"""A stored context is cut only at a multiple of so many tokens, and only to gain as many.

The count of cached tokens would otherwise let a client guess another's text one token at a time.
"""
TOO_LARGE = "the context ({} bytes) is too large to keep, so the next request reads it again: see --cache-mib"


@dataclass(frozen=True, eq=False)
class Reuse:
    """For one prompt."""

    store: Store
    family: str
    conversation: Conversation
    turn: Turn
    grows: bool
    """Whether a context of this press and model can take more tokens."""
    footprint: Footprint
    named: Named | None = None
    """The context that holds the first tokens, if the request names one."""

    @cached_property
    def ids(self) -> Sequence[int]:
        return self.turn.ids[: self.turn.n_context]

    @cached_property
    def key(self) -> Key:
        return Key.of(self.family, self.ids, "turn")

    def into_question(self) -> "Reuse":
        """With no press a question is read as a context is, so what is stored of a long one joins the context."""
        turn = self.turn
        end = len(turn.ids) - TAIL_TOKENS
        if (
            self.conversation.config != CompressionConfig()
            or turn.prefix
            or turn.merged
            or not turn.asked
            or end < turn.n_context + BLOCK
        ):
            return self
        common = self._common(turn.ids[:end], turn.n_context)
        return replace(self, turn=replace(turn, n_context=common[1])) if common else self

    def n_stored(self) -> int:
        return next(
            (count for _, count in self._bases(self._planned)), self.named.outline.n_tokens if self.named else 0
        )

    def need(self) -> Need:
        """The memory that `make` would take now."""
        need, n_base, nbytes = Need(), 0, 0
        if bases := self._bases(self._planned):
            (key, n_base), base = bases[0], self.store.peek(bases[0][0])
            nbytes = base.nbytes if base else self.store.file_bytes(str(key))
            need = Need.of(base) if base else Need(nbytes)
            need += Need(self.footprint.context(n_base) if n_base < key.n_tokens else 0)
        elif self.named is not None:
            need, n_base, nbytes = self.named.need(), self.named.outline.n_tokens, self.named.nbytes
        base = next((one for one in need.contexts if one.n_tokens == n_base), None)
        copies = bool(self.store.engine.runner.after_images(self.ids[n_base:]))
        made, work, shared = 0, 0, 0 if copies else self.footprint.shared(base, len(self.ids) - n_base)
        for end in self._ends():
            if n_base < end or (not bases and self.conversation.config != CompressionConfig() and n_base == end):
                work = max(work, made + self.footprint.reading(end, n_base, nbytes) - shared)
                n_base, nbytes = end, self.footprint.context(end, n_base, nbytes)
                made += nbytes - shared
        return need + Need(work + (self.footprint.context(self.turn.n_kept) if self.turn.merged else 0))

    def make(self, maker: Hashable) -> tuple[CompressedContext, int, list[str]]:
        """The context, how many of its tokens were not read again, and what the client should know."""
        keys, notes, turn = self.store.prefixes(self.family, self.ids), [], self.turn
        bases = self._bases(self._common(self.ids, keys[0].n_tokens if keys else 0))
        context = next(filter(None, (self._load(key, count, maker) for key, count in bases)), None)
        start = context or (self.named.open(maker) if self.named else None)
        n_cached = 0 if start is None else n_held(start, self.ids)
        if self.conversation.config == CompressionConfig():
            context = start  # and otherwise a named context is pressed again first
        for end in self._ends():
            if end >= n_cached and (context is None or not context.n_tokens == end == n_held(context, self.ids)):
                context = self.conversation.read(context or start, turn, end)
                first = turn.is_first or not keys or (self.named is not None and end <= self.named.outline.n_tokens)
                if end and not self.store.put(
                    Key.of(self.family, self.ids[:end], "document" if first else "turn"), context, maker
                ):
                    notes = [TOO_LARGE.format(context.nbytes)]
        # The state before the latest turn stays, for a client that edits that turn or asks for another answer. Through
        # a round of tools, so does that before the user's turn: a template may rewrite the round once it is over.
        past = [key for key in keys if key.kind == "turn" and key.n_tokens < turn.n_history and not notes]
        past = past[:-1] if turn.asked and turn.asked[-1]["role"] == "tool" else past
        for key in keys:
            (self.store.drop if key in past else self.store.touch)(key)
        assert context is not None
        return self.conversation.before_question(context, turn), min(n_cached, turn.n_kept), notes

    def keep_turn(
        self,
        maker: Hashable,
        claim: Callable[[], bool],
        before: CompressedContext,
        sequence: SequenceState,
        batch: Batch,
        reply: Mapping[str, Any],
    ) -> None:
        """Store the context of the next turn. Most of its new tokens are in the sequence's tail."""
        conversation, turn = self.conversation, self.turn
        ids = conversation.following(turn, reply).token_ids
        key, rewritten = Key.of(self.family, ids, "turn"), n_held(before, ids) < turn.n_context
        if rewritten and not self._can_cut(before.n_tokens):
            return  # the next request reads on from an earlier context
        if turn.is_first and not rewritten and conversation.stays_whole(turn, before.n_tokens, len(ids)):
            return  # many questions are asked once, so a document is not pressed again until a second one follows
        if key not in self.store.prefixes(self.family, ids) and claim():
            self.store.put(key, conversation.after(before, ids, sequence.cache, batch), maker)

    @cached_property
    def _planned(self) -> tuple[Key, int] | None:
        """For the estimates, which are asked for often."""
        return self._common(self.ids, next((count for _, count in self._bases(None)), 0))

    def _bases(self, common: tuple[Key, int] | None) -> list[tuple[Key, int]]:
        """The stored contexts to grow from, the best first, each with the number of its tokens that serve."""
        keys = self.store.prefixes(self.family, self.ids)
        whole = [(key, key.n_tokens) for key in keys if self.grows or key.n_tokens == len(self.ids)]
        return sorted([*whole, *filter(None, [common])], key=lambda base: -base[1])

    def _common(self, ids: Sequence[int], n_known: int) -> tuple[Key, int] | None:
        """A stored context that begins as these ids do, well past `n_known`, if its end can be cut off with no loss."""
        n_known = max(n_known, self.named.outline.n_tokens if self.named else 0)
        if not self.grows or len(ids) < n_known + BLOCK or not self.conversation.keeps_all(len(ids)):
            return None
        found = self.store.longest_common(self.family, ids, BLOCK)
        return found if found and found[1] >= n_known + BLOCK and self._can_cut(found[0].n_tokens) else None

    def _load(self, key: Key, count: int, maker: Hashable) -> CompressedContext | None:
        context = self.store.get(key, maker)
        if context is None or count == key.n_tokens:
            return context
        whole = context.n_entries >= context.compression["total_entries"]
        if not whole or self.store.engine.runner.after_images(context.token_ids) > count:
            return None
        return self.conversation.rewound(context, self.ids[:count])

    def _can_cut(self, n_tokens: int) -> bool:
        return self.store.engine.can_cut(self.conversation.config, self.conversation.reading, n_tokens)

    def _ends(self) -> list[int]:
        """The lengths at which a context is stored on the way."""
        stops = [self.turn.n_history, self.named.outline.n_tokens if self.named else 0] if self.grows else []
        return sorted({min(end, len(self.ids)) for end in stops if end} | {len(self.ids)})
