"""A decode step that a press follows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.base import Backend
from ..compress.contexts import Tail, entries_of, holding
from ..compress.method import Method
from ..compress.pressing import after_step, backend_for
from ..kv.entries import Entries
from ..model.attention import Call, MixerState
from ..prefill import Reader
from .step import Calls, StepInput, Waking


def step_under_presses(
    backend: Backend, inputs: Sequence[tuple[StepInput, Waking]], tail: Callable[[Hashable, int], Tail]
) -> Calls:
    """The sequences share the call, and attend one by one, so that each press sees its queries."""
    runner = backend.runner
    ids, positions, wanted, rope_lengths, states, sequences = list[int](), list[int](), list[int](), [], [], []
    for one, waking in inputs:
        context, kept, first = one.context, one.start - waking.n_again, len(ids)
        ids += [*waking.tail[kept:], *one.tokens]
        positions += range(context.next_position + kept, one.positions.stop)
        wanted += range(len(ids) - one.n_logits, len(ids))
        rope_lengths.append((len(ids) - first, one.rope_length(runner)))
        states.append(MixerState(len(ids) - first, one.state_at(kept), one.new_state))
        place = context.end + kept, positions[first], one.rope_length(runner)
        reader = Reader(
            backend_for(backend, context.step_press).runner, backend, *place, one.seed, slice(first, len(ids))
        )
        layers = list(entries_of(runner, context, tail(one.sequence, kept)))
        sequences.append((context.step_press, waking, reader, layers))

    def attend(index: int, call: Call) -> Tensor:
        return torch.cat([_attend_and_press(index, call, *sequence) for sequence in sequences], 2)

    logits = runner.logits(ids, positions, wanted if len(wanted) < len(ids) else None, rope_lengths, attend, states)
    for (one, waking), (*_, layers) in zip(inputs, sequences, strict=True):
        token_ids = (*one.context.token_ids, *waking.tail, *one.tokens)
        waking.result = holding(runner, one.context, token_ids, layers, state=one.new_state)
    yield [one for one, _ in inputs for _ in range(one.n_logits)], logits


def _attend_and_press(
    index: int, call: Call, press: Method, waking: Waking, reader: Reader, layers: list[Entries]
) -> Tensor:
    runner, (output, entries) = reader.runner, reader.read(index, call, layers[index])
    if (holder := runner.holders[index]) != index:
        layers[index] = layers[holder]
        return output
    if index in runner.pressed:
        entries = entries.windowed(runner.specs[index].window)
        layer = replace(reader.layer(index, call, entries), calls=waking.calls if len(waking.calls) > 1 else ())
        pressed = after_step(press, layer, waking.states[runner.holding.index(index)])
        entries = entries if pressed is layer else pressed.pack()
    layers[index] = runner.stored(index, entries)
    return output
