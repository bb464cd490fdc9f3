"""Making a prompt's context from the longest stored prefix, and choosing what to keep of a conversation."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..compress.options import PrefillOptions, Variant, final_budget
from ..engine.batch import Batch
from ..engine.sequence import SequenceState
from ..frontend.source import Source
from ..inputs.prompts import ContextPrompt
from ..kv.context import CompressedContext
from .footprint import Footprint
from .memory import Need
from .named import Named
from .prompting import Following
from .store import Key, Store

SLACK = 1.125  # how far a conversation may outgrow its ratio or budget before it is pressed again
LONG_TURN = 128  # tokens of a first turn that are worth a copy of the document, unless that has 8 times as many
TOO_LARGE = "the context ({} bytes) is too large to keep, so the next request reads it again: see --cache-mib"


@dataclass(frozen=True, eq=False)
class Recall:
    """The context that one prompt needs."""

    store: Store
    family: str
    ids: Sequence[int]
    n_opening: int
    n_document: int
    """How many of the first tokens other conversations may share; 0 if that is not known."""
    variant: Variant
    reading: PrefillOptions
    grows: bool
    """Whether a context of this press and model can take more tokens."""
    footprint: Footprint
    named: Named | None = None
    """The context that holds the first tokens, if the request names one."""

    @cached_property
    def key(self) -> Key:
        return Key.of(self.family, self.ids, "turn")

    def n_stored(self) -> int:
        usable = self._usable(self.store.prefixes(self.family, self.ids))
        return usable[0].n_tokens if usable else self.named.outline.n_tokens if self.named else 0

    def need(self) -> Need:
        """The memory that `make` would take now."""
        need, n_base, nbytes = Need(), 0, 0
        if usable := self._usable(self.store.prefixes(self.family, self.ids)):
            n_base, base = usable[0].n_tokens, self.store.peek(usable[0])
            nbytes = base.nbytes if base else self.store.file_bytes(str(usable[0]))
            need = Need.of(base) if base else Need(nbytes)
        elif self.named is not None:
            need, n_base, nbytes = self.named.need(), self.named.outline.n_tokens, self.named.nbytes
        made = work = 0
        for end in self._ends(n_base):
            if n_base < end or (not usable and self.variant != Variant() and n_base == end):
                work = max(work, made + self.footprint.reading(end, n_base, nbytes))
                n_base, nbytes = end, self.footprint.context(end, n_base, nbytes)
                made += nbytes
        return need + Need(work)

    def make(self, maker: Hashable) -> tuple[CompressedContext, int, list[str]]:
        """The context, how many of its tokens were not read again, and what the client should know."""
        keys, notes = self.store.prefixes(self.family, self.ids), []
        context = next(filter(None, (self.store.get(key, maker) for key in self._usable(keys))), None)
        start = context or (self.named.open(maker) if self.named else None)
        n_cached = 0 if start is None else start.n_tokens
        if self.variant == Variant():
            context = start  # and otherwise a named context is pressed again first
        for end in self._ends(n_cached):
            if context is None or context.n_tokens < end:
                context = self._read(context or start, end)
                key = Key.of(self.family, self.ids[:end], "document" if end <= self._n_document(n_cached) else "turn")
                if end and not self.store.put(key, context, maker):
                    notes = [TOO_LARGE.format(context.nbytes)]
        # The state before the latest turn stays, for a client that edits that turn or asks for another answer.
        for key in keys:
            if key.kind == "turn" and key.n_tokens < len(self.ids) and not notes:
                self.store.drop(key)
            else:
                self.store.touch(key)
        assert context is not None
        return context, n_cached, notes

    def keep_turn(
        self,
        following: Following,
        maker: Hashable,
        claim: Callable[[], bool],
        before: CompressedContext,
        row: SequenceState,
        batch: Batch,
        reply: Mapping[str, Any],
    ) -> None:
        """Store the context of the next turn. Most of its new tokens are in the row's tail."""
        n_turn = len(row.prompt) + len(row.token_ids)
        if 0 < len(self.ids) <= self.n_document and n_turn < max(LONG_TURN, len(self.ids) // 8):
            return  # many questions about a document are asked once, and each would leave a copy of it
        ids = following(reply)
        key = Key.of(self.family, ids, "turn")
        if list(ids[: len(self.ids)]) != list(self.ids) or key in self.store.prefixes(self.family, ids) or not claim():
            return
        engine, grown = self.store.engine, row.cache.finish(batch, before, ids[len(self.ids) :])
        layers = engine.runner.entries_in(grown.layers)
        lengths = [length for i in engine.runner.pressed for length in layers[i].lengths]
        if (budget := final_budget(self.variant, len(ids))) is None or sum(lengths) > SLACK * budget * len(lengths):
            grown = engine.growth(self.variant, self.reading).after_turn(before, grown)
        self.store.put(key, grown, maker)

    def _usable(self, keys: Sequence[Key]) -> list[Key]:
        return [key for key in keys if self.grows or key.n_tokens == len(self.ids)]

    def _n_document(self, n_cached: int) -> int:
        return self.n_document or (0 if n_cached else len(self.ids))

    def _ends(self, n_cached: int) -> list[int]:
        """The lengths at which a context is stored on the way."""
        n_document = self._n_document(n_cached)
        return sorted({n_document if self.grows and n_document else len(self.ids), len(self.ids)})

    def _read(self, base: CompressedContext | None, end: int) -> CompressedContext:
        first = 0 if base is None else base.n_tokens
        prompt = ContextPrompt(self.ids[first:end], "", min(self.n_opening, end))
        reading = replace(self.reading, n_pinned=min(self.reading.n_pinned, end))
        return Source(prompt, self.variant, reading, base).make(self.store.engine)
