"""A chat's tokens as it goes on. A turn renders a few of the messages, and tokenizes only the text that is new."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from ..compress.options import PrefillOptions
from ..engine.engine import Engine
from ..inputs.content import Content, without_images
from ..inputs.history import adapted
from ..inputs.prompts import Allowed, ContextPrompt, Messages, Prompts, chat_images, open_turn
from ..inputs.window import window
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..model.vision.images import Image, carrying


@dataclass(frozen=True)
class Written:
    """A chat up to the point at which the next question, or the next results of tools, join on."""

    prompt: ContextPrompt
    """All its tokens."""
    messages: Messages
    """All its complete messages."""
    recent: Messages
    """Those of them that decide how it goes on: see `window`."""
    document: Content
    """The start of the user's turn that is open."""
    text: str
    """What the template writes for `recent` and the `document`."""
    images: Sequence[Image] = ()
    """Those that are written out in `text`."""


@dataclass(frozen=True)
class Transcript:
    engine: Engine
    prompts: Prompts
    """With the template's variables and the tools."""
    thinking: bool
    allowed: Allowed
    check_size: Callable[[str], None]
    """Sees each text before it is tokenized."""

    def of(self, context: CompressedContext | ContextPrompt) -> Written:
        """What a context holds."""
        notes, prompts, thinking = context.template, self.prompts.offering(context.template), context.enable_thinking
        messages, document = notes.get("messages", []), prompts.open_text(context)
        recent = window(messages, prompts.template, thinking)
        own = replace(self, prompts=prompts, thinking=thinking)
        text, _ = own.render(recent, document, stand_ins(messages) if notes.get("awaits") else ())
        n_opening = min(prompts.n_opening(context), len(context.token_ids))
        prompt = ContextPrompt(context.token_ids, context.closing, n_opening, thinking, notes)
        return Written(prompt, messages, recent, document, text)

    def write(self, old: Written | None, said: Messages, document: Content = "", asked: Messages = ()) -> Written:
        """The chat with these messages more. A user's turn follows that begins with `document`, or else `asked`."""
        messages, recent = [*(old.messages if old else ()), *said], [*(old.recent if old else ()), *said]
        text, prompt = self.render(recent, document, asked)
        images = chat_images([*recent, {"content": document}])
        if old and (ids := self.spliced(old, text, [one for one in images if one not in old.images])) is not None:
            n_opening = old.prompt.n_opening
        else:
            if old and self.engine.runner.after_images(old.prompt.token_ids):
                raise ValueError(
                    "this turn changes how earlier ones are written, and their images cannot be read again"
                )
            if len(recent) < len(messages):
                text, prompt = self.render(recent := messages, document, asked)
            self.check_size(text)
            ids, n_opening = carrying(self.prompts.encode_start(text), images), self.prompts.n_opening(prompt)
        kept = [*(old.prompt.template.get("messages", ()) if old else ())]
        kept += ({**one, "content": without_images(one["content"])} for one in messages[len(kept) :])
        notes = {**prompt.template, "messages": kept, "n_opening": n_opening, "open_at": len(ids)}
        notes |= {} if isinstance(document, str) else open_turn([document], len(ids))
        prompt = replace(prompt, token_ids=ids, n_opening=min(n_opening, len(ids)), template=notes)
        return Written(prompt, messages, recent, document, text, images)

    def render(self, messages: Messages, document: Content, asked: Messages) -> tuple[str, ContextPrompt]:
        prompts, thinking = self.prompts, self.thinking
        whole = adapted([*messages, *asked], prompts.template) if messages else asked
        if asked:
            return prompts.before_last(whole, thinking, self.allowed)
        return prompts.written(whole, document, thinking, self.allowed)

    def spliced(self, old: Written, text: str, images: Sequence[Image]) -> list[int] | None:
        """The old ids with a new end, or None if the template has rewritten more than their last messages."""
        prompts, ids, runner = self.prompts, old.prompt.token_ids, self.engine.runner
        if text == old.text:
            return [*ids]
        self.check_size(text[len(old.text) :])
        if text.startswith(old.text):
            # The last tokens of the template may merge with the first of a message. That needs a context to go back.
            merges = not old.document and self.engine.can_cut(CompressionConfig(), PrefillOptions(), len(ids))
            if not merges or len(prompts.pieces(old.text[-256:])) == 1:
                after = old.prompt.template.get("after", "")
                return [*ids, *carrying(prompts.encode(text[len(old.text) :], after=after), images)]
        shared = commonprefix([old.text, text]) if not text.startswith(old.text) else old.text  # noqa: RUF071
        at, control = prompts.last_control(shared)
        gone = prompts.encode(old.text[at:], after=control)
        n_kept = len(ids) - len(gone)
        if not control or n_kept < max(1, runner.after_images(ids)) or [*ids[n_kept:]] != gone:
            return None
        return [*ids[:n_kept], *carrying(prompts.encode(text[at:], after=control), images)]


def stand_ins(messages: Sequence[Mapping[str, Any]]) -> Messages:
    """Results for the calls of the last message, to see what the template writes before the real ones."""
    return [{"role": "tool", "content": "x", "tool_call_id": one["id"]} for one in messages[-1].get("tool_calls", ())]
