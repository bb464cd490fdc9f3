"""From a request's messages or text to token ids, and where its context ends and its question begins."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from ..compress.ceiling import Ceiling
from ..compress.contexts import n_shared
from ..compress.options import PrefillOptions, Variant
from ..engine.engine import Engine
from ..frontend.source import capacity
from ..inputs.content import as_parts
from ..inputs.prompts import Allowed, Messages, Prompts, chat_images
from ..inputs.reasoning import ANALYSIS, REASONING
from ..kv.context import CompressedContext
from ..support.namesakes import ours
from .config import Config
from .errors import refused, too_long
from .fields import Generation
from .variables import template_variables

# Of a prompt in one piece, the question is the last paragraph if that is short, and else a fixed number of tokens.
PARAGRAPH_TOKENS, TAIL_TOKENS = 256, 64
UNLIMITED = 2**20  # the positions that a model is taken to have if it names no limit

Following = Callable[[Mapping[str, Any]], Sequence[int]]
"""Gives the context of a conversation's next turn, from the reply to this one."""


@dataclass(frozen=True)
class Tokenized:
    """The counts are of the first tokens."""

    ids: list[int]
    n_context: int
    n_opening: int
    """The template's own."""
    n_document: int = 0
    """The context of the conversation's first turn."""
    n_system: int = 0
    following: Following | None = None


@dataclass(frozen=True)
class Prompter:
    """For one request."""

    engine: Engine
    config: Config
    request: Generation
    variant: Variant
    reading: PrefillOptions
    tools: Sequence[Mapping[str, Any]]
    named: CompressedContext | None

    def completion(self, prompt: str | list[int]) -> Tokenized:
        request, prompts, tokenizer = self.request, self.engine.prompts, self.engine.tokenizer
        if request.thinking or request.chat_template_kwargs:
            names = ("chat_template_kwargs", "think", "reasoning_effort", "enable_thinking")
            name = next(name for name in names if getattr(request, name))
            raise refused(request.spelled(name), "is an option of the chat template, which is not used here")
        bos = [tokenizer.bos_token_id] if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else []
        if isinstance(prompt, str):
            self._check_size(prompt)
            allowed = self.config.allow_special_tokens if request.allow_special_tokens is None else self._allowed
            ids = prompts.encode(prompts.escape(prompt, allowed), first=self.named is None)
            prompt = ids if ids[:1] == bos or self.named else bos + ids
        if not prompt:
            raise refused("prompt", "is empty")
        size = self.engine.runner.config.vocab_size
        if min(prompt) < 0 or max(prompt) >= size:
            raise refused("prompt", f"holds an id outside the vocabulary of {size} tokens")
        tokens = Tokenized(prompt, self._question_start(prompt, len(bos), len(prompt)), len(bos))
        return tokens if self.named is None else self._after_named(tokens, 0)

    def chat(self, messages: Messages) -> Tokenized:
        messages, prompts = self._prompts.parsed(messages), self._prompts
        self._check_size(messages)
        if prompts.template.exists and (prompts.template.variables or any(len(one) > 2 for one in messages)):
            self._check_size(prompts.template.render(messages, self.request.thinking))  # it may leave some of these out
        if self.named is not None:
            messages = self._without_system(messages)
        tokens, first = self._split(messages), next((i for i, one in enumerate(messages) if one["role"] == "user"), 0)
        is_first = len(messages) <= first + 1 + _is_prefix(messages[-1])
        opening = tokens
        if not is_first and messages[first]["role"] == "user":
            with suppress(ValueError):  # the template may take the first turn only with what follows it
                opening = self._split(messages[: first + 1])
        n_document = min(tokens.n_context, n_shared(tokens.ids, opening.ids[: opening.n_context]))
        system = list(takewhile(lambda one: one["role"] == "system", messages))
        if system and (self.variant.max_cache_bytes or self.config.system_only):
            tokens = replace(tokens, n_system=n_shared(tokens.ids, self._context(system).token_ids))
        if self.config.system_only and system and not chat_images(messages):
            tokens = replace(tokens, n_context=tokens.n_system, n_document=tokens.n_system)
        else:
            tokens = replace(tokens, n_document=n_document, following=partial(self._following, messages))
        if self.named is not None:
            tokens = replace(tokens, n_document=self.named.n_tokens)
        if self.request.sets_reasoning and not self.request.thinking:
            opened = prompts.answer_start(tokens.ids[tokens.n_context :]).reasoning
            if opened not in ("", ANALYSIS):  # the template has no switch, so the reasoning is ended for it
                tokens = replace(tokens, ids=tokens.ids + prompts.encode(REASONING[opened] + "\n\n"))
        return tokens

    @cached_property
    def _prompts(self) -> Prompts:
        variables, _ = template_variables(self.engine.prompts, self.request)
        variables |= {"tools": self.tools} if self.tools else {}
        return self.engine.prompts.using(**variables) if variables else self.engine.prompts

    @property
    def _allowed(self) -> bool:
        return bool(self.request.allow_special_tokens)

    @property
    def _controls(self) -> Allowed:
        return self._allowed or (ours(self.variant.press).control_tokens if self.variant.press else ())

    def _context(self, messages: Messages) -> Any:
        return self._prompts.context(messages, self.request.thinking, self._controls)

    def _check_size(self, text: str | Messages) -> None:
        """Refuse what cannot fit without tokenizing all of it, which takes seconds for megabytes."""
        most, positions = capacity(self.engine, self.variant, self.reading), self.engine.runner.position_limit
        # What a chunked prefill reads beyond the positions is followed by a question.
        most = most if most is None or positions is None or most == positions else most + positions
        if self.engine.prompts.excerpt(text, most) is not text:
            raise too_long(f"the prompt is longer than the model's maximum context length of {positions} tokens")

    def _split(self, messages: Messages) -> Tokenized:
        history = list(messages)
        prefix = history.pop()["content"] if _is_prefix(history[-1]) else ""
        if not history or not isinstance(prefix, str):
            raise refused("messages", "may end with the start of an answer only if it is text and follows a message")
        if history[-1]["role"] == "user":
            tokens = self._after_user(history, prefix)
        else:
            ids, split = self._prompts.whole(history, self.request.thinking, self._controls, prefix)
            n_opening = n_shared(ids, self._context([]).token_ids)
            if len(history) == 1 and not chat_images(history):  # such as a system message alone
                split = self._question_start(ids, split, len(ids))
            tokens = Tokenized(ids, split, min(n_opening, split))
        if self.named is None:
            return tokens
        return self._after_named(tokens, n_shared(tokens.ids, self._context([]).token_ids))

    def _after_user(self, history: list[Any], prefix: str) -> Tokenized:
        prompts = self._prompts.asked_by(history[-1].get("name"))
        start, question = prompts.split_turn(history.pop()["content"])
        context = prompts.context([*history, *start], self.request.thinking, self._controls)
        ids, split = [*context.token_ids, *prompts.question(question, context, prefix, self._allowed)], 0
        lone, n_before = not (history or start or self.named), len(context.token_ids)
        ceiling = self.variant.max_cache_bytes and Ceiling(self.engine.runner, self.variant)
        if lone or (ceiling and 2 * (len(ids) - n_before) > ceiling.tokens(len(ids))):
            end = len(ids) - len(prompts.question("", context, prefix, self._allowed))
            split = self._question_start(ids, n_before, end)
        return Tokenized(ids, split if lone else max(split, n_before), context.n_opening)

    def _following(self, messages: Messages, reply: Mapping[str, Any]) -> Sequence[int]:
        if _is_prefix(messages[-1]):
            *messages, start = messages
            reply = {**reply, "content": start["content"] + reply["content"]}
        results = [{"role": "tool", "content": "x", "tool_call_id": call["id"]} for call in reply.get("tool_calls", ())]
        tokens = self._split(self._prompts.parsed([*messages, reply, *(results or [{"role": "user", "content": "x"}])]))
        return tokens.ids[: tokens.n_context]

    def _after_named(self, tokens: Tokenized, n_replaced: int) -> Tokenized:
        """A named context takes the place of the template's opening."""
        assert self.named is not None
        count = self.named.n_tokens
        split = count + max(0, tokens.n_context - n_replaced)
        return Tokenized([*self.named.token_ids, *tokens.ids[n_replaced:]], split, 0, count)

    def _without_system(self, messages: Messages) -> Messages:
        """Nothing can be put before a named context, so the system's text begins the first question."""
        assert self.named is not None
        prompts = self._prompts
        if self.request.thinking != self.named.enable_thinking and prompts.frame(True)[0] != prompts.frame(False)[0]:
            raise refused("context", "was made with the other setting of thinking, which this model writes before it")
        if self.request.chat_template_kwargs and prompts.frame()[0] != self.engine.prompts.frame()[0]:
            raise refused("chat_template_kwargs", "change the start of the prompt, which the named context has fixed")
        system = list(takewhile(lambda one: one["role"] == "system", messages))
        first, *rest = messages[len(system) :] or [{"role": ""}]
        if first["role"] != "user":
            raise refused("messages", "must begin with a user turn, which follows the named context")
        parts = [part for one in system for part in (*as_parts(one["content"]), *as_parts(""))]
        return [*prompts.parsed([{**first, "content": [*parts, *as_parts(first["content"])]}]), *rest]

    def _question_start(self, ids: Sequence[int], first: int, end: int) -> int:
        """Where to split a prompt whose user's text is `ids[first:end]`; 0 if none of that text is context."""
        decode = self.engine.prompts.decode
        for at in range(end - 1, max(first, end - PARAGRAPH_TOKENS - 1), -1):
            before = decode(ids[max(first, at - 4) : at]).replace("\r", "").rstrip(" \t")
            if before.endswith("\n\n") and decode(ids[at:end]).strip():
                return at
        return end - TAIL_TOKENS if end - first > TAIL_TOKENS else 0


def _is_prefix(message: Mapping[str, Any]) -> bool:
    """Whether, as the last message, it is the start of the answer."""
    return message["role"] == "assistant" and not message.get("tool_calls")
