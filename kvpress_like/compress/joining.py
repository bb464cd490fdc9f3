"""One context from several that were compressed apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..backends.base import Backend
from ..inputs.prompts import JOINT, Prompts, open_turn
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.entries import PLACE, Entries
from ..kv.quantized import StoredEntries
from ..model.runner import Runner
from .contexts import entries_of, held_by, holding, unmarked
from .encoding import encoded


def join(backend: Backend, prompts: Prompts, contexts: Sequence[CompressedContext]) -> CompressedContext:
    """The first context, and then each other one without its opening, its keys rotated to where they now stand."""
    runners = {backend.for_context(context).runner for context in contexts}
    if len(runners) > 1:
        backend.runner.warn_if_expanded("one of the contexts holds each head's own keys and values")
    runner, codec = min(runners, key=lambda one: one.holds_latents), contexts[0].codec
    contexts = [held_by(runner, context) for context in contexts]
    _check(runner, contexts)
    first, *others = contexts
    ids, end, parts = list(first.token_ids), first.next_position, []
    texts = [*prompts.texts_of(first)]
    for context in others:
        n_opening = min(context.n_tokens, prompts.n_opening(context))
        layers = {i: entries.between(n_opening) for i, entries in _placed(runner, context).items()}
        moved = context.next_position < context.n_tokens and not runner.has_grid(context.token_ids)
        span = max(entries.width for entries in layers.values()) if moved else context.next_position - n_opening
        shift, turn = len(ids) - n_opening, end + span - context.next_position
        texts += [text.moved(shift) for text in prompts.texts_of(context)]
        ids, end = [*ids, *context.token_ids[n_opening:]], end + span
        parts.append({i: _moved(runner, i, one, shift, turn, first.rope_length) for i, one in layers.items()})
    if (limit := runner.position_limit) is not None and end > limit:
        raise ValueError(
            f"the contexts need {end} positions together, and the model has {limit}: compress them with "
            f"KeyRerotationPress, which closes the gaps that a press leaves"
        )

    # Keys that a press has moved say where they stand only once they are all in one segment.
    seen: list[Mapping[int, StoredEntries]] = [
        {i: first.layers.first[runner.specs[i].index] for i in runner.holding},
        *parts,
    ]
    moved = first.next_position < first.n_tokens
    moved |= any(PLACE in one.marks for part in seen for i, one in part.items() if runner.specs[i].window is None)
    marked = first.decode_press is not None
    shared = () if moved else (first.layers if marked else first.layers.map(unmarked)).segments
    parts.insert(0, _placed(runner, first, added=bool(shared)))

    def together(i: int) -> Entries:
        return Entries.joined([part[i] for part in parts]).windowed(runner.specs[i].window).settled(marked)

    joined = runner.for_holders(together)
    template = {name: note for name, note in first.template.items() if name not in JOINT}
    if any("open" in context.template for context in others):
        template |= open_turn([prompts.open_text(context) for context in contexts], len(ids))
    changes: dict[str, Any] = {
        "config": _config(contexts),
        "n_pressed": 0,
        "report": {},
        "template": template,
        "texts": texts,
    }
    return encoded(runner, holding(runner, first, ids, joined, shared=shared, **changes), codec)


def _placed(runner: Runner, context: CompressedContext, added: bool = False) -> dict[int, Entries]:
    """The layers that hold entries. Those in a window say where they stand, since a press may have left a gap."""
    layers = list(entries_of(runner, context, added=added))
    return {i: layers[i].with_places() if runner.specs[i].window else layers[i] for i in runner.holding}


def _moved(runner: Runner, layer: int, entries: Entries, shift: int, turn: int, rope_length: int) -> Entries:
    """With `shift` added to the positions, and `turn` to the places."""
    positions, rope = entries.original_positions(), runner.specs[layer].rope.bind(runner.model, rope_length)
    entries = runner.computed(entries)
    keys = rope.rotate(entries.keys.float(), torch.tensor([turn], device=positions.device)).to(entries.keys.dtype)
    marks = {**entries.marks, PLACE: entries.marks.get(PLACE, positions) + turn}
    if shift == turn and PLACE not in entries.marks:
        del marks[PLACE]
    moved = replace(entries, keys=keys, positions=positions + shift, next_position=entries.next_position + turn)
    return runner.stored(layer, replace(moved, marks=marks))


def why_immovable(runner: Runner) -> str:
    """Why texts that this model has read apart cannot be put together; empty if they can."""
    name = type(runner.model).__name__
    if all(spec.rope.module is None for spec in runner.specs):
        return f"{name} has no RoPE that is known, so its keys cannot be moved"
    return f"{name} has a recurrent state, which cannot be joined: use extend" if runner.mixers else ""


def _check(runner: Runner, contexts: Sequence[CompressedContext]) -> None:
    if len(contexts) > 1 and (why := why_immovable(runner)):
        raise ValueError(why)
    for name in ("bits", "codec", "closing", "enable_thinking", "rope_length", "decode_press"):
        if any(getattr(context, name) != getattr(contexts[0], name) for context in contexts):
            raise ValueError(f"the contexts differ in their {name}: compress them in the same way to join them")
    if any("messages" in context.template for context in contexts[1:]):
        raise ValueError("only the first of the contexts can be a chat: the others must be documents")


def _config(contexts: Sequence[CompressedContext]) -> CompressionConfig:
    """The press, if they all have the same one, with the sum of their budgets or sizes."""
    configs = [context.config or CompressionConfig() for context in contexts]
    kinds = [(one.description, one.ratio, one.budget is None, one.max_cache_bytes is None) for one in configs]
    if any(kind != kinds[0] for kind in kinds):
        return CompressionConfig()
    budget, size = (sum(getattr(one, name) or 0 for one in configs) or None for name in ("budget", "max_cache_bytes"))
    return replace(configs[0], budget=budget, max_cache_bytes=size)
