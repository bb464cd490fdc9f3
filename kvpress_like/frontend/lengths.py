"""How much text a context can take. A longer one is refused or truncated before all of it is tokenized."""

import json
import warnings
from contextlib import suppress

from ..compress.limits import TOO_LONG
from ..compress.options import PrefillOptions
from ..config import takes_any_length
from ..engine.engine import Engine
from ..inputs.excerpt import Messages
from ..inputs.prompts import Allowed, ContextPrompt, Prompts, chat_images
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext


def capacity(
    engine: Engine, config: CompressionConfig, reading: PrefillOptions, base: CompressedContext | None = None
) -> int | None:
    """A number of new tokens above which `engine.check` refuses a context; None if it takes any."""
    before = 0 if base is None else base.n_tokens
    most = None if takes_any_length(engine.runner, config) else engine.runner.position_limit
    with suppress(ValueError):
        while most is not None:  # a chunked prefill that moves its entries reads more than the model's positions
            engine.check_length(config, reading, before + most + 1, base)
            most = 2 * most if most < 2**32 else None
    return most


def too_long(engine: Engine, most: int | None) -> ValueError:
    return ValueError(
        f"the context has more than {most} tokens, and the model has {engine.runner.position_limit} positions: "
        f"{TOO_LONG}"
    )


def bounded_prompt(
    engine: Engine,
    prompts: Prompts,
    context: str | Messages,
    thinking: bool,
    allowed: Allowed,
    limit: int | None,
    room: int | None,
) -> ContextPrompt:
    """Tokenizes little more than the `limit` that is kept, or than the `room` that there is."""
    most = min(filter(None, (limit, room)), default=None)
    start = prompts.excerpt(context, most)
    if prompts.excerpt(tools := json.dumps(prompts.tool_notes, ensure_ascii=False), room) is not tools:
        raise too_long(engine, room)
    if start is not context and chat_images(context):
        raise too_many_images(most, limit)
    if start is not context and most != limit:
        raise too_long(engine, most)
    if thinking and not prompts.thinks and prompts.frame(True) == prompts.frame(False):
        warnings.warn("enable_thinking has no effect: this model's template has no such switch", stacklevel=3)
    prompt = prompts.context(start, thinking, allowed)
    if most is not None and len(prompt.token_ids) > most and chat_images(context):
        raise too_many_images(most, limit)
    if limit is None or (start is context and len(prompt.token_ids) <= limit):
        return prompt
    length = len(prompt.token_ids) if start is context else f"more than {limit}"
    prompt = prompts.truncated(start, prompt, limit, allowed)
    warnings.warn(f"the context is truncated from {length} tokens to max_context_length={limit}", stacklevel=3)
    return prompt


def too_many_images(most: int | None, limit: int | None) -> ValueError:
    bound = "max_context_length" if most == limit else "the model's positions"
    return ValueError(
        f"the context has more than {most} tokens ({bound}), and one with images is not truncated: "
        f"give fewer or smaller images, or less text"
    )
