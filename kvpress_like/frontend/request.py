"""From a call's arguments to checked jobs. Everything that can be refused is refused here, before any model work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..compress.options import PrefillOptions
from ..config import chosen_config, merged, remembered_config
from ..engine import params as decoding
from ..engine.cache import SequenceCeiling
from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..inputs import tools as tooling
from ..inputs.history import count_calls
from ..inputs.prompts import Context, Messages, chat_images
from ..inputs.tools import Tools
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..support.checks import check_type, suggest
from ..support.namesakes import ours
from .conversation import Conversation
from .source import (
    OTHER_WEIGHTS,
    Source,
    flag,
    is_chat,
    length_limit,
    parse_growth,
    parse_reading,
    parse_source,
    with_system_pinned,
)

PREFILL = frozenset({"press", "ratio", "budget", "bits", "prefill_chunk_size", "max_context_length", "cache", "tools"})
PREFILL |= {"codec"}
CONTEXT = PREFILL | {"max_cache_bytes", "enable_thinking", "allow_special_tokens", "seed", "progress"} | {OTHER_WEIGHTS}
CALL = CONTEXT | decoding.NAMES | tooling.NAMES | {"question", "questions", "answer_prefix"}

Questions = list[tuple[list[int], SamplingParams]]
"""For each question, the ids after the context and the options of its answer."""


@dataclass(frozen=True, eq=False)
class Inquiry:
    """One context and its questions."""

    contexts: list[Source | CompressedContext]
    """One for each question, or a lone one. They differ only where a question changes how its context is read."""
    questions: Questions
    single: bool
    ceiling: SequenceCeiling | None = None
    tools: Tools = field(default_factory=Tools)
    n_calls: int = 0
    """The calls of tools in the chat so far."""
    messages: Messages = ()
    """Those of the chat, for citations."""


def check_names(given: Mapping[str, Any], known: frozenset[str], task: str = "compressing") -> None:
    for name in given:
        if name in CALL and name not in known:
            kind = "compressing" if name in CONTEXT else "answering"
            raise TypeError(f"{name!r} is an option of {kind}, and has no effect on {task}")
        if name not in known:
            raise TypeError(f"unknown option {name!r}{suggest(name, known | {'batch_size'})}")


def parse_job(engine: Engine, context: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]) -> Inquiry:
    """`defaults` are the pipeline's, and `explicit` the call's and the item's."""
    check_names(explicit, CALL)
    given = merged(defaults, explicit)
    if is_chat(context) and explicit.get("question") is None and explicit.get("questions") is None:
        if context[-1]["role"] == "tool":
            return _after_results(engine, context, given)
        context, turn = _split_chat(engine, context, given)
        given = merged(given, turn)
    questions, _ = _questions(given)
    if isinstance(context, str) and questions and not any(map(str.strip, questions)):
        context = engine.prompts.template.unasked(context)
    source = open_context(engine, context, defaults, explicit)
    asked = (source.base or source.prompt) if isinstance(source, Source) else source
    tools = Tools.parse(given | {"tools": None} if isinstance(asked, CompressedContext) else given, asked.template)
    sequences, single = parse_questions(engine, asked, tools, given, explicit)
    messages, (start, ceiling) = asked.template.get("messages", ()), settled(engine, source, sequences)
    inquiry = plan_inquiry(engine, start, sequences, single, ceiling)
    return replace(inquiry, tools=tools, n_calls=count_calls(messages), messages=messages)


def _after_results(engine: Engine, messages: Messages, given: Mapping[str, Any]) -> Inquiry:
    """Of a chat that ends with the results of tools, those are the question."""
    config, reading, tools = chosen_config(given), parse_reading(given), Tools.parse(given)
    thinking, allowed = flag(given, "enable_thinking"), flag(given, "allow_special_tokens")
    turn = Conversation(engine, config, reading, tools, thinking, allowed).turn(None, messages, answer_prefix(given))
    assert turn.written is not None
    if (limit := length_limit(given)) is not None and turn.n_context > limit:
        raise ValueError(f"max_context_length is {limit}, and a chat that ends with results of tools is not truncated")
    prompt = replace(turn.written.prompt, token_ids=turn.ids[: turn.n_context])
    source = Source(prompt, config, reading)
    sequences = [([*turn.question], parse_options(engine, given, tools, thinking)[0])]
    if config.max_cache_bytes is not None:
        source = with_system_pinned(engine, source)
    start, ceiling = settled(engine, source, sequences)
    inquiry = plan_inquiry(engine, start, sequences, True, ceiling)
    return replace(inquiry, tools=tools, n_calls=turn.n_calls, messages=turn.messages)


def open_context(
    engine: Engine, context: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
) -> Source | CompressedContext:
    """What a call starts from. Under a ceiling, a compressed context is the base of a source with no tokens."""
    given = merged(defaults, explicit)
    if not isinstance(context, CompressedContext):
        return parse_source(engine, context, given)
    if (size := given.get("max_cache_bytes")) is None:
        return _within_its_ceiling(engine, context, _ready(engine, context, given, explicit), given)
    base = _ready(engine, context, given, {**explicit, "press": None})
    config = remembered_config(engine.runner, base, defaults, {**explicit, "max_cache_bytes": size})
    return Source(engine.prompts.continued("", base), config, parse_reading({**given, "cache": None}), base)


def settled(
    engine: Engine, source: Source | CompressedContext, sequences: Questions
) -> tuple[Source | CompressedContext, SequenceCeiling | None]:
    """What these sequences start from, and how they keep to a ceiling."""
    if not isinstance(source, Source):
        return source, None
    n_more = max((len(prompt) + options.max_new_tokens for prompt, options in sequences), default=0)
    source = source.settled(engine, n_more, sequences[0][1].asked_recall if sequences else 0)
    if source.config.max_cache_bytes is None:
        return source, None
    if source.base is None:
        return source, SequenceCeiling(engine.growth(source.config, source.reading))
    return source.base, SequenceCeiling(engine.growth(source.checked(engine).config, source.reading).on(source.base))


def parse_questions(
    engine: Engine, context: Context, tools: Tools, given: Mapping[str, Any], explicit: Mapping[str, Any]
) -> tuple[Questions, bool]:
    """The sequences, and whether there was one `question` and no list."""
    questions, single = _questions(given)
    prefix = answer_prefix(given)
    for name, text in (("answer_prefix", prefix), *(("the question", one) for one in questions)):
        if engine.prompts.excerpt(text, positions := engine.runner.position_limit) is not text:
            raise ValueError(f"{name} has more tokens than the model's {positions} positions")
    if explicit.get("enable_thinking") is not None and flag(explicit, "enable_thinking") != context.enable_thinking:
        context = engine.prompts.switched(context)
    options = parse_options(engine, given, tools, context.enable_thinking, len(questions))
    prompts = (engine.prompts.question(q, context, prefix, flag(given, "allow_special_tokens")) for q in questions)
    return list(zip(prompts, options, strict=True)), single


def plan_inquiry(
    engine: Engine,
    source: Source | CompressedContext,
    sequences: Questions,
    single: bool,
    ceiling: SequenceCeiling | None = None,
    margin: int = 0,
) -> Inquiry:
    """Check each sequence, and choose its context. `margin` is how many tokens are to follow the answer."""
    if isinstance(source, Source):
        n_tokens, rolls_back = len(source.prompt.token_ids), engine.supports_rollback(source.config, source.reading)
    else:
        n_tokens, rolls_back = source.n_tokens, source.supports_rollback
    if any(options.selector is not None for _, options in sequences):
        _check_selectable(engine, source, ceiling)
    if ceiling is not None:
        most = max((len(prompt) + options.max_new_tokens + margin for prompt, options in sequences), default=0)
        ceiling.sizes.check(n_tokens, answering=True, n_more=most)
        rolls_back &= not ceiling.growth.config.needs & Needs.STEPS
    start = (
        engine.check(source.config, source.reading, n_tokens) if isinstance(source, Source) else source.next_position
    )
    for prompt, options in sequences:
        engine.check_sequence(start + margin, prompt, options, rolls_back, ceiling)
    if ceiling is not None and not ceiling.sizes.holds(n_tokens, most):
        ceiling.growth.check_replays(start + most)
    shapes = [(start + len(prompt), len(prompt) + options.max_new_tokens) for prompt, options in sequences] or [
        (start, 0)
    ]
    if isinstance(source, Source) and source.reading.cache is not None:  # it holds one context
        shapes = [max(shapes)] * len(shapes)
    contexts, alike = [_for_sequence(engine, source, ceiling, *shape) for shape in shapes], dict[Any, Source]()
    for i, one in enumerate(contexts):
        if isinstance(one, Source):  # one object for equal ones, whose key is made once
            contexts[i] = alike.setdefault((one.reading.rope_length, one.reading.room), one)
    return Inquiry(contexts, sequences, single, ceiling)


def _check_selectable(engine: Engine, source: Source | CompressedContext, ceiling: SequenceCeiling | None) -> None:
    if isinstance(source, Source):
        why, steps = engine.limitation(source.config, source.reading), source.config.needs & Needs.STEPS
    else:
        why, steps = engine.limitation(CompressionConfig(), PrefillOptions(), source), source.decode_press
    if steps or ceiling is not None:
        why = "a decode-time press or a ceiling changes the entries while it answers. Compress first, and then ask"
    if why:
        raise ValueError(f"selector cannot be used here: {why}")


def _for_sequence(
    engine: Engine, source: Source | CompressedContext, ceiling: SequenceCeiling | None, length: int, n_more: int
) -> Source | CompressedContext:
    """For a prompt that ends at position `length`, in a sequence that may add `n_more` tokens to its context.

    Under a ceiling a context leaves the same room for every question, so that they can share it.
    """
    if isinstance(source, Source):
        reading, n_tokens = engine.for_prompt(source.reading, length), len(source.prompt.token_ids)
        if ceiling is not None and not ceiling.sizes.holds(n_tokens, min(n_more, room := ceiling.sizes.tail(n_tokens))):
            reading = replace(reading, room=room)
        return source if reading is source.reading else replace(source, reading=reading)
    if ceiling is None or ceiling.whole_turn:
        return source
    if ceiling.sizes.room(source) >= min(n_more, room := ceiling.sizes.tail(source.n_tokens)):
        return source
    growth = ceiling.growth
    return Source(engine.prompts.continued("", source), growth.config, replace(growth.options, room=room), source)


def _questions(given: Mapping[str, Any]) -> tuple[Sequence[str], bool]:
    question, questions = given.get("question"), given.get("questions")
    if questions is None:
        question = "" if question is None else question
        check_type("question", question, str, "a string (for several, use questions=[...])")
        return [question], True
    if question is not None:
        raise ValueError("give question or questions, not both")
    questions = questions.tolist() if hasattr(questions, "tolist") else questions
    if not isinstance(questions, list | tuple) or not all(isinstance(one, str) for one in questions):
        raise TypeError(f"questions must be a list of strings (for one, use question=...), not {questions!r:.60}")
    return questions, False


def answer_prefix(given: Mapping[str, Any]) -> str:
    prefix = "" if given.get("answer_prefix") is None else given["answer_prefix"]
    check_type("answer_prefix", prefix, str, "a string")
    return prefix


def parse_options(
    engine: Engine, given: Mapping[str, Any], tools: Tools, thinking: bool, count: int = 1
) -> list[SamplingParams]:
    """For each of so many answers."""
    own = {name: value for name, value in given.items() if name in decoding.NAMES}
    own["grammar"] = engine.grammars.reply(tools, own.pop("json_schema", None), thinking)
    budgets = own.get("max_new_tokens")
    if not isinstance(budgets, list | tuple):
        return [engine.options(own)] * count
    if len(budgets) != count:
        raise ValueError(f"max_new_tokens has {len(budgets)} values for {count} questions")
    return [engine.options(own | {"max_new_tokens": budget}) for budget in budgets]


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
    engine.check(CompressionConfig(press), PrefillOptions(), 0)
    if ours(press).needs & (Needs.LAYERS | Needs.CONTEXT | Needs.HOOK) or context.decode_press:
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
    return parse_growth(engine, ready, None, {}, options).compressed(engine)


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
