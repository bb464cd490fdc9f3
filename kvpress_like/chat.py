"""A conversation whose cache is kept from turn to turn."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from .compress.contexts import n_shared
from .compress.growth import Growth
from .compress.options import Variant, snapshot
from .config import merged
from .engine import params as decoding
from .engine.batch import Batch
from .engine.cache import SequenceCeiling
from .engine.engine import Engine
from .engine.sequence import SequenceState
from .frontend.answers import Answers, Stream
from .frontend.request import CONTEXT, check_names, parse_rows, plan_inquiry
from .frontend.source import OTHER_WEIGHTS, Source, flag, parse_growth, parse_reading, parse_source, with_system_pinned
from .inputs.content import Content, parse_content, with_text
from .inputs.reasoning import REASONING
from .kv.context import CompressedContext

TURN = decoding.NAMES | {"answer_prefix", "enable_thinking", "allow_special_tokens", "progress", OTHER_WEIGHTS}


class Chat:
    """A conversation. `pipe.chat` starts one.

    A turn reads only its own tokens, and changes the chat only once it is complete.
    """

    def __init__(
        self, engine: Callable[[], Engine], start: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
    ) -> None:
        check_names(explicit, CONTEXT - {"cache"} | TURN, "a chat")
        self._engine, given = engine, merged(defaults, explicit) | {"cache": None}
        self._options = {name: value for name, value in given.items() if name in TURN - {"enable_thinking"}}
        source = _opening(current := engine(), start, defaults, explicit)
        current.options({name: value for name, value in self._options.items() if name in decoding.NAMES})
        self._variant: Variant = replace(source.variant, press=snapshot(source.variant.press))
        self._context = source.make(current)

    @property
    def context(self) -> CompressedContext:
        """The chat so far, ready for the next question: to ask, to save, or to start another chat from."""
        return self._context

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns so far, each a dict of `role` and `content`. Of an image, only its place is kept."""
        return deepcopy(self._context.template.get("messages", []))

    def ask(self, question: Content, **options: Any) -> dict[str, Any]:
        """The usual result. The options are those of decoding, and replace the chat's own for this turn.

        The question is a string, or a list of text and image parts.
        """
        stream = self.stream(question, **options)
        deque(stream, maxlen=0)
        assert stream.result is not None
        return stream.result

    def stream(self, question: Content, **options: Any) -> Stream:
        """The answer in chunks. The turn joins the chat once they are exhausted."""
        check_names(options, TURN, "a turn of a chat: give it to chat()")
        engine, before = self._engine(), self._context
        images, question = engine.prompts.split_turn(parse_content(question, "the question", engine.processor))
        given = merged(self._options, options) | {"question": question}
        context = engine.adopt(before, flag(given, OTHER_WEIGHTS))
        growth = engine.growth(self._variant, parse_reading(given))
        if growth.ceiling is not None and growth.ceiling.room(context) < 0:  # the model is in a wider dtype now
            growth.ceiling.check(context.n_tokens, answering=True, n_more=None)
            context = growth.extended(context, room=growth.ceiling.tail(context.n_tokens))
        shown = _with_images(engine, growth, context, images[0]["content"], given) if images else None
        rows, _ = parse_rows(engine, context if shown is None else shown.prompt, given, options)
        context = context if shown is None else shown.make(engine)
        turn = _Turn(engine, growth, context, question, given)
        ceiling = None if growth.ceiling is None else SequenceCeiling(growth, whole_turn=True)
        inquiry = plan_inquiry(engine, context, rows, True, ceiling, turn.margin)

        def commit() -> None:
            if self._context is not before:
                raise RuntimeError("the chat has gone on while this answer was streamed, so the answer is not kept")
            self._context = turn.after

        return Stream(Answers(engine, [inquiry], None, turn.finish), inquiry, commit)


def _opening(engine: Engine, start: Any, defaults: Mapping[str, Any], explicit: Mapping[str, Any]) -> Source:
    if not engine.prompts.template.exists:
        raise ValueError("a chat needs a tokenizer with a chat template, and this one has none")
    if isinstance(start, CompressedContext):
        source = parse_growth(engine, start, None, defaults, explicit)
    else:
        source = parse_source(engine, "" if start is None else start, merged(defaults, explicit) | {"cache": None})
    engine.check_growth(source.variant, source.base)
    source = with_system_pinned(engine, source)
    if (ceiling := engine.growth(source.variant).ceiling) is None:
        return source
    n_tokens = len(source.prompt.token_ids) if source.base is None else source.base.n_tokens
    ceiling.check(n_tokens, answering=True, n_more=None)
    if source.base is not None and ceiling.room(source.base) >= 0:
        return source
    return replace(source, reading=replace(source.reading, room=ceiling.tail(n_tokens)))


def _with_images(
    engine: Engine, growth: Growth, context: CompressedContext, parts: Content, given: Mapping[str, Any]
) -> Source:
    """A turn as far as its last image. That is read like a document, since only a prefill can take an image."""
    reading = {name: given[name] for name in ("seed", "progress", "allow_special_tokens") if name in given}
    source = parse_growth(engine, context, parts, {}, vars(growth.variant) | reading)
    total = context.n_tokens + len(source.prompt.token_ids)
    room = 0 if growth.ceiling is None else growth.ceiling.tail(total)
    return replace(source, variant=growth.variant, reading=replace(source.reading, room=room))


@dataclass
class _Turn:
    """From a row that has ended to the context that the next turn starts from."""

    engine: Engine
    growth: Growth
    after: CompressedContext
    """The chat before this turn, until `finish` has run."""
    question: str
    given: Mapping[str, Any]

    @property
    def margin(self) -> int:
        """About how many tokens the template writes after an answer."""
        return len(self.engine.prompts.encode(self.after.closing)) + 2

    def finish(self, row: SequenceState, batch: Batch) -> None:
        prompts, before, allowed = self.engine.prompts, self.after, flag(self.given, "allow_special_tokens")
        history, document = before.template.get("messages", []), prompts.open_text(before)
        reply = (self.given.get("answer_prefix") or "") + _reply(row)
        said = [
            {"role": "user", "content": with_text(document, self.question)},
            {"role": "assistant", "content": reply},
        ]
        old, _ = prompts.written(history, document, before.enable_thinking, allowed)
        new, prompt = prompts.written([*history, *said], "", before.enable_thinking, allowed)
        if new.startswith(old):
            ids = self._as_spoken(row, prompts.encode(new[len(old) :], after=before.template.get("after", "")))
        elif self.engine.runner.after_images(before.token_ids):
            raise ValueError("this model's template rewrites an earlier turn, which a chat with images cannot follow")
        else:  # the template has rewritten an earlier turn
            ids = prompts.encode_start(new)
            before = self.engine.rewound(before, n_shared(before.token_ids, ids), lambda: self.growth)
            ids = ids[before.n_tokens :]
        after = self.growth.after_turn(before, row.cache.finish(batch, before, ids))
        self.after = replace(after, template={**prompt.template, "open_at": after.n_tokens})
        row.cache.weighs(after.nbytes)

    def _as_spoken(self, row: SequenceState, ids: Sequence[int]) -> Sequence[int]:
        """The ids of the turn as the template writes it, but the model's own where they spell the same text."""
        decode, text = self.engine.prompts.decode, self.engine.prompts.decode(ids)
        asked = decode(row.prompt)
        if isinstance(row.stop, str) or not text.startswith(said := asked + row.answer.text):
            return ids
        spoken = [*row.prompt, *row.token_ids[: None if row.stop is None else -1]]
        endings = (ids[at:] for at in range(len(ids), max(0, len(ids) - 8 * self.margin), -1))
        return next(
            ([*spoken, *end] for end in endings if decode([*row.prompt, *end]) == asked + text[len(said) :]), ids
        )


def _reply(row: SequenceState) -> str:
    """A template finds the reasoning by its marker. Where the answer does not show one, it gets the rest alone."""
    text, (reasoning, final) = row.answer.text, row.answer.split()
    return final if reasoning and not any(marker in text for marker in REASONING.values()) else text
