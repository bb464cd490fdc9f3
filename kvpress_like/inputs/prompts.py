"""From a user's text to the token ids of a prompt."""

import copy
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate, islice, takewhile
from typing import Any, Protocol

from ..kv.texts import Text
from ..model.vision.images import Image, carrying, written_out
from ..model.vision.processor import ImageProcessor
from .content import (
    AN_IMAGE,
    Content,
    as_parts,
    images_of,
    map_text,
    parse_content,
    split_last_text,
    text_of,
    with_text,
    without_images,
)
from .errors import OptionError
from .excerpt import Messages, chat_excerpt, cut_chat, excerpt
from .history import SYSTEM, adapted, normalized
from .reasoning import ANALYSIS, CHANNEL, MARKERS, REASONING, left_open, reasoning_end
from .template import Template
from .tokens import Tokenizing
from .tool_calls import BARE_JSON, CallFormat, call_formats
from .tools import for_template

JOINT = ("lead", "after", "trim")  # the notes on how text joins onto the template's own
Allowed = bool | Sequence[str]
"""The control tokens that act in a user's text: all, none, or those listed."""


@dataclass(frozen=True)
class ContextPrompt:
    """The part of a prompt that is compressed."""

    token_ids: Sequence[int]
    closing: str
    """The template's text between the question and the answer."""
    n_opening: int = 0
    """How many of the first tokens are the template's."""
    enable_thinking: bool = False
    template: Mapping[str, Any] = field(default_factory=dict)
    """How a question joins on, as JSON. Any key may be missing.

    `lead`: the template's spaces before it, which belong to its first token. `after`: the control token that it
    follows. `trim`: whether it loses its leading whitespace. `switched`: the closing with the other `enable_thinking`,
    or None if that would change the context. `messages`: the chat's turns so far. `open_at`: the token at which the
    text of the unfinished user turn begins, after those messages. `open`: that turn's parts before that token, if it
    has images. `awaits`: the chat ends with calls of tools, and goes on with their results. `n_opening`: as above.
    `tools`: the functions on offer. `shown`: the names of those that the prompt tells of, unless it tells of all.
    """
    texts: Sequence[Text] | None = None
    """Those of the context that it makes; None leaves them as they are."""


class Context(Protocol):
    """What a question needs of a context, compressed or not."""

    @property
    def closing(self) -> str: ...
    @property
    def enable_thinking(self) -> bool: ...
    @property
    def template(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class AnswerStart:
    """What the text of an answer depends on, besides its tokens."""

    after: Sequence[int] = ()
    """Tokens to decode it after, if it goes on from a text: SentencePiece drops the space that a text starts with."""
    reasoning: str = ""
    """The marker of the reasoning that the prompt has opened."""
    channels: Mapping[int, str] = field(default_factory=dict)
    """The tokens that frame gpt-oss's messages, by id."""
    invited: str = ""
    """The marker of the reasoning that the model is asked to open itself."""
    begun: bool = False
    """Whether the prompt holds the end of the reasoning, or the start of the answer."""


class Prompts(Tokenizing):
    """The prompt is opening + context, then question + closing + answer prefix, the two parts tokenized apart."""

    def __init__(self, tokenizer: Any, processor: ImageProcessor | str = "there is no processor") -> None:
        """Without a `processor` for images, the string says why there is none."""
        self.processor = processor
        for_parts = None if isinstance(processor, str) else processor.template_for(tokenizer)
        self.template = Template(tokenizer, for_parts=for_parts)
        # A processor adds the first token if its template does not write it.
        self._bos = tokenizer.encode("")[:1] if self.template.for_parts else []
        markup = self.template.markup()
        super().__init__(tokenizer, markup + "".join(MARKERS))
        known = f"{markup}{getattr(tokenizer, 'chat_template', '')}{''.join(self.control_ids)}"
        self.thinks = any(marker in known for marker in MARKERS) or "<|channel|>" in self.control_ids
        """Whether the template or the vocabulary has a marker of reasoning."""
        names = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
        self._channels = {self.control_ids[n]: n for n in names} if self.control_ids.keys() >= {*names} else {}
        framed = self._channels and "<|channel|>" in markup
        sources = (f"{markup}{self.template.source}", known)  # a vocabulary may have markers that it does not use
        found = (marker for source in sources for marker in REASONING if marker in source)
        self.reasoning_marker = ANALYSIS if framed else next(found, "")
        self.tool_notes: Mapping[str, Any] = {}
        self.latest_offer: Prompts | None = None  # a chat offers the same tools turn after turn

    def using(self, **variables: Any) -> "Prompts":
        """The same with more variables for the template. Their strings are a user's text."""
        prompts, escaped = copy.copy(self), {**self.template.variables, **self._escape_all(variables, ())}
        prompts.template, prompts.latest_offer = Template(self.tokenizer, escaped, self.template.for_parts), None
        return prompts

    def offering(self, notes: Mapping[str, Any]) -> "Prompts":
        """The same with the tools of a context's notes."""
        own = {name: notes[name] for name in ("tools", "shown") if name in notes}
        for known in filter(None, (self, self.latest_offer)):
            if repr(known.tool_notes) == repr(own):  # a template writes the keys in their order
                return known
        if own and not self.template.exists:
            raise OptionError("tools", "cannot be used, since the model's chat template has no place for them")
        prompts = self.using(tools=for_template(own) or None)
        prompts.tool_notes, self.latest_offer = own, prompts
        return prompts

    @cached_property
    def call_formats(self) -> tuple[CallFormat, ...]:
        """The model's ways to call a tool, as far as they are known."""
        return call_formats(self.tokenizer)

    def formats_for(self, enforced: bool) -> tuple[CallFormat, ...]:
        """Those in which a reply is read. A grammar can enforce only one whose arguments are JSON."""
        formats = self.call_formats or (BARE_JSON,)
        return formats if not enforced else formats[:1] if formats[0].written else (BARE_JSON,)

    def asked_by(self, name: str | None) -> "Prompts":
        """The same for a question whose message has this `name`."""
        if not name:
            return self
        prompts = copy.copy(self)
        prompts.template = copy.copy(self.template)
        prompts.template.asker = {"name": self.escape(name)}
        return prompts

    def frame(self, enable_thinking: bool = False) -> tuple[str, str]:
        """The text before and after the content of a lone user message."""
        return self.template.around([], "", enable_thinking)

    def excerpt(self, context: str | Messages, n_tokens: int | None) -> str | Messages:
        """A start of the context that has more than `n_tokens`, or else the same object. It costs no more than that."""
        if n_tokens is None:
            return context
        if isinstance(context, str):
            return excerpt(self.tokenizer, context, n_tokens)
        if not (images := chat_images(context)):
            return chat_excerpt(self.tokenizer, context, n_tokens)
        text = "\n".join(text_of(message["content"]) for message in context)
        too_many = any(total > n_tokens for total in accumulate(image.n_tokens for image in images))
        return [] if too_many or excerpt(self.tokenizer, text, n_tokens) is not text else context

    def checked(self, messages: Messages, calling: Messages = ()) -> Messages:
        """In the form that the other methods take. Results of tools may answer the message that is `calling`."""
        calling = [one for one in calling if one.get("tool_calls")]
        messages = normalized([*calling, *messages])[len(calling) :]
        contents = (parse_content(m.get("content"), f"message {i}", self.processor) for i, m in enumerate(messages))
        return [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]

    def parsed(self, messages: Messages) -> Messages:
        """Checked, and in a form that the template takes."""
        messages = self.checked(messages)
        return adapted(messages, self.template) if self.template.exists else messages

    def split_turn(self, content: Content) -> tuple[Messages, str]:
        """A user's turn as what belongs to the context, which is all up to its last image, and the question."""
        if images_of(content) and self.template.images_first:
            content = sorted(as_parts(content), key=lambda part: part["type"] == "text")
        start, question = split_last_text(content)
        return [{"role": "user", "content": start}] if start else [], question

    def context(self, context: str | Messages, enable_thinking: bool = False, allowed: Allowed = ()) -> ContextPrompt:
        """From a document, or the chat messages before the question. That joins a last user turn with an image."""
        messages, document = (list[Mapping[str, Any]](), context) if isinstance(context, str) else ([*context], "")
        images = chat_images(messages)
        if messages and messages[-1]["role"] == "user" and images_of(messages[-1]["content"]):
            document = messages.pop()["content"]
        text, prompt = self.written(messages, document, enable_thinking, allowed)
        ids = self.encode_start(text)
        notes = {**prompt.template, "open_at": len(ids)} if messages else prompt.template
        n_opening = min(len(ids), self.n_opening(prompt))
        notes = {**notes, "n_opening": n_opening} if messages or self.tool_notes else notes
        notes = notes if isinstance(document, str) else {**notes, **open_turn([document], len(ids))}
        return replace(prompt, token_ids=carrying(ids, images), n_opening=n_opening, template=notes)

    def written(
        self, messages: Messages, document: Content, thinking: bool, allowed: Allowed
    ) -> tuple[str, ContextPrompt]:
        """The text of some messages and the start of a user turn, and its prompt without the ids."""
        history, images = self._escape_chat(messages, allowed), _image_places([*messages, {"content": document}])
        document = map_text(document, lambda text: self.escape(text, allowed))
        text, closing = self.template.around(history, document, thinking)
        notes = dict(self.tool_notes)
        if history or self.tool_notes:
            notes["switched"] = None
            with suppress(ValueError):  # the template may take these messages only as they are asked for
                other, switched = self.template.around(history, document, not thinking)
                notes["switched"] = switched if other == text else None
        if history:
            notes["messages"] = [{**message, "content": without_images(message["content"])} for message in messages]
        text = written_out(text, images)
        if not split_last_text(document)[1].strip():
            notes["trim"] = not self.template.around(history, "\t", thinking)[0].endswith("\t")
        if not document:
            notes["lead"] = text[len(text.rstrip(" ")) :]
            text = text.rstrip(" ")
        if len(pieces := self.pieces(text[-256:])) > 1 and not pieces[-1].strip():
            notes["after"] = pieces[-2] + pieces[-1]
        return text, ContextPrompt((), closing, 0, thinking, notes)

    def before_last(self, messages: Messages, thinking: bool, allowed: Allowed) -> tuple[str, ContextPrompt]:
        """As `written`, for a chat that ends with no user's turn but with results of tools, say.

        The text ends at the last control token before those, so the rest is tokenized as it is in the whole.
        """
        text = self.template.before_last(self._escape_chat(messages, allowed), thinking)
        at, control = self.last_control(text)
        text, images = text[:at] if control else text.rstrip(" "), _image_places(messages)
        count = next((text.count(image.processor.placeholder) for image in images if image), 0)
        notes = {**self.tool_notes, "awaits": True, "after": control}
        notes["messages"] = [{**message, "content": without_images(message["content"])} for message in messages]
        return written_out(text, images[:count]), ContextPrompt(
            (), self.template.closings[thinking], 0, thinking, notes
        )

    def with_last(self, messages: Messages, thinking: bool, allowed: Allowed, prefix: str) -> str:
        """The whole text of such a chat, up to the end of the answer's `prefix`."""
        text = self.template.render(self._escape_chat(messages, allowed), thinking, asking=True)
        if prefix:
            text = self.template.begin_answer(text, self._escape_turn("assistant", prefix, allowed), thinking)
        return written_out(text, _image_places(messages))

    def continued(self, text: str, context: Context, allowed: Allowed = ()) -> ContextPrompt:
        """The prompt of more text after a context."""
        notes, ids = dict(context.template), []
        if text := text.lstrip() if notes.get("trim") else text:
            _check_open(context)
            lead, after, _ = (notes.pop(name, "") for name in JOINT)
            ids = self.encode(lead + self.escape(text, allowed), after=after)
        return ContextPrompt(ids, context.closing, 0, context.enable_thinking, notes)

    def continued_with_images(self, parts: Content, context: Context, allowed: Allowed) -> ContextPrompt:
        """The same of parts, as the template writes them at the start of a turn, or else after an image."""
        _check_open(context)
        before = [] if "lead" in context.template else [AN_IMAGE]
        old, _ = self.written([], before or "", context.enable_thinking, allowed)
        new, prompt = self.written([], [*before, *as_parts(parts)], context.enable_thinking, allowed)
        ids = carrying(self.encode(new[len(old) :], after=context.template.get("after", "")), images_of(parts))
        notes = {name: note for name, note in context.template.items() if name not in JOINT}
        return ContextPrompt(ids, context.closing, 0, context.enable_thinking, {**notes, **prompt.template})

    def n_opening(self, context: Context) -> int:
        """How many tokens the template writes before the first of the user's."""
        if "n_opening" in context.template:
            return context.template["n_opening"]
        opening = self.offering(context.template).template.opening(
            context.template.get("messages", []), context.enable_thinking
        )
        return len(self.encode_start(opening.rstrip(" ")))

    def n_system(self, context: Context) -> int:
        """How many tokens come before the text of the first turn: the system message, if it is written there."""
        system = list(takewhile(lambda one: one["role"] in SYSTEM, context.template.get("messages", [])))
        return len(self.offering(context.template).context(system, context.enable_thinking).token_ids)

    def open_text(self, context: Any) -> Content:
        """What a compressed context holds of the user turn that the next question will end."""
        start = context.template["open_at"] if "open_at" in context.template else self.n_opening(context)
        return with_text(context.template.get("open", ""), self.decode(context.token_ids[start:]))

    def texts_of(self, context: Any) -> Sequence[Text]:
        """Of a compressed context. One from an earlier release has noted none, and is a chat or one plain text."""
        start, plain = self.n_opening(context), not context.texts and "messages" not in context.template
        return [Text(start, context.n_tokens)] if plain and start < context.n_tokens else context.texts

    def encode_start(self, text: str) -> list[int]:
        """The ids of a text that begins the prompt."""
        ids = self.encode(text, first=True)
        return ids if ids[:1] == self._bos else self._bos + ids

    def truncated(self, context: str | Messages, whole: ContextPrompt, limit: int, allowed: Allowed) -> ContextPrompt:
        """The start of a context whose prompt is `whole`, in at most `limit` tokens. Only the users' text is cut."""

        if isinstance(context, str) or not context:
            _check_room(limit, whole.n_opening)
            notes = {name: note for name, note in whole.template.items() if name not in JOINT}
            return replace(whole, token_ids=self.head(whole.token_ids, limit), template=notes)
        history, thinking = self._escape_chat(context, allowed), whole.enable_thinking
        count = cache(lambda turn: len(self.encode(turn, first=True)))

        def before(last: int) -> int:
            """The tokens of the chat if it ends with this message, emptied. A turn is tokenized once for all calls."""
            pieces = ["", *self.pieces(self.template.around(cut_chat(history, last, ""), "", thinking)[0].rstrip(" "))]
            return sum(count(control + text) for control, text in zip(pieces[::2], pieces[1::2], strict=True))

        _check_room(limit, before(0))
        last = bisect_right(range(len(context)), limit, lo=1, key=before) - 1
        content, size = context[last]["content"], limit - before(last)
        if context[last]["role"] == "assistant":  # a template would keep reasoning that has lost its end
            content = content[reasoning_end(content) :]
        ids = self.encode(self.escape(content, allowed), first=True)
        while True:
            kept = cut_chat(context, last, content[: len(self.decode(self.head(ids, size)))])
            prompt = self.context(kept, thinking, allowed)
            if len(prompt.token_ids) <= limit or not size:
                return prompt
            size = max(0, size - (len(prompt.token_ids) - limit))

    def switched(self, context: Context) -> ContextPrompt:
        """What a question needs of the context, with the other value of `enable_thinking`."""
        opening, closing = self.frame(not context.enable_thinking)
        other = context.template.get("switched", closing if opening == self.frame(context.enable_thinking)[0] else None)
        if other is None:
            raise ValueError("this model's template puts enable_thinking before the context: give it to compress()")
        return ContextPrompt((), other, 0, not context.enable_thinking, context.template)

    def question(
        self, question: str, context: Context | str, answer_prefix: str = "", allowed: bool = False
    ) -> list[int]:
        """The ids that follow a context. For a document without thinking, its closing will do."""
        context = ContextPrompt((), context) if isinstance(context, str) else context
        text = self.question_text(question, context, answer_prefix, allowed)
        return self.encode(text, after=context.template.get("after", ""))

    def question_text(self, question: str, context: Context, answer_prefix: str, allowed: bool) -> str:
        notes, thinking = context.template, context.enable_thinking
        _check_open(context)
        if thinking and self.thinks and answer_prefix and not any(marker in answer_prefix for marker in MARKERS):
            warnings.warn("answer_prefix begins the final answer, so the model will not think first", stacklevel=2)
        text = self.template.question(self.escape(question.lstrip() if notes.get("trim") else question, allowed))
        prefix = self._escape_turn("assistant", answer_prefix, allowed)
        return notes.get("lead", "") + text + self.template.begin_answer(context.closing, prefix, thinking)

    def answer_start(self, prompt: Sequence[int]) -> AnswerStart:
        """How the answer to these ids begins."""
        text, closings = self.decode(prompt), self.template.closings
        # What comes before the closing's first piece is the user's, whose markers open nothing.
        ending = next(filter(None, map(str.strip, self.pieces(closings[False]))), closings[False])
        # After a tool's result there may be no such piece, but there is a control token.
        controls = (piece for piece in reversed(self.pieces(text)[1::2]) if piece not in "".join(MARKERS))
        turn = text[max(0, text.rfind(ending), *(text.rfind(piece) for piece in islice(controls, 1))) :]
        spaceless = text.replace(" ", "")  # decoding may put a space beside a control token
        plain, thinking = (self.template.exists and spaceless.endswith(c.replace(" ", "").lstrip()) for c in closings)
        invites = thinking and (self.reasoning_marker == ANALYSIS or closings[True] != closings[False])
        fresh = plain or thinking or not self.pieces(turn)[-1]
        after, begun = () if plain or thinking else self.encode("a"), bool(reasoning_end(turn)) or not fresh
        return AnswerStart(after, left_open(turn), self._channels, self.reasoning_marker * invites, begun)

    def _escape_chat(self, messages: Messages, allowed: Allowed) -> Messages:
        return [
            self._escape_all(m, allowed)
            | {"content": map_text(m["content"], partial(self._escape_turn, m["role"], allowed=allowed))}
            for m in messages
        ]

    def _escape_all(self, value: Any, allowed: Allowed) -> Any:
        """Every string in a value of JSON's types."""
        if isinstance(value, Mapping):
            return {self.escape(key, allowed): self._escape_all(item, allowed) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_all(item, allowed) for item in value]
        return self.escape(value, allowed) if isinstance(value, str) else value

    def _escape_turn(self, role: str, text: str, allowed: Allowed) -> str:
        """The markers of reasoning are the assistant's own, and the template must see them to drop what they hold."""
        if role == "assistant" and allowed is not True:
            allowed = [*(allowed or ()), *MARKERS, CHANNEL]
        return self.escape(text, allowed)

    def head(self, ids: Sequence[int], size: int) -> Sequence[int]:
        """At most `size` ids, which do not end inside a character."""
        whole = (n for n in range(size, max(0, size - 4), -1) if not self.decode(ids[:n]).endswith("\ufffd"))
        return ids[: next(whole, size)]


def chat_images(context: str | Messages) -> list[Image]:
    return [] if isinstance(context, str) else [image for m in context for image in images_of(m["content"])]


def _image_places(messages: Messages) -> list[Image | None]:
    """None for an image that was read earlier."""
    return [part.get("image") for one in messages for part in as_parts(one["content"]) if part["type"] == "image"]


def _check_open(context: Context) -> None:
    if context.template.get("awaits"):
        raise ValueError("this chat ends with calls of tools: go on with pipe.chat(context).ask(...) and their results")


def open_turn(contents: Sequence[Content], n_tokens: int) -> dict[str, Any]:
    """The notes of a context of so many tokens, whose unfinished turn has images and is made of these contents."""
    return {"open": without_images([part for one in contents for part in as_parts(one)]), "open_at": n_tokens}


def _check_room(limit: int, needed: int) -> None:
    if limit < needed:
        raise ValueError(f"max_context_length is {limit}, and the chat template alone takes {needed} tokens")
