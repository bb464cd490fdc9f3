"""From a call's arguments to an inquiry. Everything that can be refused is refused here, before any model work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..compress.compaction import check_compactions
from ..compress.source import Source
from ..config import chosen_config, merged
from ..engine.cache import SequenceCeiling
from ..engine.engine import Engine
from ..engine.limits import check_sequence
from ..engine.params import SamplingParams
from ..inputs.excerpt import Messages
from ..inputs.prompts import ContextPrompt, chat_images
from ..inputs.tools import Tools
from ..kv.needs import Needs
from .conversation import Conversation
from .options import (
    CALL,
    answer_prefix,
    check_names,
    flag,
    is_chat,
    length_limit,
    parse_params,
    parse_questions,
    parse_reading,
)
from .source import open_context, resolved, with_system_pinned

Questions = list[tuple[list[int], SamplingParams]]
"""For each question, the ids after the context and the params of its answer."""


@dataclass(frozen=True, eq=False)
class Inquiry:
    """One context and its questions."""

    sources: list[Source]
    """One for each question, or a lone one. They differ only where a question changes how its context is read."""
    questions: Questions
    ceiling: SequenceCeiling | None = None
    single: bool = True
    """Whether there was one `question` and no list."""
    tools: Tools = field(default_factory=Tools)
    messages: Messages = ()
    """Those of the chat so far."""


def parse_inquiry(engine: Engine, context: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]) -> Inquiry:
    """`defaults` are the pipeline's, and `explicit` the call's and the item's."""
    check_names(explicit, CALL)
    given = merged(defaults, explicit)
    if is_chat(context) and explicit.get("question") is None and explicit.get("questions") is None:
        if context[-1]["role"] == "tool":
            return _after_results(engine, context, given)
        context, turn = _split_chat(engine, context, given)
        given = merged(given, turn)
    texts, single = parse_questions(given)
    if isinstance(context, str) and texts and not any(map(str.strip, texts)):
        context = engine.prompts.template.unasked(context)
    source = open_context(engine, context, defaults, explicit)
    tools = Tools.parse(given | {"tools": None} if source.base else given, source.prompt.template)
    questions = _tokenized(engine, source.prompt, texts, tools, given, explicit)
    inquiry = plan_inquiry(engine, *settled(engine, source, questions), questions)
    return replace(inquiry, single=single, tools=tools, messages=source.prompt.template.get("messages", ()))


def settled(engine: Engine, source: Source, questions: Questions) -> tuple[Source, SequenceCeiling | None]:
    """What these questions start from, and how their answers keep to a ceiling."""
    source = resolved(engine, source, _longest(questions), questions[0][1].asked_recall if questions else 0)
    if source.config.max_cache_bytes is None:
        return source, None
    if source.base is not None:
        engine.check(source)
    ceiling = SequenceCeiling(engine.compressor(source.config, source.reading).on(source.base))
    return source if source.base is None else Source.of(source.base), ceiling


def plan_inquiry(
    engine: Engine, source: Source, ceiling: SequenceCeiling | None, questions: Questions, margin: int = 0
) -> Inquiry:
    """Check each question, and choose its source. `margin` is how many tokens are to follow the answer."""
    drafts = engine.can_draft(source.config, source.reading, source.base)
    if any(params.selector is not None for _, params in questions):
        engine.check_selector(source, ceiling)
    if ceiling is not None:
        ceiling.sizes.check(source.n_tokens, answering=True, n_more=_longest(questions, margin))
        drafts &= not ceiling.compressor.config.needs & Needs.STEPS
    start = engine.check(source)
    for prompt, params in questions:
        check_sequence(engine.runner, start + margin, prompt, params, drafts, ceiling)
    if ceiling is not None and not ceiling.sizes.holds(source.n_tokens, _longest(questions, margin)):
        check_compactions(ceiling.compressor, start + _longest(questions, margin))
    shapes = [(start + len(prompt), len(prompt) + params.max_new_tokens) for prompt, params in questions]
    shapes = [max(shapes) for _ in shapes] if source.reading.cache is not None else shapes  # it holds one context
    sources, alike = (
        (_for_question(engine, source, ceiling, *one) for one in shapes or [(start, 0)]),
        dict[Any, Source](),
    )
    # One object for equal ones, whose key is made once.
    return Inquiry(
        [alike.setdefault((one.reading.rope_length, one.reading.room), one) for one in sources], questions, ceiling
    )


def _for_question(engine: Engine, source: Source, ceiling: SequenceCeiling | None, length: int, n_more: int) -> Source:
    """For a prompt that ends at position `length`, in a sequence that may add `n_more` tokens to its context.

    Under a ceiling a context leaves the same room for every question, so that they can share it.
    """
    room = 0 if ceiling is None else ceiling.sizes.tail(source.n_tokens)
    if (context := source.ready) is None:
        reading = source.reading.for_prompt(engine.runner, length)
        fits = ceiling is None or ceiling.sizes.holds(source.n_tokens, min(n_more, room))
        return replace(source, reading=reading if fits else replace(reading, room=room))
    if ceiling is None or ceiling.whole_turn or ceiling.sizes.room(context) >= min(n_more, room):
        return source
    return Source(source.prompt, ceiling.compressor.config, replace(ceiling.compressor.options, room=room), context)


def _longest(questions: Questions, margin: int = 0) -> int:
    return max((len(prompt) + params.max_new_tokens + margin for prompt, params in questions), default=0)


def _tokenized(
    engine: Engine,
    context: ContextPrompt,
    texts: Sequence[str],
    tools: Tools,
    given: Mapping[str, Any],
    explicit: Mapping[str, Any],
) -> Questions:
    prefix = answer_prefix(given)
    for name, text in (("answer_prefix", prefix), *(("the question", one) for one in texts)):
        if engine.prompts.excerpt(text, positions := engine.runner.position_limit) is not text:
            raise ValueError(f"{name} has more tokens than the model's {positions} positions")
    if explicit.get("enable_thinking") is not None and flag(explicit, "enable_thinking") != context.enable_thinking:
        context = engine.prompts.switched(context)
    params = parse_params(engine, given, tools, context.enable_thinking, len(texts))
    prompts = (engine.prompts.question(text, context, prefix, flag(given, "allow_special_tokens")) for text in texts)
    return list(zip(prompts, params, strict=True))


def _after_results(engine: Engine, messages: Messages, given: Mapping[str, Any]) -> Inquiry:
    """Of a chat that ends with the results of tools, those are the question."""
    config, reading, tools = chosen_config(given), parse_reading(given), Tools.parse(given)
    engine.check_config(config, reading)
    thinking, allowed = flag(given, "enable_thinking"), flag(given, "allow_special_tokens")
    turn = Conversation(engine, config, reading, tools, thinking, allowed).turn(None, messages, answer_prefix(given))
    assert turn.written is not None
    if (limit := length_limit(given)) is not None and turn.n_context > limit:
        raise ValueError(f"max_context_length is {limit}, and a chat that ends with results of tools is not truncated")
    source = Source(replace(turn.written.prompt, token_ids=turn.ids[: turn.n_context]), config, reading)
    source = source if config.max_cache_bytes is None else with_system_pinned(engine, source)
    questions = [([*turn.question], parse_params(engine, given, tools, thinking)[0])]
    inquiry = plan_inquiry(engine, *settled(engine, source, questions), questions)
    return replace(inquiry, tools=tools, messages=turn.messages)


def _split_chat(engine: Engine, messages: Messages, given: Mapping[str, Any]) -> tuple[Messages, dict[str, str]]:
    """The last user turn is the question. An assistant turn after it is the start of the answer."""
    history, turn = list(engine.prompts.parsed(messages)), {}
    if history[-1]["role"] == "assistant":
        if given.get("answer_prefix"):
            raise ValueError("give answer_prefix or a last assistant message, not both")
        if chat_images(history[-1:]):
            raise ValueError("a last assistant message is the start of the answer, and cannot hold an image")
        turn["answer_prefix"] = history.pop()["content"]
    if not history or history[-1]["role"] != "user":
        raise ValueError("chat messages must end with a user turn or the results of tools, or come with question=...")
    start, question = engine.prompts.split_turn(history.pop()["content"])
    return [*history, *start], turn | {"question": question}
