"""From the arguments of `extend`, or of `compress` on a context, to a `Source`."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..compress.source import Source
from ..config import remembered_config
from ..engine.engine import Engine
from ..inputs.content import Content, images_of, parse_content
from ..inputs.prompts import Context, ContextPrompt, open_turn
from ..inputs.texts import noted
from ..kv.context import CompressedContext
from ..support.checks import check_type
from .lengths import capacity, too_long, too_many_images
from .options import OTHER_WEIGHTS, flag, length_limit, parse_reading


def parse_growth(
    engine: Engine, context: Any, text: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
) -> Source:
    """More text, or parts with images, for a compressed context; with `text` None, only a new pressing."""
    check_type("the context", context, CompressedContext, "a CompressedContext from compress()")
    for name in ("cache", "tools", *(("prefill_chunk_size", "max_context_length") if text is None else ())):
        if explicit.get(name) is not None:
            raise ValueError(f"{name} cannot apply to a context that is already compressed")
    text = None if text is None else parse_content(text, "the text", engine.processor)
    given, prompts = {**defaults, **explicit, "cache": None}, engine.prompts
    base = engine.adopt(context, flag(given, OTHER_WEIGHTS))
    config, reading = remembered_config(engine.runner, base, defaults, explicit), parse_reading(given)
    engine.check_config(config, reading, base)
    switched = explicit.get("enable_thinking") is not None and flag(explicit, "enable_thinking") != base.enable_thinking
    limit, most = length_limit(given) if text else None, capacity(engine, config, reading, base)
    bound = min(filter(None, (limit, most)), default=None)
    framed, allowed = prompts.switched(base) if switched else base, flag(given, "allow_special_tokens")
    if images_of(text or ""):
        prompt = _with_images(engine, base, text, framed, allowed, limit, bound)
    else:
        start = prompts.excerpt(text or "", bound)
        assert isinstance(start, str)
        if text and start is not text and bound != limit:
            raise too_long(engine, most)
        prompt = prompts.continued(start, framed, allowed)
    if limit is not None and base.n_tokens + len(prompt.token_ids) > limit:
        if limit < base.n_tokens:
            raise ValueError(f"max_context_length is {limit}, and the context has {base.n_tokens} tokens already")
        prompt = replace(prompt, token_ids=prompts.head(prompt.token_ids, limit - base.n_tokens))
        warnings.warn(f"the text is truncated, so that the context has max_context_length={limit} tokens", stacklevel=3)
    if text and isinstance(text, str):
        prompt = replace(prompt, texts=noted(prompts, prompts.texts_of(base), base.token_ids, prompt.token_ids, text))
    return Source(prompt, config, reading, base)


def _with_images(
    engine: Engine,
    base: CompressedContext,
    parts: Content,
    framed: Context,
    allowed: bool,
    limit: int | None,
    most: int | None,
) -> ContextPrompt:
    prompts, turn = engine.prompts, [{"role": "user", "content": parts}]
    if prompts.excerpt(turn, most) is not turn:
        raise too_many_images(most, limit)
    prompt = prompts.continued_with_images(parts, framed, allowed)
    total = base.n_tokens + len(prompt.token_ids)
    if limit is not None and total > limit:
        raise too_many_images(limit, limit)
    return replace(prompt, template={**prompt.template, **open_turn([prompts.open_text(base), parts], total)})
