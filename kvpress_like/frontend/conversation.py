"""The one conversation, which `pipe.chat` and the server's routes wrap.

A turn is four calls: `turn` gives the prompt's tokens, `read` makes its context from one that holds the first of them,
a sequence answers under `ceiling`, and `after` makes the context that the next turn starts from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch

from ..compress.ceiling import Ceiling
from ..compress.compaction import after_turn
from ..compress.compressor import Compressor
from ..compress.contexts import n_shared
from ..compress.options import PrefillOptions
from ..compress.source import Source
from ..config import resolve
from ..engine.batch import Batch
from ..engine.cache import SequenceCache, SequenceCeiling
from ..engine.engine import Engine
from ..inputs.content import joined, text_of
from ..inputs.errors import OptionError, TooLongError
from ..inputs.history import adapted, count_calls
from ..inputs.prompts import Allowed, ContextPrompt, Messages, Prompts, chat_images, open_turn
from ..inputs.tools import Tools
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..model.vision.images import ImageToken, carrying
from .lengths import capacity
from .transcript import Transcript, Written, stand_ins

# Of a prompt in one piece, the question is the last paragraph if that is short, and else a fixed number of tokens.
PARAGRAPH_TOKENS, TAIL_TOKENS = 256, 64


@dataclass(frozen=True)
class Turn:
    """A prompt. The counts are of its first tokens."""

    ids: Sequence[int]
    n_context: int
    """Those that are compressed. The rest is the question."""
    n_history: int
    """Those that are read first. Any others of the context are this turn's own: images, or most of a long message."""
    n_opening: int
    """The template's own."""
    written: Written | None = None
    """The chat before the last messages. A plain completion has none."""
    asked: Messages = ()
    """The last messages: a user's turn, or the results of tools. With none, no turn follows this one."""
    prefix: str = ""
    """The start of the answer."""
    merged: Sequence[int] = ()
    """The prompt as later turns will have it, if the question's first token merges with the context's last."""

    @cached_property
    def n_kept(self) -> int:
        """Those of the context that the question follows."""
        return n_shared(self.ids[: self.n_context], self.merged) if self.merged else self.n_context

    @property
    def answered(self) -> Sequence[int]:
        """The tokens that the answer follows."""
        return self.merged or self.ids

    @property
    def question(self) -> Sequence[int]:
        return self.answered[self.n_kept :]

    @property
    def is_first(self) -> bool:
        return self.written is not None and not any(one["role"] == "assistant" for one in self.written.recent)

    @property
    def messages(self) -> Messages:
        return [*(self.written.messages if self.written else ()), *self.asked]

    @property
    def n_calls(self) -> int:
        """The calls of tools in the chat so far."""
        return count_calls(self.messages)


@dataclass(frozen=True)
class Conversation:
    """How one chat is written and compressed. It holds no context, so it serves those who keep theirs anywhere."""

    engine: Engine
    config: CompressionConfig
    reading: PrefillOptions
    tools: Tools = field(default_factory=Tools)
    thinking: bool = False
    allow_special_tokens: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""

    @cached_property
    def prompts(self) -> Prompts:
        plain = self.engine.prompts
        return (plain.using(**self.variables) if self.variables else plain).offering(self.tools.notes)

    @cached_property
    def compressor(self) -> Compressor:
        return self.engine.compressor(self.config, self.reading)

    @property
    def ceiling(self) -> SequenceCeiling | None:
        """How an answer keeps to `max_cache_bytes`."""
        return None if self.config.max_cache_bytes is None else SequenceCeiling(self.compressor, whole_turn=True)

    @property
    def allowed(self) -> Allowed:
        return self.allow_special_tokens or getattr(self.config.method, "control_tokens", ())

    @cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self.engine, self.prompts, self.thinking, self.allowed, self.check_size)

    # From messages to tokens

    def turn(self, held: CompressedContext | None, messages: Messages, prefix: str = "") -> Turn:
        """The prompt in which these messages follow all that a context holds.

        A last message of the assistant's is the start of the answer, unless it calls tools.
        """
        said = [*self.prompts.checked(messages, held.template.get("messages", [])[-1:] if held else ())]
        if said[-1]["role"] == "assistant" and not said[-1].get("tool_calls"):
            if prefix:
                raise ValueError("give answer_prefix or a last assistant message, not both")
            if not isinstance(prefix := said.pop()["content"], str) or not said:
                why = "may end with the start of an answer only if it is text and follows a message"
                raise OptionError("messages", why)
        self.check_size([*said, {"role": "user", "content": prefix}])
        old = None if held is None or self.is_blank(held) else self._transcript.of(held)
        said = said if old else [*adapted(said, self.prompts.template)]
        if old and old.prompt.enable_thinking != self.thinking and not old.prompt.template.get("awaits"):
            self.prompts.switched(old.prompt)  # it refuses a switch that would have the whole chat read again
        plain = old and (old.document or not (old.prompt.template.get("awaits") or "name" in said[0]))
        if old and plain and len(said) == 1 and said[0]["role"] == "user":
            return self._next_question(old, said[0], prefix)
        if old and old.document:
            if said[0]["role"] != "user":
                raise OptionError("messages", "must begin with a user turn, which follows the context's text")
            said[0] = {**said[0], "content": joined(old.document, said[0]["content"])}
        if said[-1]["role"] != "user":
            return self._after_results(old, said, prefix)
        start, question = self.prompts.split_turn(said[-1]["content"])
        transcript = replace(self._transcript, prompts=self.prompts.asked_by(said[-1].get("name")))
        written = transcript.write(old, said[:-1], start[0]["content"] if start else "")
        return self._asking(written, len(written.prompt.token_ids), said[-1], question, prefix)

    def completion(self, held: CompressedContext | None, ids: Sequence[int], n_opening: int) -> Turn:
        """The prompt of a text that goes through no template."""
        before = held.token_ids if held else ()
        n_context = len(before) + self._question_start(ids, n_opening, len(ids))
        return Turn([*before, *ids], n_context, n_context, self.prompts.n_opening(held) if held else n_opening)

    def is_blank(self, context: CompressedContext) -> bool:
        """Whether it holds only the template's opening, so that a first turn begins anew."""
        notes = context.template
        return not (notes.get("messages") or "open" in notes) and context.n_tokens <= self.prompts.n_opening(context)

    def check_size(self, text: str | Messages) -> None:
        """Refuse what cannot fit without tokenizing all of it, which takes seconds for megabytes."""
        excerpt, positions = self.prompts.excerpt, self.engine.runner.position_limit
        if positions is None or excerpt(text, positions) is text:
            return
        most = capacity(self.engine, self.config, self.reading)
        # What a chunked prefill reads beyond the positions is followed by a question.
        if most == positions or (most is not None and excerpt(text, most + positions) is not text):
            raise TooLongError(f"the prompt is longer than the model's maximum context length of {positions} tokens")

    def _next_question(self, old: Written, message: Mapping[str, Any], prefix: str) -> Turn:
        """The message ends the user's turn that the context has begun."""
        (start, question), n_history = self.prompts.split_turn(message["content"]), len(old.prompt.token_ids)
        if self.prompts.offering(old.prompt.template) is not self.prompts:
            old = self._transcript.write(old, [], old.document)
            n_history = len(old.prompt.token_ids)
        if start:
            more = self.prompts.continued_with_images(start[0]["content"], old.prompt, self.allow_special_tokens)
            ids = [*old.prompt.token_ids, *more.token_ids]
            notes = {**more.template, **open_turn([old.document, start[0]["content"]], len(ids))}
            old = self._transcript.of(replace(more, token_ids=ids, template=notes))
        return self._asking(old, n_history, message, question, prefix)

    def _asking(self, written: Written, n_history: int, message: Mapping[str, Any], text: str, prefix: str) -> Turn:
        prompts, context, allowed = self.prompts, written.prompt, self.allow_special_tokens
        framed = context if context.enable_thinking == self.thinking else prompts.switched(context)
        n_context, asking = len(context.token_ids), prompts.question_text(text, framed, prefix, allowed)
        ids = [*context.token_ids, *prompts.encode(asking, after=framed.template.get("after", ""))]
        merged = self._transcript.spliced(written, written.text + asking, ()) or ids
        lone = not (written.messages or written.document)
        ids = merged if lone else ids
        if lone or self._outgrows_ceiling(len(ids) - n_context, len(ids)):
            end = len(ids) - len(prompts.question("", framed, prefix, allowed))
            n_context = self._question_start(ids, n_context, end) or (0 if lone and not self.tools.shown else n_context)
        asked = [{**message, "content": joined(written.document, text)}]
        turn = Turn(ids, n_context, n_context if lone else n_history, context.n_opening, written, asked, prefix)
        if merged == ids or n_context != len(context.token_ids):
            return turn
        # The context gives up its last token now. Otherwise the whole turn would be read again once it is history.
        return replace(turn, merged=merged) if self.engine.can_cut(self.config, self.reading, n_context) else turn

    def _after_results(self, old: Written | None, said: Messages, prefix: str) -> Turn:
        """Of tools. Any other last message that is not the user's is written in the same way."""
        first = len(said) - max(1, sum(1 for _ in takewhile(lambda one: one["role"] == "tool", reversed(said))))
        written = self._transcript.write(old, said[:first], asked=(asked := said[first:]))
        whole = adapted([*written.recent, *asked], self.prompts.template)
        text = self.prompts.with_last(whole, self.thinking, self.allowed, prefix)[len(written.text) :]
        self.check_size(text)
        images = chat_images(asked)
        question = carrying(self.prompts.encode(text, after=written.prompt.template["after"]), images)
        ids, n_history = [*written.prompt.token_ids, *question], len(written.prompt.token_ids)
        n_context = n_history + max((at + 1 for at, one in enumerate(question) if type(one) is ImageToken), default=0)
        if not written.messages and not images:  # such as a system message alone
            n_context = n_history = self._question_start(ids, n_history, len(ids))
        return Turn(ids, n_context, n_history, written.prompt.n_opening, written, asked, prefix)

    def _outgrows_ceiling(self, n_question: int, n_tokens: int) -> bool:
        """Whether a question is too long to stay whole. That does not hang on a press that is yet to be chosen."""
        config = CompressionConfig(max_cache_bytes=self.config.max_cache_bytes) if self.config.chosen else self.config
        return bool(config.max_cache_bytes) and 2 * n_question > Ceiling(self.engine.runner, config).tokens(n_tokens)

    def _question_start(self, ids: Sequence[int], first: int, end: int) -> int:
        """Where to split a prompt whose user's text is `ids[first:end]`; 0 if none of that text is context."""
        decode = self.prompts.decode
        for at in range(end - 1, max(first, end - PARAGRAPH_TOKENS - 1), -1):
            before = decode(ids[max(first, at - 4) : at]).replace("\r", "").rstrip(" \t")
            if before.endswith("\n\n") and decode(ids[at:end]).strip():
                return at
        return end - TAIL_TOKENS if end - first > TAIL_TOKENS else 0

    # From tokens to contexts

    def settled(
        self,
        turn: Turn,
        base: CompressedContext | None = None,
        n_first: int | None = None,
        n_answer: int = 0,
        recall: int | None = None,
    ) -> "Conversation":
        """With what was left to us chosen, and the system message pinned. See `resolve` for the arguments."""
        ids, n_more = turn.ids[base.n_tokens if base else 0 :], n_answer + self.n_closing(turn)
        config = resolve(self.engine.runner, self.config, ids, base, n_first, n_more, recall)
        n_pinned = self.prompts.n_system(turn.written.prompt) if config.press is not None and turn.written else 0
        earlier = turn.written.messages if turn.written and config.max_cache_bytes and "press" in config.chosen else ()
        results = [text_of(one["content"]) for one in earlier if one["role"] == "tool"]
        return replace(self, config=config, reading=replace(self.reading, n_pinned=n_pinned, old_results=results))

    def n_closing(self, turn: Turn) -> int:
        """About the tokens that the template writes after an answer."""
        return len(self.prompts.encode(turn.written.prompt.closing)) + 2 if turn.written else 0

    def read(self, base: CompressedContext | None, turn: Turn, end: int) -> CompressedContext:
        """The context of the prompt's first tokens. `base` serves as far as it holds the same ones."""
        ids, ceiling = turn.ids[:end], self.compressor.ceiling
        base = None if base is None else self.rewound(base, ids)
        first = 0 if base is None else base.n_tokens
        if base is not None and first < end <= turn.n_history and self.stays_whole(turn, first, end):
            with torch.inference_mode():
                cache = SequenceCache(base, ids[first:], self.reading.seed)
                return self.after(base, ids, cache, Batch(self.engine.backend))
        room, n_pinned = 0 if ceiling is None else ceiling.tail(end), min(self.reading.n_pinned, end)
        prompt = ContextPrompt(ids[first:], "", min(turn.n_opening, end), self.thinking, {"n_opening": turn.n_opening})
        source = Source(prompt, self.config, replace(self.reading, room=room, n_pinned=n_pinned), base)
        self.engine.check(source)
        return self.engine.read(source)

    def before_question(self, context: CompressedContext, turn: Turn) -> CompressedContext:
        """The turn's context, without the last tokens that merge with the question's first."""
        return self.rewound(context, turn.merged) if turn.merged else context

    def after(
        self, before: CompressedContext, ids: Sequence[int], cache: SequenceCache, batch: Batch
    ) -> CompressedContext:
        """The context of the `following` ids, once an answer to `before` has ended. Its cache holds most of the new."""
        # Where the history alone has given way to this turn, it need not do so again.
        before = self.rewound(cache.context if cache.context.n_tokens == before.n_tokens else before, ids)
        grown = cache.finish(batch, before, ids[before.n_tokens :])
        return after_turn(self.compressor.on(grown), before, grown)

    def following(self, turn: Turn, reply: Mapping[str, Any]) -> ContextPrompt:
        """The chat with the turn and its reply, up to the next question, or to the results of the reply's calls."""
        assert turn.written is not None
        said = [*turn.asked, {**reply, "content": turn.prefix + reply["content"]}]
        return self._transcript.write(turn.written, said, asked=stand_ins(said)).prompt

    def rewound(self, context: CompressedContext, ids: Sequence[int]) -> CompressedContext:
        """Without its tokens from the first that these do not have."""
        count = n_held(context, ids)
        return context if count == context.n_tokens else self.engine.rewound(context, count, lambda: self.compressor)

    def stays_whole(self, turn: Turn, first: int, end: int) -> bool:
        """Whether these tokens of a chat are few enough that a ratio or a budget presses only those before them."""
        budget = self.config.final_budget(end) if turn.written and not self.config.max_cache_bytes else None
        return 2 * (end - first) <= (budget or 0) and not self.engine.runner.after_images(turn.ids[first:end])

    def keeps_all(self, n_tokens: int) -> bool:
        """Whether a context of this length loses no entry."""
        if self.config.max_cache_bytes is not None and (ceiling := self.compressor.ceiling):
            return ceiling.holds(n_tokens, ceiling.tail(n_tokens))
        return self.config.press is None or (self.config.final_budget(n_tokens) or 0) >= n_tokens


def n_held(context: CompressedContext, ids: Sequence[int]) -> int:
    """How many of these first tokens a context has. It keeps an image's as plain ids."""
    same = tuple(ids[: context.n_tokens]) == context.token_ids
    return context.n_tokens if same else n_shared(context.token_ids, [*map(int, ids)])
