"""One call of the pipeline: its inquiries as the scheduler's requests, and their sequences as results."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from ..compress.source import Source
from ..engine.engine import DEFAULT_SEQUENCES, Engine
from ..engine.request import Request
from ..engine.scheduler import Prefills
from ..engine.sequence import SequenceState
from ..inputs.history import count_calls
from ..support.namesakes import is_users
from .inquiry import Inquiry
from .reply import Reply


class Answers:
    def __init__(
        self, engine: Engine, inquiries: Sequence[Inquiry], batch_size: int | None, finish: Any = None
    ) -> None:
        """`finish` is each request's."""
        prefills = Prefills.WHEN_IDLE if batch_size is None else Prefills.AT_ONCE
        self._scheduler = engine.scheduler(batch_size or DEFAULT_SEQUENCES, prefills=prefills)
        self._prompts = engine.prompts
        self._answers: dict[tuple[Inquiry, int], tuple[str, dict[str, Any]]] = {}
        self._compression: dict[Inquiry, dict[str, Any]] = {}
        self._open: dict[Request, tuple[Inquiry, int]] = {}
        # Items that repeat a text run next to each other, so that they share its prefill.
        groups: dict[Hashable, list[tuple[Inquiry, int]]] = {}
        for inquiry in inquiries:
            for i, source in enumerate(inquiry.sources):
                groups.setdefault(source.key, []).append((inquiry, i))
        for key, group in enumerate(groups.values()):
            for inquiry, i in group:
                source, (prompt, params) = (
                    inquiry.sources[i],
                    inquiry.questions[i] if inquiry.questions else ([], None),
                )
                context, size = source.ready or partial(engine.read, source), _size(engine, source)
                self._open[Request(context, prompt, params, key, inquiry.ceiling, finish, size)] = inquiry, i
        self._scheduler.submit(self._open)

    def run(self) -> Iterator[str]:
        """Yields after each check, with the text that it has made certain. That is of use with one question."""
        for ended in self._scheduler.run():
            yield self._collect(ended)

    def _collect(self, ended: Sequence[Request]) -> str:
        for request in ended:
            inquiry, i = self._open.pop(request)
            if i == 0:
                self._compression[inquiry] = dict(request.compression or {})
            if request.sequence is not None:
                self._answers[inquiry, i] = request.sequence.answer.text, self._details(inquiry, request.sequence)
        return next((one.sequence.answer.release() for one in [*ended, *self._scheduler.running] if one.sequence), "")

    def _details(self, inquiry: Inquiry, sequence: SequenceState) -> dict[str, Any]:
        details = sequence.details | {"recalled": sequence.cache.recalled.citations(inquiry.messages)}
        if not inquiry.tools.functions:
            return details
        reply = Reply(self._prompts, inquiry.tools, sequence, count_calls(inquiry.messages)).whole()
        return details | {"final_answer": reply.text, "tool_calls": reply.calls}

    def result(self, inquiry: Inquiry) -> dict[str, Any]:
        answers = [self._answers[inquiry, i] for i in range(len(inquiry.questions))]
        texts, details = [text for text, _ in answers], [one for _, one in answers]
        own: dict[str, Any] = (
            {"answer": texts[0], "details": details[0]} if inquiry.single else {"answers": texts, "details": details}
        )
        if inquiry.tools.functions:
            calls = [one["tool_calls"] for one in details]
            own["tool_calls"] = calls[0] if inquiry.single else calls
        return own | {"compression": self._compression[inquiry]}


def _size(engine: Engine, source: Source) -> float:
    """Short texts share a model call. A user's press or `progress` may keep notes from layer to layer, and cannot."""
    users = source.reading.progress is not None or any(map(is_users, source.config.family))
    shares = not (users or source.ready) and engine.can_share(source.config, source.reading)
    return len(source.prompt.token_ids) if shares else math.inf


class Stream(Iterator[str]):
    """An answer in chunks. Once they are exhausted, `result` is what the plain call would have returned."""

    def __init__(self, answers: Answers, inquiry: Inquiry, on_end: Callable[[], None] | None = None) -> None:
        self.result: dict[str, Any] | None = None
        self._on_end = on_end
        self._running: tuple[Iterator[str], Answers, Inquiry] | None = filter(None, answers.run()), answers, inquiry

    def __next__(self) -> str:
        if self._running is not None:
            chunks, answers, inquiry = self._running
            self._running = None  # an error ends the stream
            if (chunk := next(chunks, None)) is not None:
                self._running = chunks, answers, inquiry
                return chunk
            if self._on_end is not None:
                self._on_end()
            self.close()
            self.result = answers.result(inquiry)
        raise StopIteration

    def close(self) -> None:
        """Stop early, and free the sequence."""
        self._running = self._on_end = None
