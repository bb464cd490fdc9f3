"""From a call's context and options to a `Source`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..compress.options import PrefillOptions
from ..compress.source import Source
from ..config import chosen_config, merged, remembered_config, resolve
from ..engine.engine import Engine
from ..inputs.texts import noted
from ..inputs.tools import Tools
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..support.checks import check_type
from .extending import parse_growth
from .lengths import bounded_prompt, capacity
from .options import OTHER_WEIGHTS, PREFILL, flag, is_chat, length_limit, parse_reading


def open_context(engine: Engine, context: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]) -> Source:
    """What a call starts from: a text, chat messages, or a context that is compressed already."""
    given = merged(defaults, explicit)
    if not isinstance(context, CompressedContext):
        return parse_source(engine, context, given)
    if (size := given.get("max_cache_bytes")) is None:
        return Source.of(_within_its_ceiling(engine, context, _ready(engine, context, given, explicit), given))
    base = _ready(engine, context, given, {**explicit, "press": None})
    config = remembered_config(engine.runner, base, defaults, {**explicit, "max_cache_bytes": size})
    engine.check_config(config, reading := parse_reading({**given, "cache": None}), base)
    return Source(engine.prompts.continued("", base), config, reading, base)


def parse_source(engine: Engine, context: Any, given: Mapping[str, Any]) -> Source:
    """Of a text or of chat messages."""
    prompts = engine.prompts.offering(Tools.parse(given).notes)
    if is_chat(context):
        context = prompts.parsed(context)
    elif context != []:
        check_type("the context", context, str, "a string, chat messages or a CompressedContext")
    config, reading = chosen_config(given), parse_reading(given)
    engine.check_config(config, reading)
    expected: Sequence[str] = getattr(config.method, "control_tokens", ())
    allowed, room = flag(given, "allow_special_tokens") or expected, capacity(engine, config, reading)
    thinking = flag(given, "enable_thinking")
    prompt = bounded_prompt(engine, prompts, context, thinking, allowed, length_limit(given), room)
    if isinstance(context, str):
        opening, ids = prompt.token_ids[: prompt.n_opening], prompt.token_ids[prompt.n_opening :]
        prompt = replace(prompt, texts=noted(prompts, (), opening, ids, context))
    source = Source(prompt, config, reading)
    return with_system_pinned(engine, source) if config.max_cache_bytes and not isinstance(context, str) else source


def resolved(engine: Engine, source: Source, n_more: int = 0, recall: int | None = 0) -> Source:
    """With what was left to us chosen. See `resolve` for the arguments."""
    if source.ready is not None:
        return source
    config = resolve(engine.runner, source.config, source.prompt.token_ids, source.base, None, n_more, recall)
    return replace(source, config=config)


def compressed(engine: Engine, source: Source) -> CompressedContext:
    """For a context that no question is known for yet."""
    engine.check(source := resolved(engine, source))
    return engine.read(source)


def with_system_pinned(engine: Engine, source: Source) -> Source:
    count = engine.prompts.n_system(source.base or source.prompt)
    return replace(source, reading=replace(source.reading, n_pinned=count))


def _ready(
    engine: Engine, context: CompressedContext, given: Mapping[str, Any], explicit: Mapping[str, Any]
) -> CompressedContext:
    """A context that is compressed already. The pipeline's defaults for a prefill do not apply to it."""
    for name in sorted(PREFILL - {"press"}):
        if explicit.get(name) is not None:
            raise ValueError(f"{name} cannot apply to a context that is already compressed: give it to compress()")
    context, press = engine.adopt(context, flag(given, OTHER_WEIGHTS)), explicit.get("press")
    if press is None or press == context.decode_press:
        return context
    engine.check_config(config := CompressionConfig(press), PrefillOptions())
    if config.needs & (Needs.LAYERS | Needs.CONTEXT | Needs.HOOK) or context.decode_press:
        raise ValueError("press cannot apply to a context that is already compressed: give it to compress()")
    return engine.under(context, press)


def _within_its_ceiling(
    engine: Engine, made: CompressedContext, ready: CompressedContext, given: Mapping[str, Any]
) -> CompressedContext:
    """Pressed again if this model's wider dtype has taken it past the `max_cache_bytes` that it was made with."""
    size = made.config and made.config.max_cache_bytes
    if not size or ready.nbytes <= max(int(size), made.nbytes):
        return ready
    options = {name: given.get(name) for name in ("seed", "progress")}
    return compressed(engine, parse_growth(engine, ready, None, {}, options))
