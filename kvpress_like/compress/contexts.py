"""Making a context from entries, and from other contexts, without the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from ..inputs.prompts import ContextPrompt
from ..kv.bits import Bits, fewer
from ..kv.context import CompressedContext
from ..kv.entries import PLACE, Entries, owned
from ..kv.identity import ModelIdentity
from ..kv.quantized import StoredEntries, following, quantize
from ..kv.segments import LEAST_SHARED, Layers, Segment
from ..kv.state import map_state
from ..kv.texts import texts_before
from ..model.runner import Runner
from ..prefill import Prefill

Tail = Sequence[tuple[Tensor, Tensor]]
"""For each layer, the keys [H, T, d] and values [H, T, dv] of the tokens that follow a context."""


def empty(runner: Runner, prompt: ContextPrompt, identity: ModelIdentity, rope_length: int = 0) -> CompressedContext:
    layers = Layers({spec.index: entries for spec, entries in zip(runner.specs, runner.empty(), strict=True)})
    return framed(CompressedContext((), layers, (), 0, identity, "", rope_length=rope_length), prompt)


def framed(context: CompressedContext, prompt: ContextPrompt) -> CompressedContext:
    """With the prompt's notes on how a question joins on, and on where the user's texts lie."""
    texts = context.texts if prompt.texts is None else [replace(text, apart=False) for text in prompt.texts]
    return replace(
        context, closing=prompt.closing, enable_thinking=prompt.enable_thinking, template=prompt.template, texts=texts
    )


def closed(
    context: CompressedContext, prefill: Prefill, bits: Bits | None = None, keep_marks: bool = True
) -> CompressedContext:
    """The context that `prefill` was opened from, with what has been read and pressed since."""
    layers = prefill.layers if prefill.shared else [entries.settled(keep_marks) for entries in prefill.layers]
    changes = {name: getattr(prefill, name) for name in ("n_pinned", "rope_length", "report", "state")}
    changes["n_pressed"] = prefill.start
    return holding(prefill.runner, context, prefill.token_ids, layers, bits, prefill.codes, prefill.shared, **changes)


def holding(
    runner: Runner,
    context: CompressedContext,
    token_ids: Sequence[int],
    layers: Iterable[StoredEntries],
    bits: Bits | None = None,
    codes: Mapping[int, StoredEntries] | None = None,
    shared: Sequence[Segment] = (),
    **changes: Any,
) -> CompressedContext:
    """A context like this one, with more or fewer tokens and other entries. They get its bits, or these if fewer.

    Those that come unchanged from `codes`, or else from the context, are not rounded again. Of the layers that lie in
    the `shared` segments, `layers` has only what follows those.
    """
    length, stored, full_lengths, bits = len(token_ids), {}, [], fewer(context.bits, bits)
    for i, (spec, entries) in enumerate(zip(runner.specs, layers, strict=True)):
        if runner.holders[i] != i:
            continue
        if isinstance(entries, Entries):
            entries = runner.stored(i, entries.windowed(spec.window))
        if shared and spec.window is None:
            entries = following(shared[0].layers[spec.index], entries)
        elif bits != entries.bits:
            entries = quantize(
                entries, bits, (codes or context.layers).get(spec.index) if codes or context.bits else None
            )
        stored[spec.index] = entries
        full_lengths.append(length if spec.window is None else min(length, spec.window - 1))
    latents = [spec.latent for spec in runner.info.specs if spec.latent]
    own: dict[str, Any] = {
        # The new ones lose the images that they may carry.
        "token_ids": context.token_ids[:length] + tuple(map(int, token_ids[context.n_tokens :])),
        "layers": Layers.of(stored, growing(runner), shared),
        "full_lengths": full_lengths,
        "shared_layers": [[spec.index, spec.source] for spec in runner.specs if spec.index not in stored],
        "latent_size": sum(latents[0]) if latents and not runner.holds_latents else None,
        "next_position": max((entries.next_position for entries in stored.values()), default=length),
    }
    state = changes.get("state", context.state)
    # A sequence's state is a view of its batch's.
    state = map_state({mixer.index: state.get(mixer.index, {}) for mixer in runner.mixers}, owned)
    return changed(context, **own | changes | {"state": state})


def changed(context: CompressedContext, **changes: Any) -> CompressedContext:
    """A copy that is tied to no file, and to no cache that the original was made with."""
    plain = {field.name: getattr(context, field.name) for field in fields(CompressedContext) if field.name != "source"}
    return CompressedContext(**plain | changes)


def unmarked(number: int, entries: StoredEntries) -> StoredEntries:
    """For `Layers.map`: without what a press has noted."""
    marks = {name: mark for name, mark in entries.marks.items() if name == PLACE}
    return entries if len(marks) == len(entries.marks) else replace(entries, marks=marks)


def held_by(runner: Runner, context: CompressedContext) -> CompressedContext:
    """The context with its latents expanded, if this runner holds each head's keys and values."""
    if all(spec.latent is None or spec.fits(context.layers.first[spec.index]) for spec in runner.specs):
        return context
    layers: Any = {spec.index: runner.adopted(i, context.layers[spec.index]) for i, spec in enumerate(runner.specs)}
    return changed(context, layers=Layers.of(layers, growing(runner)))


def growing(runner: Runner) -> list[int]:
    """The numbers of the layers that grow with the text, and so lie in segments. A window is bounded, and copied."""
    return [runner.specs[i].index for i in runner.holding if runner.specs[i].window is None]


def segments_of(runner: Runner, context: CompressedContext) -> list[list[StoredEntries | None]]:
    """What each layer attends to in each segment: see `Span.segments`."""
    layers = context.layers
    held: list[Any] = [layers.first, *({**dict.fromkeys(layers), **one.layers} for one in layers.segments[1:])]
    return [[*runner.entries_in(one)] for one in held]


def entries_of(runner: Runner, context: CompressedContext, tail: Tail = (), added: bool = False) -> Iterator[Entries]:
    """One for each layer, with the tail's entries after its own. Codes are widened one layer at a time.

    They are ready to grow: keys that a press has moved say where they stand. With `added`, the segments are left out.
    """
    moved, held = context.next_position < context.n_tokens, context.layers.added() if added else context.layers

    def ready(i: int) -> Entries:
        spec = runner.specs[i]
        number = spec.index if spec.index in held or spec.source is None else spec.source
        entries = held[number].decoded()
        if moved and not (added and context.layers.own[number] is None):
            entries = entries.with_places()
        return entries.extended(*tail[i], context.end) if tail else entries

    return runner.for_holders(ready)


def can_cut(runner: Runner, n_tokens: int) -> bool:
    """Whether a context of this length can give up its last tokens. Windows and recurrent state cannot go back."""
    return not runner.mixers and all(spec.window is None or n_tokens < spec.window for spec in runner.specs)


def cut(runner: Runner, context: CompressedContext, n_tokens: int) -> CompressedContext:
    """The context of the first tokens alone."""
    moved = context.next_position < context.n_tokens
    shared = [] if moved or n_tokens < LEAST_SHARED else context.layers.before(n_tokens)
    layers = [entries.between(0, n_tokens) for entries in entries_of(runner, context, added=bool(shared))]
    lost = context.n_tokens - n_tokens
    if moved and not runner.has_grid(context.token_ids):
        held = runner.entries_in(context.layers)
        lost = max(held[i].width - layers[i].width for i in runner.holding)
    end = context.next_position - lost if moved else n_tokens
    texts = texts_before(context.texts, n_tokens)
    changes: dict[str, Any] = {"n_pressed": min(n_tokens, context.n_pressed), "texts": texts}
    layers = [replace(entries, next_position=end).settled(keep_marks=True) for entries in layers]
    return holding(runner, context, context.token_ids[:n_tokens], layers, shared=shared, **changes)


def n_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts begin with alike."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
