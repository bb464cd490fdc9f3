"""What one sequence attends to, a context and a tail, and when the tail is compacted into a new context."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..backends.reference.selecting import Selection
from ..compress.ceiling import Ceiling
from ..compress.compaction import compacted, within
from ..compress.compressor import Compressor
from ..compress.contexts import entries_of, holding, n_shared
from ..compress.method import Step
from ..compress.pressing import may_sleep, n_queries
from ..compress.recall.recalled import NOTHING, Recalled
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..kv.selector import Selector
from ..kv.state import State
from .batch import Batch
from .step import StepInput, Waking


@dataclass(frozen=True)
class SequenceCeiling:
    """How a sequence keeps to `max_cache_bytes`."""

    compressor: Compressor
    whole_turn: bool = False
    """Whether the context gives way to the answer as it does to the question, as a chat's history does."""

    @property
    def sizes(self) -> Ceiling:
        assert self.compressor.ceiling is not None
        return self.compressor.ceiling


class SequenceCache:
    """A call is `make_room`, `feed`, the batch's step, and `advance`. Only `advance` cannot be repeated.

    The batch knows the sequence by this object.
    """

    def __init__(
        self,
        context: CompressedContext,
        prompt: Sequence[int],
        seed: int | None = None,
        ceiling: SequenceCeiling | None = None,
        recalled: Recalled = NOTHING,
        selector: Selector | None = None,
    ) -> None:
        self._selection = None if selector is None else Selection(selector, context)
        self.read_bytes = 0.0
        """What the last token of the latest model call has read."""
        self.seed, self.ceiling = seed, ceiling and replace(ceiling, compressor=ceiling.compressor.on(context))
        self.recalled, self.prompt = recalled, recalled.before(prompt)
        self._n_prompt = context.n_tokens + len(self.prompt)
        self.nbytes = self.peak_bytes = context.nbytes
        self._begin(context, self.prompt, recalled)

    def _begin(self, context: CompressedContext, ids: Sequence[int], recalled: Recalled = NOTHING) -> None:
        self._recalled, self._n_quoted = recalled, len(recalled.quote)
        self._began, self._calls = context.n_tokens, list[int]()
        self._states: list[dict[str, Any]] = [{} for _ in context.layers]
        self._waking: Waking | None = None
        self._hold(context, ids)

    def _hold(self, context: CompressedContext, ids: Sequence[int]) -> None:
        self.context, self.ids, self.n_tail = context, list(ids), 0
        """`ids` follow the context, and the first `n_tail` of them have their entries in the tail."""
        self._state: State | None = None
        """What the tail has left in the mixers of a hybrid model."""
        self._new_state: dict[int, Any] = {}
        self._seen = None if self._recalled.n_in_place else context
        """The context with the passages that are read in place, once they have been."""
        self._n_quoted *= context.n_tokens == self._began  # they have their own share of a ceiling, until compacted
        self._room = sys.maxsize if self.ceiling is None else self._n_quoted + self._free(self.ceiling)

    def _free(self, ceiling: SequenceCeiling) -> int:
        """An answer also gets what the passages leave of their share, unless it has to fit a history or positions."""
        room, config = ceiling.sizes.room(self.context), ceiling.sizes.config
        if room <= 0 or ceiling.whole_turn or config.needs & Needs.NEW_POSITIONS:
            return room
        return room + max(0, config.reserved - self._recalled.n_in_place - self._n_quoted)

    @property
    def n_unread(self) -> int:
        """The tokens of its next model calls."""
        return len(self.ids) - self.n_tail + (self._recalled.n_in_place if self._seen is None else 0)

    @property
    def is_full(self) -> bool:
        """Whether it must be compacted before it reads on."""
        return len(self.ids) > self._room

    def make_room(self, batch: Batch, ahead: int = 0) -> int:
        """Compact until the tokens not yet read fit the tail. Gives the room after them.

        A turn that is to stay whole also makes room for `ahead` more, where it can.
        """
        while (ceiling := self.ceiling) is not None and len(self.ids) + ahead * ceiling.whole_turn > self._room:
            self._press_context(batch, ceiling, ahead * ceiling.whole_turn)
            if len(self.ids) <= self._room:
                break
            if self.n_tail < self._room:  # a long question goes through the tail piece by piece
                self._read(batch, self._room)
            grown = self.grown(batch)
            room = ceiling.sizes.tail(grown.n_tokens)
            self._go_on(batch, compacted(ceiling.compressor, grown, room, self._n_prompt, self.context), self.n_tail)
        return self._room - len(self.ids)

    def feed(self, batch: Batch, draft: Sequence[int] = (), n_logits: int = 1, stop: int | None = None) -> StepInput:
        """The tokens not yet read, up to `stop`, and then the draft."""
        self._seen = self._seen or self._recalled.onto(batch.runner, self.context)
        tokens = [*self.ids[self.n_tail : stop], *draft]
        self._waking, room = self._wakes(tokens), None if self.ceiling is None else self._room
        self._new_state = {}
        settings = self.seed, room, self._waking, self._state, self._new_state, self._selection
        return StepInput(self, self._seen, self.n_tail, tokens, n_logits, *settings)

    def advance(self, batch: Batch, tokens: Sequence[int]) -> None:
        """The call has run, and these tokens come next. All but the last were in its draft."""
        self.ids += tokens
        self._filled(batch, len(self.ids) - 1)

    def grown(self, batch: Batch) -> CompressedContext:
        """The context and the tail as one context, with nothing evicted."""
        context, batch = self.context, batch.of(self.context)
        ids, shared = (*context.token_ids, *self.ids[: self.n_tail]), context.layers.segments
        layers = entries_of(batch.runner, context, batch.tail(self, self.n_tail), added=True)
        return holding(batch.runner, context, ids, layers, shared=shared, state=self._state or context.state)

    def finish(self, batch: Batch, origin: CompressedContext, ids: Sequence[int]) -> CompressedContext:
        """`origin` followed by these ids. What the sequence has read serves as far as it agrees with them."""
        taken = self.context.token_ids[self._began :]
        shared = n_shared([*taken, *self.ids[: self.n_tail]], ids) - len(taken)
        if origin.n_tokens != self._began or shared < (self.n_tail if self.context.state else 0):
            batch.release(self)
            self._begin(origin, ids)
        else:
            self.ids, self.n_tail = list(ids[len(taken) :]), shared
        if self.n_tail < len(self.ids):
            self.make_room(batch)
            self._read(batch, len(self.ids))
        return self.grown(batch)

    def weighs(self, nbytes: int) -> None:
        self.nbytes, self.peak_bytes = nbytes, max(self.peak_bytes, nbytes)

    def _read(self, batch: Batch, stop: int) -> None:
        batch.step([self.feed(batch, stop=stop)])
        self._filled(batch, stop)

    def _filled(self, batch: Batch, n_tail: int) -> None:
        self._calls += [n_tail - self.n_tail] if self.context.decode_press is not None else []
        self.n_tail, self._state = n_tail, self._new_state
        held, selection = batch.of(self.context).nbytes(self, self._seen or self.context, n_tail), self._selection
        self.weighs(held + (selection.summary_bytes if selection else 0))
        self.read_bytes = self.nbytes - (selection.skipped_bytes if selection else 0)
        if self._waking is not None:
            context, self._calls, self._waking = self._waking.result, [], None
            assert context is not None
            self._go_on(batch, context if self.ceiling is None else within(self.ceiling.compressor, context), n_tail)

    def _go_on(self, batch: Batch, context: CompressedContext, n_compacted: int) -> None:
        """From a new context, with an empty tail."""
        batch.release(self)
        self._hold(context, self.ids[n_compacted:])
        self.weighs(context.nbytes)

    def _press_context(self, batch: Batch, ceiling: SequenceCeiling, ahead: int) -> None:
        """Let the context alone give way to a question or a turn that can stay whole, which is then read anew."""
        context = self.context
        usual, most = ceiling.sizes.tail(context.n_tokens), ceiling.sizes.longest_turn(context)
        n_own = len(self.ids) - self._n_quoted
        if context.n_tokens == self._began and n_own <= most and (ceiling.whole_turn or not self.n_tail):
            room = min(most, max(usual, n_own + ahead + usual // 2))
            if room + self._n_quoted > self._room:
                self._go_on(batch, compacted(ceiling.compressor, context, room), 0)

    def _wakes(self, tokens: Sequence[int]) -> Waking | None:
        """What the batch needs if the decode-time press acts after this call."""
        context, press = self.context, self.context.step_press
        if press is None:
            return None
        added, calls = self.n_tail + len(tokens), (*self._calls, len(tokens))
        lengths = (context.layers.mean_length([number]) + added for number in context.layers)
        steps = (Step(length, context.end + added, tokens, len(calls)) for length in lengths)
        if may_sleep(press) and not any(map(press.wakes, steps, self._states)):
            return None
        count = n_queries(press)
        n_again = self.n_tail if count is None else max(0, min(self.n_tail, count - len(tokens)))
        if n_again and context.state:  # a state cannot go back, so the whole tail runs again from the context's
            n_again = self.n_tail
        return Waking(self.ids[: self.n_tail], n_again, calls, self._states)
