"""A conversation whose cache is kept from turn to turn."""

from collections import deque
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from .compress.source import Source
from .config import merged
from .engine import params as decoding
from .engine.batch import Batch
from .engine.engine import Engine
from .engine.sequence import SequenceState
from .frontend.answers import Answers, Stream
from .frontend.conversation import Conversation, Turn, n_held
from .frontend.extending import parse_growth
from .frontend.inquiry import plan_inquiry
from .frontend.options import (
    CONTEXT,
    OTHER_WEIGHTS,
    answer_prefix,
    check_names,
    flag,
    is_chat,
    parse_params,
    parse_reading,
)
from .frontend.reply import Reply
from .frontend.source import parse_source, resolved, with_system_pinned
from .inputs.content import Content, parse_content
from .inputs.history import SYSTEM
from .inputs.prompts import Messages
from .inputs.tools import NAMES as TOOLS
from .inputs.tools import Tools
from .kv.config import CompressionConfig
from .kv.context import CompressedContext
from .kv.stored import snapshot

TURN = decoding.NAMES | TOOLS | {"answer_prefix", "enable_thinking", "allow_special_tokens", "progress", OTHER_WEIGHTS}


class Chat:
    """A conversation. `pipe.chat` starts one.

    A turn reads only its own tokens, and changes the chat only once it is complete.
    """

    def __init__(
        self, engine: Callable[[], Engine], start: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
    ) -> None:
        check_names(explicit, CONTEXT - {"cache"} | TURN, "a chat")
        self._engine, given = engine, merged(defaults, explicit) | {"cache": None}
        self._options = {name: value for name, value in given.items() if name in TURN - {"enable_thinking", "tools"}}
        current = engine()
        params = current.sampling_params(
            {name: value for name, value in self._options.items() if name in decoding.NAMES}
        )
        source = _opening(current, start, defaults, explicit, params.asked_recall)
        self._n_first = source.n_tokens
        self._config: CompressionConfig = replace(source.config, press=snapshot(source.config.press))
        self._reading = replace(source.reading, chunk_size=given.get("prefill_chunk_size"), room=0)
        self._tools = Tools.parse(given, source.prompt.template).notes
        current.prompts.offering(self._tools)
        self._context = current.read(source)

    @property
    def context(self) -> CompressedContext:
        """The chat so far, ready for the next question: to ask, to save, or to start another chat from."""
        return self._context

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns so far, as dicts of `role`, `content` and any `tool_calls`. An image leaves only its place."""
        return deepcopy(self._context.template.get("messages", []))

    def ask(self, question: Content | Messages, **options: Any) -> dict[str, Any]:
        """The usual result. The options are those of decoding and of tools, and replace the chat's own for this turn.

        The question is a string, a list of text and image parts, or a list of messages such as the results of tools.
        """
        stream = self.stream(question, **options)
        deque(stream, maxlen=0)
        assert stream.result is not None
        return stream.result

    def stream(self, question: Content | Messages, **options: Any) -> Stream:
        """The answer in chunks. The turn joins the chat once they are exhausted."""
        check_names(options, TURN, "a turn of a chat: give it to chat()")
        engine, before = self._engine(), self._context
        said: Any = question
        if not is_chat(question):
            said = [{"role": "user", "content": parse_content(question, "the question", engine.processor)}]
        given = merged(self._options, options)
        held, own = engine.adopt(before, flag(given, OTHER_WEIGHTS)), parse_reading(given)
        reading, tools = replace(self._reading, seed=own.seed, progress=own.progress), Tools.parse(given, self._tools)
        thinking = held.enable_thinking if given.get("enable_thinking") is None else flag(given, "enable_thinking")
        [params] = parse_params(engine, given, tools, thinking)
        conversation = Conversation(engine, self._config, reading, tools, thinking, flag(given, "allow_special_tokens"))
        turn = conversation.turn(held, said, answer_prefix(given))
        goes_on = not conversation.is_blank(held) and turn.ids[: turn.n_opening] == [*held.token_ids[: turn.n_opening]]
        base, n_first = (held, self._n_first) if goes_on else (None, turn.n_history)
        conversation = conversation.settled(turn, base, n_first, params.max_new_tokens, params.asked_recall)
        context, margin = _read(conversation, base, turn), conversation.n_closing(turn)
        inquiry = plan_inquiry(engine, Source.of(context), conversation.ceiling, [([*turn.question], params)], margin)
        inquiry = replace(inquiry, tools=tools, messages=turn.messages)
        made: list[CompressedContext] = []

        def finish(sequence: SequenceState, batch: Batch) -> None:
            reply = Reply(engine.prompts, tools, sequence, turn.n_calls).whole().message(inline=True)
            prompt = replace(conversation, thinking=held.enable_thinking).following(turn, reply)
            after = conversation.after(context, prompt.token_ids, sequence.cache, batch)
            made.append(
                replace(after, closing=prompt.closing, enable_thinking=prompt.enable_thinking, template=prompt.template)
            )
            sequence.cache.weighs(after.nbytes)

        def commit() -> None:
            if self._context is not before:
                raise RuntimeError("the chat has gone on while this answer was streamed, so the answer is not kept")
            self._context, self._n_first = made.pop(), n_first

        return Stream(Answers(engine, [inquiry], None, finish), inquiry, commit)


def _read(conversation: Conversation, context: CompressedContext | None, turn: Turn) -> CompressedContext:
    """The context of a turn: the chat's own, unless the turn adds to it or changes how it is written."""
    ceiling = conversation.compressor.ceiling
    for end in sorted({turn.n_history, turn.n_context}):
        ready = context is not None and context.n_tokens == end == n_held(context, turn.ids)
        # The context passes its ceiling if the model is in a wider dtype now.
        if context is None or not ready or (ceiling is not None and ceiling.room(context) < 0):
            context = conversation.read(context, turn, end)
    assert context is not None
    return conversation.before_question(context, turn)


def _opening(
    engine: Engine, start: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any], recall: int | None
) -> Source:
    if not engine.prompts.template.exists:
        raise ValueError("a chat needs a tokenizer with a chat template, and this one has none")
    if isinstance(start, CompressedContext):
        source = parse_growth(engine, start, None, defaults, {**explicit, "tools": None})
    else:
        source = parse_source(engine, _start(engine, start), merged(defaults, explicit) | {"cache": None})
    engine.check(source := resolved(engine, with_system_pinned(engine, source), recall=recall))
    engine.check_growth(source.config)
    if (ceiling := engine.compressor(source.config).ceiling) is None:
        return source
    n_tokens = source.n_tokens
    ceiling.check(n_tokens, answering=True, n_more=None)
    if source.base is not None and ceiling.room(source.base) >= 0:
        return source
    return replace(source, reading=replace(source.reading, room=ceiling.tail(n_tokens)))


def _start(engine: Engine, start: Any) -> Any:
    """For a template without a system role, the system's text begins the first turn of the user."""
    if is_chat(start) and all(one["role"] in SYSTEM for one in start):
        first, *rest = engine.prompts.parsed([*start, {"role": "user", "content": "?"}])
        return start if rest or not isinstance(first["content"], str) else first["content"][:-1]
    return "" if start is None else start
