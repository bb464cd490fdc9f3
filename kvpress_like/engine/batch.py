"""The sequences that decode together, and the entries that each holds beside its context."""

from collections.abc import Hashable, Sequence
from functools import singledispatch
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.reference import ReferenceBackend
from ..backends.tails import Span, Tails
from ..compress.contexts import Tail, segments_of
from ..kv.context import CompressedContext
from ..model.runner import own_settings
from ..support.pausing import may_pause, pause
from .step import Calls, StepInput
from .waking import step_under_presses

PIECE_TOKENS = 512  # a longer question runs in pieces, which bounds its mask
CALL_TOKENS = 2048  # and so do the questions of a large batch, which bounds the activations
SLICE_TOKENS = 128  # the pieces on a CPU, if other sequences wait for the pauses between them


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
        if woken := [(one, one.waking) for one in inputs if one.waking is not None]:
            yield from step_under_presses(self.backend, woken, self.tail)

    def tail(self, sequence: Hashable, n_tail: int) -> Tail:
        """The entries of the first tokens of a sequence's tail."""
        return self.tails.entries(sequence, n_tail) if n_tail else ()

    def nbytes(self, sequence: Hashable, context: CompressedContext, n_tail: int) -> int:
        """What the sequence holds, its context included."""
        return context.nbytes + n_tail * self.runner.token_bytes + (self.runner.state_bytes if n_tail else 0)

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
                spans.append(Span(*place, tokens, one.positions[first], n_logits, one.rope_length(self.runner), *state))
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


@singledispatch
def batch_class(context: CompressedContext) -> type[Batch]:
    """Which kind of batch decodes a context. Another kind of context registers its own."""
    return Batch
