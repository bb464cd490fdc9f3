"""The sequences that decode together, and the entries that each holds beside its context."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.reference import ReferenceBackend
from ..backends.reference.selecting import Selection
from ..backends.tails import Span, Tails
from ..compress.contexts import Tail, entries_of, holding, segments_of
from ..compress.method import Method
from ..compress.pressing import after_step, backend_for
from ..kv.context import CompressedContext
from ..kv.entries import Entries
from ..kv.state import State
from ..model.attention import Call, RowState
from ..model.runner import own_settings
from ..prefill import Reader
from ..support.pausing import may_pause, pause

PIECE_TOKENS = 512  # a longer question runs in pieces, which bounds its mask
CALL_TOKENS = 2048  # and so do the questions of a large batch, which bounds the activations
SLICE_TOKENS = 128  # the pieces on a CPU, if other sequences wait for the pauses between them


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


Calls = Iterator[tuple[list[StepInput], Tensor]]
"""Model calls: each one's logits, and for each row of them the input that it belongs to."""


class Batch:
    """A sequence is a context, which others may share, plus a tail of its own."""

    shares_calls = True
    """Whether its sequences run in one model call, which can be paused and repeated."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.runner = backend, backend.runner
        self.tails = Tails(self.runner.specs)
        self._segments: WeakKeyDictionary[CompressedContext, Any] = WeakKeyDictionary()
        self.others: dict[tuple[type[Batch], Backend], Batch] = {}
        """For the contexts that are held in another way, such as with their latents expanded."""

    def step(self, inputs: Sequence[StepInput]) -> Tensor:
        """The logits of all inputs, in their order: [sum of n_logits, vocab]."""
        batches: dict[Batch, list[StepInput]] = {}
        for one in inputs:
            batches.setdefault(self.of(one.context), []).append(one)
        with own_settings(self.runner.device):
            calls = [call for batch, own in batches.items() for call in batch.calls(own)]
        logits = calls[0][1] if len(calls) == 1 else torch.cat([part for _, part in calls])
        ranks = {one: rank for rank, one in enumerate(inputs)}
        found = [ranks[one] for owners, _ in calls for one in owners]
        if found == sorted(found):
            return logits
        return logits[torch.tensor(found).argsort(stable=True).to(logits.device, non_blocking=logits.is_cuda)]

    def release(self, sequence: Hashable) -> None:
        """Free what is held for a sequence, if anything is."""
        self.tails.release(sequence)
        for batch in self.others.values():
            batch.release(sequence)

    def of(self, context: CompressedContext) -> "Batch":
        """The batch that has the sequences of this context: this one, or one of the `others`."""
        kind, backend = key = batch_class(context), self.backend.for_context(context)
        if key == (type(self), self.backend):
            return self
        if key not in self.others:
            self.others[key] = kind(backend)
        return self.others[key]

    def calls(self, inputs: Sequence[StepInput]) -> Calls:
        plain, plugged = list[StepInput](), list[StepInput]()  # the fast paths know no codec and no selector
        for one in (one for one in inputs if one.waking is None):
            (plain if one.selection is None and one.context.codec is None else plugged).append(one)
        yield from self._with_tails(plain, self.backend)
        if plugged:
            yield from self._with_tails(plugged, ReferenceBackend(self.runner))
        yield from self._waking([(one, one.waking) for one in inputs if one.waking is not None])

    def tail(self, sequence: Hashable, n_tail: int) -> Tail:
        """The entries of the first tokens of a sequence's tail."""
        return self.tails.entries(sequence, n_tail) if n_tail else ()

    def nbytes(self, sequence: Hashable, context: CompressedContext, n_tail: int) -> int:
        """What the sequence holds, its context included."""
        return context.nbytes + n_tail * self.runner.token_bytes + (self.runner.state_bytes if n_tail else 0)

    def _rope_length(self, one: StepInput) -> int:
        """That of the sequence's own length, as in Transformers' cached decoding, and never below its context's."""
        return max(one.context.rope_length, self.runner.rope_lengths.at(one.positions.stop))

    def _with_tails(self, inputs: Sequence[StepInput], backend: Backend) -> Calls:
        limits = {one.sequence: one.room for one in inputs if one.room is not None}
        self.tails.reserve({one.sequence: one.start + len(one.tokens) for one in inputs}, limits)
        by_context: dict[CompressedContext, list[StepInput]] = {}
        for one in inputs:
            by_context.setdefault(one.context, []).append(one)
        segments = {context: self._segments.get(context) or segments_of(self.runner, context) for context in by_context}
        self._segments.update(segments)
        piece = SLICE_TOKENS if may_pause() and self.runner.device.type == "cpu" else PIECE_TOKENS
        for first in range(0, max((len(one.tokens) for one in inputs), default=0), piece):
            if first:
                pause()
            spans, owners, size = list[Span](), list[StepInput](), 0
            for one in (one for sequences in by_context.values() for one in sequences if len(one.tokens) > first):
                tokens = one.tokens[first : first + piece]
                if (size := size + len(tokens)) > CALL_TOKENS:
                    yield owners, backend.step(spans)
                    spans, owners, size = [], [], len(tokens)
                n_logits = max(0, min(len(tokens), one.n_logits - (len(one.tokens) - first - len(tokens))))
                place = self._selected(one, segments[one.context]), *self.tails.places[one.sequence], one.start + first
                state = dict(one.new_state) if first else one.state_at(one.start), one.new_state
                spans.append(Span(*place, tokens, one.positions[first], n_logits, self._rope_length(one), *state))
                owners += [one] * n_logits
            yield owners, backend.step(spans)

    def _selected(self, one: StepInput, segments: Any) -> Any:
        """As the sequence's selector has them. Recalled passages, which are a last segment, are read whole."""
        if one.selection is None:
            return segments
        return [
            self.runner.entries_in(one.selection.layers),
            *segments[-1:] * (one.context is not one.selection.context),
        ]

    def _waking(self, inputs: Sequence[tuple[StepInput, Waking]]) -> Calls:
        """The sequences share the call, and attend one by one, so that each press sees its queries."""
        if not inputs:
            return
        ids, positions, wanted, rope_lengths, sequences = list[int](), list[int](), list[int](), [], []
        states = []
        for one, waking in inputs:
            context, kept, first = one.context, one.start - waking.n_again, len(ids)
            ids += [*waking.tail[kept:], *one.tokens]
            positions += range(context.next_position + kept, one.positions.stop)
            wanted += range(len(ids) - one.n_logits, len(ids))
            rope_lengths.append((len(ids) - first, self._rope_length(one)))
            states.append(RowState(len(ids) - first, one.state_at(kept), one.new_state))
            place = context.end + kept, positions[first], self._rope_length(one)
            runner = backend_for(self.backend, context.step_press).runner
            reader = Reader(runner, self.backend, *place, one.seed, slice(first, len(ids)))
            layers = list(entries_of(self.runner, context, self.tail(one.sequence, kept)))
            sequences.append((context.step_press, waking, reader, layers))

        def attend(index: int, call: Call) -> Tensor:
            return torch.cat([self._press(index, call, *sequence) for sequence in sequences], 2)

        some = wanted if len(wanted) < len(ids) else None
        logits = self.runner.logits(ids, positions, some, rope_lengths, attend, states)
        for (one, waking), (*_, layers) in zip(inputs, sequences, strict=True):
            token_ids = (*one.context.token_ids, *waking.tail, *one.tokens)
            waking.result = holding(self.runner, one.context, token_ids, layers, state=one.new_state)
        yield [one for one, _ in inputs for _ in range(one.n_logits)], logits

    def _press(
        self, index: int, call: Call, press: Method, waking: Waking, reader: Reader, layers: list[Entries]
    ) -> Tensor:
        output, entries = reader.read(index, call, layers[index])
        if (holder := self.runner.holders[index]) != index:
            layers[index] = layers[holder]
            return output
        if index in reader.runner.pressed:
            entries = entries.windowed(self.runner.specs[index].window)
            layer = replace(reader.layer(index, call, entries), calls=waking.calls if len(waking.calls) > 1 else ())
            pressed = after_step(press, layer, waking.states[self.runner.holding.index(index)])
            entries = entries if pressed is layer else pressed.pack()
        layers[index] = self.runner.stored(index, entries)
        return output


@singledispatch
def batch_class(context: CompressedContext) -> type[Batch]:
    """Which kind of batch decodes a context. Another kind of context registers its own."""
    return Batch
