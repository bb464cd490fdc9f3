"""What a chat template writes around a user's text, found by rendering it with stand-ins."""

import inspect
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from os.path import commonprefix
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE

from .content import AN_IMAGE, Content, as_parts, with_text
from .excerpt import Messages
from .plain_tools import in_plain_text
from .reasoning import MARKERS, REASONING, left_open
from .tokens import added_tokens, decode_runs

# They are random, so no text can hold them by design or by chance.
_QUESTION, _OTHER = (f"x{secrets.token_hex(12)}x" for _ in range(2))
_SOUGHT = re.compile(r"""(["'])([^"'\n]+)\1\s+(?:not\s+)?in\b""")
RESERVED = ("messages", "conversations", "self", "raise_exception", "strftime_now")


class Template:
    """Whatever comes before the question is rendered anew each time, since it may hold today's date."""

    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any] | None = None, for_parts: str | None = None
    ) -> None:
        """`for_parts` is a processor's template, to use in place of the tokenizer's. It may not take plain strings."""
        self.tokenizer, self.variables, self.for_parts = tokenizer, variables or {}, for_parts
        self.source = str(for_parts or getattr(tokenizer, "chat_template", None) or "")
        self.asker: Mapping[str, str] = {}
        """More fields for the message that holds the question."""
        self.needs: dict[Any, bool] = {}
        """Which changes to a history it has been found to need, and for which chats all of their messages."""
        self.sought = {match[1] for match in _SOUGHT.findall(self.source)}
        """The strings that it looks for in others."""
        self._jinja = bool(self.source)
        self.exists = self._jinja or (added_tokens(tokenizer) is None and hasattr(tokenizer, "apply_chat_template"))
        self.closings = [self.around([], "", thinking)[1] for thinking in (False, True)]
        """What follows a lone question, without and with thinking."""

    def around(self, history: Messages, start: Content, thinking: bool) -> tuple[str, str]:
        """The text before and after a question. `start` is what comes before it in its own message."""
        if not self.exists:
            if history or not isinstance(start, str):
                raise ValueError("chat messages need a tokenizer with a chat template, and this one has none")
            return (getattr(self.tokenizer, "bos_token", None) or "") + start, "\n"
        asking = {**_said("user", with_text(start, _QUESTION)), **self.asker}
        parts = self.render([*history, asking], thinking).split(_QUESTION)
        if len(parts) != 2:
            raise ValueError("the model's chat template does not write the user's message exactly once")
        return parts[0], parts[1]

    def before_last(self, messages: Messages, thinking: bool) -> str:
        """The text of a chat before its last message, or before the results of tools that end it."""
        results = sum(1 for _ in takewhile(lambda message: message["role"] == "tool", reversed(messages)))
        first, whole = len(messages) - max(results, 1), self.render(messages, thinking, asking=True)
        marked = [*messages[:first], {**messages[first], "content": _OTHER}, *messages[first + 1 :]]
        try:
            before, found, _ = self.render(marked, thinking, asking=True).partition(_OTHER)
        except ValueError:  # it wants that very content, such as none beside a call
            return whole.removesuffix(self.closings[thinking])
        if results and not found:
            raise ValueError("the model's chat template has no place for the result of a tool")
        return commonprefix([before, whole]) if found else whole.removesuffix(self.closings[thinking])  # noqa: RUF071

    def reads(self, name: str) -> bool:
        """Whether its source has this word."""
        return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.source) is not None

    def quotes(self, text: str) -> bool:
        """Whether its source has this string, as it has one that it compares a role or a variable with."""
        return f"'{text}'" in self.source or f'"{text}"' in self.source

    def reserves(self, name: str) -> bool:
        """Whether a variable of this name would replace the chat, a special token, or a part of the machinery."""
        own = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return name in {*own, *RESERVED, *DEFAULT_NAMESPACE} or name.endswith(("_token", "_special_tokens"))

    @cached_property
    def lacks_tools(self) -> bool:
        """Whether there is a template, and it leaves out the tools that it is given."""
        parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}}
        tool = {"type": "function", "function": {"name": _OTHER, "description": "Any", "parameters": parameters}}
        return self.exists and not self._writes_other([_said("user", "a")], {"tools": [tool]})

    def reply_opening(self, thinking: bool) -> str:
        """What is added to a chat to ask for an answer."""
        asking, bare = (self._apply([_said("user", "a")], thinking, one, self.variables) for one in (True, False))
        return asking.removeprefix(bare) if asking.startswith(bare) else ""

    @cached_property
    def _has_system(self) -> bool:
        return self._writes_other([_said("system", _OTHER), _said("user", "a")], {})

    def _writes_other(self, messages: Messages, variables: Mapping[str, Any]) -> bool:
        with suppress(ValueError):
            return _OTHER in self._apply(messages, False, True, variables)
        return False

    @cached_property
    def images_first(self) -> bool:
        """Whether it writes a message's images before its text, wherever they stand, as LLaVA's does."""
        text, image = as_parts(_OTHER)[0], AN_IMAGE
        return self.around([], [text, image], False) == self.around([], [image, text, as_parts("")[0]], False)

    def opening(self, history: Messages, thinking: bool) -> str:
        """The text before the first message that is written, which may not be the first that is given."""
        end = next(islice((at for at, one in enumerate(history) if one["role"] == "user"), 1, None), None)
        blanked = [one if one.get("tool_calls") else {**one, "content": _OTHER} for one in history[:end]]
        with suppress(ValueError):
            return self.around(blanked, "", thinking)[0].partition(_OTHER)[0]
        return self.around([], "", thinking)[0]  # it wants the contents as they are

    def markup(self) -> str:
        """A sample of all that the template writes between turns."""
        texts = [text for thinking in (False, True) for text in self.around([], "", thinking)]
        for roles in (["system"], ["user", "assistant"]):
            with suppress(ValueError):
                texts += self.around([_said(role, _OTHER) for role in roles], "", False)
        return "".join(texts)

    def question(self, question: str) -> str:
        """The question as the template writes the end of a message: trimmed, for one."""
        if not self.exists:
            return question
        written = self.render([_said("user", _QUESTION + question)], False).partition(_QUESTION)[2]
        return written.removesuffix(self.closings[False]) if written.endswith(self.closings[False]) else question

    def unasked(self, document: str) -> str:
        """A document that no question follows, less the whitespace that the template then trims."""
        return document if self.question("\n") else document.rstrip()

    def begin_answer(self, closing: str, prefix: str, thinking: bool) -> str:
        """`closing` and then the prefix, placed where the template puts an answer and not where the reasoning goes."""
        usual = self.closings[thinking]
        opened = left_open(usual)
        if not prefix or any(marker in prefix for marker in MARKERS):  # the user writes the reasoning
            return (closing.rpartition(opened)[0] if opened and opened in prefix else closing) + prefix
        bare = self._reply("", thinking)
        if bare is not None and (opened or usual == bare or not usual.startswith(bare)):
            shared, reply = len(commonprefix([usual, bare])), self._reply(prefix, thinking)  # noqa: RUF071
            if reply is not None and closing.endswith(usual[shared:]) and not left_open(bare):
                return closing.removesuffix(usual[shared:]) + reply[shared:]
        return closing + REASONING.get(opened, "") + prefix

    def _reply(self, prefix: str, thinking: bool) -> str | None:
        """From the end of a question to the end of the prefix in an assistant's turn; None if none is written."""
        with suppress(ValueError):
            if self.exists:
                text = self.render([_said("user", _QUESTION), _said("assistant", prefix + _OTHER)], thinking)
                reply, found, _ = text.partition(_QUESTION)[2].partition(_OTHER)
                return reply if found else None
        return None

    def render(self, messages: Messages, thinking: bool, asking: bool = False) -> str:
        """It ends with the start of a reply, unless the last message is the assistant's and it is not `asking`."""
        asking, variables = asking or messages[-1]["role"] != "assistant", self.variables
        tools = variables.get("tools") or ()
        if (
            tools or ("tool_calls" not in self.source and any("tool_calls" in m for m in messages))
        ) and self.lacks_tools:
            messages, variables = in_plain_text(messages, tools, self._has_system), {**variables, "tools": None}
        return self._apply(messages, thinking, asking, variables)

    def _apply(self, messages: Messages, thinking: bool, asking: bool, variables: Mapping[str, Any]) -> str:
        apply = self.tokenizer.apply_chat_template
        try:
            if self._jinja:  # templates name the switch in either way
                switches = {"enable_thinking": thinking, "thinking": thinking, **variables}
                if self.for_parts:
                    switches["chat_template"] = self.for_parts
                    messages = [{**message, "content": as_parts(message["content"])} for message in messages]
                return apply(messages, tokenize=False, add_generation_prompt=asking, **switches)
            # mistral-common refuses the empty reply that truncation leaves, and drops a reply's last spaces.
            messages = [_said("assistant", " ") if m == _said("assistant", "") else m for m in messages]
            tools, goes_on = variables.get("tools"), not asking and messages[-1]["role"] == "assistant"
            ids = apply(messages, tools=tools, tokenize=True, return_dict=False, continue_final_message=goes_on)
        except Exception as error:  # a template is a program, and mistral-common has errors of its own
            raise ValueError(f"the model's chat template refuses these messages: {error!s:.300}") from error
        return decode_runs(self.tokenizer, ids, set(self.tokenizer.all_special_ids))


def _said(role: str, content: Content) -> dict[str, Any]:
    return {"role": role, "content": content}
