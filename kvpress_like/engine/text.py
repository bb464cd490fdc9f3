"""An answer's text as it grows: detokenizing, finding stop strings, and holding back what is not yet certain."""

from bisect import bisect_right
from collections.abc import Container, Sequence
from typing import Protocol

from ..inputs.prompts import AnswerStart
from ..inputs.reasoning import THOUGHT
from ..inputs.splitting import Splitter

INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to


class Vocabulary(Protocol):
    @property
    def special_ids(self) -> Container[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def answer_start(self, prompt: Sequence[int]) -> AnswerStart: ...


class AnswerText:
    """Stop strings are sought in `raw`, which shows special tokens; the answer is `raw` without them."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], prompt: Sequence[int]) -> None:
        self.vocabulary, self.stops, self.start = vocabulary, stops, vocabulary.answer_start(prompt)
        self.raw = ""
        self._hidden: list[tuple[int, int, str]] = []  # spans of `raw`, and what is shown in their place
        self._in_header = False
        self._released = self._last_special = 0
        self._closed = False
        # A token's text depends on the one before it, so a short window is decoded: the tokens that last gave
        # text, then those from `_fresh` on. `_taken` characters of its text are in `raw` already.
        self._window = list(self.start.after)
        self._fresh, self._taken = len(self._window), len(vocabulary.decode(self._window))

    def add(self, token: int) -> int:
        """Add a token's text, short of any unfinished character. Gives the length of `raw` before."""
        # gpt-oss names the role and the channel of each message in plain tokens, which are no part of the answer.
        frame = self.start.channels.get(token)
        before, special = len(self.raw), bool(frame) or self._in_header or token in self.vocabulary.special_ids
        self._in_header = frame in ("<|start|>", "<|channel|>") if frame else self._in_header
        if special:
            self._take(whole=True)
        start = len(self.raw)
        self._window.append(token)
        self._take(whole=special)
        if special:
            self._hidden.append((start, len(self.raw), "\n\n" if frame == "<|end|>" else ""))
            self._last_special = start
        elif self._hidden and self._in_name:
            self._hidden.append((start, len(self.raw), ""))  # so does Gemma 4 name its channel
        return before

    @property
    def _in_name(self) -> bool:
        name = f"{THOUGHT}\n"
        return len(self.raw) - self._last_special <= len(name) and name.startswith(self.raw[self._last_special :])

    def _take(self, whole: bool) -> None:
        if self._fresh == len(self._window):
            return
        text = self.vocabulary.decode(self._window)
        certain = text if whole else text.rstrip(INCOMPLETE)
        if len(certain) <= self._taken:
            return
        self.raw += certain[self._taken :]
        self._taken = len(certain)
        if certain == text:
            self._window = self._window[self._fresh :]
            self._fresh, self._taken = len(self._window), len(self.vocabulary.decode(self._window))

    def find_stop(self, since: int) -> tuple[str, int] | None:
        """The stop string that ends first after `since`, the longest if several do, and where it ends."""
        found = ((self.raw.find(stop, max(0, since - len(stop) + 1)), stop) for stop in self.stops)
        matches = [(stop, at + len(stop)) for at, stop in found if at >= 0]
        return min(matches, key=lambda match: (match[1], -len(match[0])), default=None)

    def close(self, cut: int | None = None) -> None:
        """End the text at `cut`, or else after whatever bytes are still pending."""
        if cut is None:
            self._take(whole=True)
        self.raw, self._closed = self.raw[:cut], True

    @property
    def text(self) -> str:
        return self.visible(0, len(self.raw))

    def split(self) -> tuple[str, str]:
        """The reasoning and the final answer, which is empty if the reasoning has not ended."""
        said = Splitter(self.visible, self.start.reasoning).feed(self.raw, ended=True)
        return said.reasoning, said.text

    def release(self, raw: bool = False) -> str:
        """The text that has become certain since the last call. With `raw` it shows special tokens."""
        end = len(self.raw)
        if not self._closed:
            first = max(self._released, end - max(map(len, self.stops), default=0) + 1)
            open_ = (at for at in range(first, end) if any(stop.startswith(self.raw[at:]) for stop in self.stops))
            end = next(open_, end)
        start, self._released = self._released, end
        return self.raw[start:end] if raw else self.visible(start, end)

    def visible(self, start: int, end: int) -> str:
        """A span of `raw` as the answer shows it."""
        pieces = []
        for low, high, shown in self._hidden[bisect_right(self._hidden, start, key=lambda span: span[1]) :]:
            if high > start and max(low, start) < end:
                pieces.append(self.raw[start:low] + (shown if low >= start else ""))
                start = high
        return "".join([*pieces, self.raw[start:end]])
