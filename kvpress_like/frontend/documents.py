"""`pipe.compress(documents=...)` and `pipe.update`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..compress.ceiling import LEAST_BUDGET, MOVING_LADDER, Ceiling
from ..compress.contexts import held_by
from ..compress.documents import Part, assembled
from ..compress.limits import REPLAY_ROOM
from ..compress.options import PrefillOptions
from ..compress.pressing import backend_for, for_presses
from ..compress.source import Source
from ..config import chosen_config, remembered_config, resolve
from ..engine.engine import Engine
from ..inputs.named import Named
from ..inputs.prompts import JOINT, ContextPrompt
from ..inputs.texts import as_written, noted
from ..inputs.tools import Tools
from ..kv.bits import fewer
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..model.runner import Runner
from ..support.checks import check_type, suggest
from .lengths import capacity, too_long
from .options import OTHER_WEIGHTS, flag, parse_reading

FAIR = 3 / 4  # of its share is enough for a new document, if the others then lose nothing
MOVING_BITS = [*MOVING_LADDER][-1]


def compress_documents(engine: Engine, documents: Any, given: Mapping[str, Any]) -> CompressedContext:
    _check(engine, documents, given, ())
    if not documents:
        raise ValueError("documents is empty")
    thinking = flag(given, "enable_thinking")
    opening = engine.prompts.offering(Tools.parse(given).notes).context("", thinking)
    notes = {name: note for name, note in opening.template.items() if name not in JOINT}
    opening = replace(opening, template=notes | {"n_opening": len(opening.token_ids)})
    return _built(engine, opening, {}, documents, chosen_config(given), given)


def update(
    engine: Engine, context: Any, documents: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
) -> CompressedContext:
    check_type("the context", context, CompressedContext, "a CompressedContext from compress(documents=...)")
    if not is_updatable(context):
        raise ValueError(
            "only a context from compress(documents=...) can be updated, and not once it has been extended or pressed "
            "again: the entries of its texts then depend on one another"
        )
    for name in ("tools", "enable_thinking"):
        if explicit.get(name) is not None:
            raise ValueError(f"{name} cannot apply to a context that is already compressed")
    given = {**defaults, **explicit}
    _check(engine, documents, given, context.documents)
    base = engine.adopt(context, flag(given, OTHER_WEIGHTS))
    n_opening = engine.prompts.n_opening(base)
    opening = ContextPrompt(base.token_ids[:n_opening], base.closing, n_opening, base.enable_thinking, base.template)
    held = {text.documents[0].name: Part(base, text) for text in base.texts}
    config = remembered_config(engine.runner, base, defaults, explicit)
    return _built(engine, opening, held, documents, config, given)


def is_updatable(context: CompressedContext) -> bool:
    n_opening = context.template.get("n_opening", -1)
    whole = context.n_tokens == n_opening + sum(text.stop - text.start for text in context.texts if text.apart)
    return whole and len({*context.documents}) == len(context.texts)


def differences(engine: Engine, context: CompressedContext, documents: Mapping[str, str]) -> dict[str, str | None]:
    """The update after which the context holds just these documents."""
    held = {
        one.documents[0].name: (as_written(engine.prompts, one, context.token_ids), *one.documents)
        for one in context.texts
    }
    titled = ((name, Named.titled({name: text})) for name, text in documents.items())
    changed = {name: documents[name] for name, one in titled if held.get(name) != (one, *one.documents)}
    return {**dict.fromkeys(held.keys() - documents.keys()), **changed}


def _check(engine: Engine, documents: Any, given: Mapping[str, Any], held: Any) -> None:
    check_type("documents", documents, Mapping, "a dict from names to texts")
    for name, text in documents.items():
        check_type("a document's name", name, str, "a string")
        if text is None and name not in held:
            raise ValueError(f"there is no document {name!r:.60} to remove{suggest(name, held)}")
        if text is not None:
            check_type(f"the document {name!r:.60}", text, str, "a string")
            if not text.strip():
                raise ValueError(f"the document {name!r:.60} is empty or blank")
    for name in ("cache", "max_context_length"):
        if given.get(name) is not None:
            raise ValueError(f"{name} cannot apply to documents")


def _built(
    engine: Engine,
    opening: ContextPrompt,
    held: Mapping[str, Part],
    documents: Mapping[str, str | None],
    config: CompressionConfig,
    given: Mapping[str, Any],
) -> CompressedContext:
    reading, n_opening = parse_reading(given), len(opening.token_ids)
    engine.check_config(config, reading)
    most, allowed = capacity(engine, config, reading), flag(given, "allow_special_tokens")
    if why := engine.why_not_apart(config):
        raise ValueError(f"the documents cannot be read apart, so give them as one text: {why}")
    new = {name: _prompt(engine, opening, name, text, most, allowed) for name, text in documents.items() if text}
    kept = {name: part for name, part in held.items() if name not in documents}
    n_kept = sum(part.text.stop - part.text.start for part in kept.values())
    n_new = sum(len(prompt.token_ids) - n_opening for prompt in new.values())
    n_tokens, limit = n_opening + n_kept + n_new, engine.runner.position_limit
    config = resolve(engine.runner, config, [0] * n_tokens, n_more=REPLAY_ROOM)
    runner = backend_for(engine.backend, config.method).runner
    closes_gaps = bool(config.needs & Needs.NEW_POSITIONS) or (limit is not None and n_tokens > limit)
    engine.check_length(config, reading, n_tokens if not closes_gaps or config.max_cache_bytes else 0)
    sized = _sized(runner, config, n_tokens)
    if limit is not None and closes_gaps and (sized.final_budget(n_tokens) or n_tokens) >= limit:
        raise too_long(engine, limit)

    # The new documents get their share of the entries, or what the others leave if that is nearly as much.
    share = None if sized.budget is None else max(0, sized.budget - n_opening) / max(1, n_kept + n_new)
    if share is not None and kept and new:
        free = (sized.budget or 0) - n_opening - _length(runner, [*kept.values()])
        share = free / n_new if free >= FAIR * share * n_new else share
    rope_length = runner.rope_lengths.at(min(n_tokens, limit or n_tokens))
    rope_length = next((part.context.rope_length for part in kept.values()), rope_length)
    reading = replace(reading, rope_length=rope_length, n_pinned=n_opening * (share is not None))
    sources = {name: _source(engine, prompt, sized, share, reading) for name, prompt in new.items()}
    start = engine.read(Source(opening, CompressionConfig(), PrefillOptions(rope_length=rope_length)))
    made = dict[str, Part]()
    for name, source in sources.items():
        reading.tell("documents", len(made), len(sources))
        context = engine.read(source)
        if context.rope_length != rope_length or context.next_position > context.n_tokens:
            raise ValueError(f"the document {name!r:.60} cannot be joined to the others: compress them all as one text")
        made[name] = Part(held_by(runner, context), context.texts[0])
    reading.tell("documents", len(made), len(made))

    kept = {name: replace(part, context=held_by(runner, part.context)) for name, part in kept.items()}
    parts = [{**kept, **made}[name] for name in {**held, **made} if name in kept or name in made]
    budget, spared = sized.budget if config.max_cache_bytes or kept else None, [*made.values()] if kept else []
    with for_presses(engine.device):
        while True:
            context = assembled(runner, held_by(runner, start), parts, budget, sized.bits, closes_gaps, spared)
            if (over := context.nbytes - int(config.max_cache_bytes or context.nbytes)) <= 0 or budget is None:
                break
            if budget <= n_opening:
                raise ValueError(f"max_cache_bytes is too small for these documents: they take {context.nbytes} bytes")
            budget, spared = budget - 1 - (not spared) * over * budget // context.nbytes, []
    if limit is not None and context.next_position >= limit:
        raise too_long(engine, limit)
    return replace(context, config=config.remembered(), n_pinned=0, peaks={})


def _prompt(
    engine: Engine, opening: ContextPrompt, name: str, text: str, most: int | None, allowed: bool
) -> ContextPrompt:
    prompts, titled = engine.prompts, Named.titled({name: text})
    if prompts.excerpt(titled, most) is not titled:
        raise too_long(engine, most)
    ids = prompts.encode(prompts.escape(titled, allowed))
    texts = noted(prompts, (), opening.token_ids, ids, titled)
    return replace(opening, token_ids=[*opening.token_ids, *ids], n_opening=len(opening.token_ids), texts=texts)


def _sized(runner: Runner, config: CompressionConfig, n_tokens: int) -> CompressionConfig:
    """With a budget in place of a ceiling. Each update moves keys, so bits that are ours to choose stay at 8."""
    if config.max_cache_bytes is None:
        return config
    bits = Ceiling(runner, config).rounding(n_tokens).config.bits
    if "bits" in config.chosen and bits is not None:
        bits = fewer(config.bits, MOVING_BITS)
    return CompressionConfig(
        config.press, Ceiling(runner, replace(config, bits=bits, chosen=())).budget(n_tokens), bits=bits
    )


def _source(
    engine: Engine, prompt: ContextPrompt, sized: CompressionConfig, share: float | None, reading: PrefillOptions
) -> Source:
    """It is rounded only once it has joined the others."""
    n_own, budget = len(prompt.token_ids) - prompt.n_opening, None
    if share is not None:
        budget = prompt.n_opening + max(LEAST_BUDGET, int(share * n_own))
        own = Ceiling(engine.runner, sized).chunk_size(len(prompt.token_ids))
        reading = replace(reading, chunk_size=reading.chunk_size or (own if sized.chunkable else None))
    engine.check(source := Source(prompt, CompressionConfig(sized.press, budget), reading))
    return source


def _length(runner: Runner, parts: list[Part]) -> float:
    """The entries per head of these documents, which one context holds."""
    context, numbers = parts[0].context, [runner.specs[i].index for i in runner.pressed]
    inside = torch.zeros(context.n_tokens, dtype=torch.bool)
    for part in parts:
        inside[part.text.start : part.text.stop] = True
    heads = [head for number in numbers for head in context.kept_positions(number)]
    return sum(int(inside[head].sum()) for head in heads) / max(1, len(heads))
