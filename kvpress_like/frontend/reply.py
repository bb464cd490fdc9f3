"""A sequence's text as a message of the assistant: its reasoning, its text and its calls of tools."""

import secrets
from typing import Any

from ..engine.sequence import SequenceState
from ..inputs.history import call_id, normalized
from ..inputs.prompts import Prompts
from ..inputs.reasoning import REASONING
from ..inputs.splitting import Said, Splitter
from ..inputs.tools import Tools


class Reply:
    def __init__(self, prompts: Prompts, tools: Tools, sequence: SequenceState, n_calls: int | None) -> None:
        """A call's id follows from the `n_calls` that its chat has had. With None it is random."""
        self.sequence, self.several, self.n_calls = sequence, tools.several, n_calls
        self.reasoning = self.text = ""
        self.calls: list[dict[str, Any]] = []
        """As chat templates take them."""
        formats = prompts.formats_for(enforced=sequence.params.grammar is not None) if tools.allowed else ()
        schemas = {name: tools.functions[name]["parameters"] for name in tools.allowed}
        self._splitter = Splitter(sequence.answer.visible, sequence.answer.start.reasoning, formats, schemas)

    def feed(self, raw: str) -> Said:
        """Take more of the sequence's raw text. Gives what has become certain."""
        said = self._splitter.feed(raw, not self.sequence.running, self.sequence.finish_reason == "length")
        self.reasoning, self.text = self.reasoning + said.reasoning, self.text + said.text
        for name, arguments in said.calls:
            if self.several or not self.calls:
                number = None if self.n_calls is None else self.n_calls + len(self.calls)
                # Mistral's templates refuse an id that is not nine letters or digits.
                known = secrets.token_hex(5)[:9] if number is None else call_id(number, name, arguments)
                self.calls.append({"id": known, "type": "function", "function": {"name": name, "arguments": arguments}})
        return said

    def whole(self) -> "Reply":
        """Of a sequence that has ended."""
        self.feed(self.sequence.answer.raw)
        return self

    def message(self, inline: bool = False) -> dict[str, Any]:
        """With `inline`, a reply without calls keeps its reasoning in its content, where a template finds it by its
        closing marker."""
        if inline and not self.calls:
            text = self.sequence.answer.text
            marked = not self.reasoning or any(marker in text for marker in REASONING.values())
            return {"role": "assistant", "content": text if marked else self.text}
        said = {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": self.calls}
        return dict(normalized([said])[0])
