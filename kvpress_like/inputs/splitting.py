"""A reply as it grows, split once and in order into reasoning, text and calls of tools."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import regex

from .arguments import Parameters, from_json
from .reasoning import ANALYSIS, MESSAGE_END, REASONING, THOUGHT
from .tool_calls import END, CallFormat, Read

Called = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""
CHANNELS = (
    f"{regex.escape(ANALYSIS)}|{regex.escape(THOUGHT)}"  # control tokens, so they are markers wherever they stand
)
OPENINGS = "|".join(map(regex.escape, REASONING))


@dataclass
class Said:
    reasoning: str = ""
    text: str = ""
    calls: list[Called] = field(default_factory=list)


class Splitter:
    """What it finds does not depend on how the reply is cut into pieces.

    Reasoning comes before any text, and only its own closing marker counts inside it. Whitespace around the reasoning,
    before a call and after the last is the template's, and is left out. From a malformed call on, all is text.
    """

    def __init__(
        self,
        visible: Callable[[int, int], str],
        opened: str = "",
        formats: Sequence[CallFormat] = (),
        tools: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """`visible` gives a span of the reply without its special tokens. `opened` is the marker of reasoning that the
        prompt has opened. `tools` has the schema of each tool's arguments, by its name."""
        self.visible, self.formats, self.tools = visible, formats, tools or {}
        self._raw, self._at, self._said = "", 0, Said()
        self._ended = self._cut = False
        self._opened = opened
        self._call: tuple[CallFormat, Any] | None = None  # its format, and the match of its opening
        self._searched = 0  # the open call does not end before this
        self._spaces = ""  # held back until something follows them
        self._before = ""  # those between the text so far and the open reasoning
        self._trims = False  # whether whitespace is left out until something else comes
        self._spoke = self._thought = self._called = self._thinking = False

    def feed(self, raw: str, ended: bool = False, cut: bool = False) -> Said:
        """What has become certain with more of the reply, special tokens shown. `cut`: a token limit has ended it."""
        self._raw += raw + END * (ended and not cut)
        self._ended, self._cut, self._said = ended, cut, Said()
        while self._in_call() if self._call else self._in_reasoning() if self._opened else self._in_text():
            pass
        if ended and not self._called and not self._opened:
            self._said.text += self._spaces
        return self._said

    def _in_reasoning(self) -> bool:
        closings = [REASONING[self._opened], *[MESSAGE_END] * (self._opened == ANALYSIS)]
        match = self._search("|".join(map(regex.escape, closings)), self._at)
        text = self._take(match)
        if self._thinking or text.strip():
            text = self._spaces + text if self._thinking else "\n\n" * self._thought + text.lstrip()
            self._said.reasoning += text.rstrip()
            self._spaces, self._thinking, self._thought = text[len(text.rstrip()) :], True, True
        if match is None or match.partial:
            return False
        self._at, self._opened, self._spaces = match.end(), "", self._before
        self._thinking, self._trims = False, True
        return True

    def _in_text(self) -> bool:
        found = [(self._search(one.opening, self._at), one) for one in self.formats]
        marker = self._search(CHANNELS if self._spoke else OPENINGS, self._at)
        match, kind = min(
            (pair for pair in [(marker, None), *found] if pair[0] is not None),
            key=lambda pair: pair[0].start(),
            default=(None, None),
        )
        spoke = self._spoke
        self._say(self._take(match))
        if self._spoke != spoke:  # from here on, a marker of reasoning is text
            return True
        if match is None or match.partial:
            return False
        if kind is None:
            self._at, self._opened, self._before = match.end(), match[0], self._spaces * self._spoke
        else:
            self._call, self._searched = (kind, match), match.end()
        return True

    def _in_call(self) -> bool:
        assert self._call is not None
        kind, opening = self._call
        found = self._read(opening, *kind.endings[0], self._searched)
        if found is None and not self._ended:
            return False
        found = found or next(self._read_loosely(kind, opening), None)
        calls, end = found or ([], len(self._raw))
        if calls and all(name in self.tools for name, _ in calls):
            self._said.calls += [(name, Parameters(self.tools[name]).typed(values)) for name, values in calls]
            self._called, self._spaces, self._trims = True, "", not self._spoke
        else:
            self._say(self._shown(end))
        self._at, self._call = end, None
        return True

    def _read_loosely(self, kind: CallFormat, opening: Any) -> Iterator[tuple[list[Called], int]]:
        ways = [(opening, ending) for ending in kind.endings[1 : 2 if self._cut else None]]
        for other in self.formats:
            if other is not kind and (match := _compiled(other.opening).match(self._raw, opening.start())):
                ways.append((match, other.endings[0]))
        return filter(None, (self._read(match, *ending, match.end()) for match, ending in ways))

    def _read(self, opening: Any, closing: str, read: Read, at: int) -> tuple[list[Called], int] | None:
        """The calls and their end, at the first closing from `at` on whose body can be read."""
        begin = opening.start("kept") if opening.groupdict().get("kept") else opening.end()
        while at <= len(self._raw) and (match := self._search(closing, at)) and not match.partial:
            body = self._raw[begin : match.end("kept") if match.groupdict().get("kept") else match.start()]
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                return _calls(read(opening, body)), match.end()
            at = match.start() + 1
        self._searched = match.start() if match and match.partial else max(at, len(self._raw))
        return None

    def _search(self, pattern: str, at: int) -> Any:
        return _compiled(pattern).search(self._raw, at, partial=not self._ended)

    def _take(self, match: Any) -> str:
        """The text up to a marker, or up to what may yet become one."""
        end = len(self._raw) if match is None else match.start()
        text, self._at = self._shown(end), end
        return text

    def _shown(self, end: int) -> str:
        return self.visible(self._at, min(end, len(self._raw) - self._raw.endswith(END)))

    def _say(self, text: str) -> None:
        text = text.lstrip() if self._trims else text
        self._trims &= not text
        if text.strip():
            text, self._spaces, self._spoke = self._spaces + text, "", True
        elif self._spaces or self.formats or not self._spoke:
            self._spaces += text
            return
        kept = text.rstrip() if self.formats else text
        self._said.text += kept
        self._spaces = text[len(kept) :]


@cache
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern, regex.DOTALL)


def _calls(found: Any) -> list[Called]:
    calls = []
    for call in found if isinstance(found, list) else [found]:
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(call["name"], str) or not isinstance(arguments, dict):
            raise ValueError("this is no call")
        calls.append((call["name"], arguments))
    return calls
