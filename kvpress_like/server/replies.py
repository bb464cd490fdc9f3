"""From a row's growing text to the pieces of a reply: content, reasoning, calls of tools and log-probabilities."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from transformers.utils.chat_parsing import ResponseParser

from ..compress.options import PrefillOptions, Variant
from ..engine import Engine
from ..generate.cache import RowCache
from ..generate.forcing import forced
from ..generate.row import Row
from ..kv.context import CompressedContext
from ..model.prompts import ContextPrompt, Prompts
from ..model.reasoning import ANALYSIS, REASONING
from ..pausing import pause
from .pieces import Call, Delta, ReplyForm, Token
from .tickets import Plan

LEAST_LOGPROB = -9999.0  # JSON has no infinity
MESSAGE_END = r"<\|end\|><\|start\|>assistant"  # gpt-oss's


class Reply:
    """What a row has said since the last `take`."""

    def __init__(self, engine: Engine, form: ReplyForm, row: Row, echoed: Sequence[Token]) -> None:
        self.engine, self.form, self.row = engine, form, row
        self.calls: list[Call] = []
        self._delta, self._n_tokens = Delta(form.echo, tokens=list(echoed)), 0
        self._parser: Any = _parser(form, row) if form.reasoning or form.calls else None
        self._unparsed = self._content = ""

    def update(self) -> int:
        """For each step, so that a call that cannot be read spoils nothing before it. Counts the new tokens."""
        row, first, raw = self.row, self._n_tokens, bool(self.form.reasoning or self.form.calls)
        text, self._n_tokens = row.answer.release(raw), len(row.token_ids)
        if self._parser is not None:
            self._parse(text)
        else:
            self._say(_visible(self.engine.prompts, text) if raw else text)
        if self.form.logprobs:
            tops: Iterable[Mapping[int, float]] = row.top_logprobs[first:] or repeat({})
            self._delta.tokens += map(partial(_token, self.engine), row.token_ids[first:], row.logprobs[first:], tops)
        return self._n_tokens - first

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta

    def message(self) -> dict[str, Any]:
        """The whole reply as a client will send it back, in a chat template's form."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        return {"role": "assistant", "content": self._content} | ({"tool_calls": calls} if calls else {})

    def _say(self, text: str) -> None:
        self._delta.text += text
        self._content += text

    def _parse(self, text: str) -> None:
        self._unparsed += text
        try:
            self._handle(self._parser.feed(text))
            if not self.row.running:
                self._handle(self._parser.finalize()[1], cut_short=self.row.finish_reason == "length")
        except (ValueError, LookupError, TypeError, RecursionError):  # from a malformed call on, all is content
            self._say(_visible(self.engine.prompts, self._unparsed))
            self._parser = None

    def _handle(self, events: Sequence[Mapping[str, Any]], cut_short: bool = False) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and field != "tool_calls":
                self._unparsed = self._unparsed.partition(event["text"])[2]
                self._add_text(field, _visible(self.engine.prompts, event["text"]))
            elif kind == "region_close" and field == "tool_calls":
                if cut_short:
                    raise ValueError("the call may lack its end")
                self._add_calls(event["value"] if isinstance(event["value"], list) else [event["value"]])
                self._unparsed = ""
            elif kind == "region_open" and field == "channel" and self._content:
                self._say("\n\n")

    def _add_text(self, field: str, text: str) -> None:
        if field == "reasoning":
            self._delta.reasoning += text
        elif text.strip() or not self.calls:
            self._say(text)

    def _add_calls(self, values: Sequence[Any]) -> None:
        names = {tool["function"]["name"] for tool in self.form.tools}
        calls = [(value["function"]["name"], value["function"]["arguments"]) for value in values]
        if not all(name in names and isinstance(arguments, dict) for name, arguments in calls):
            raise ValueError("this is no call of a tool that was offered")
        for name, arguments in calls:
            if self.form.several_calls or not self.calls:
                # Mistral's templates refuse an id that is not nine letters or digits.
                self.calls.append(Call(len(self.calls), secrets.token_hex(5)[:9], name, arguments))
                self._delta.calls.append(self.calls[-1])


def prompt_tokens(engine: Engine, plan: Plan, context: CompressedContext) -> list[Token]:
    """The log-probabilities of a prompt: of its context as a prefill sees it, and of its question after the press."""
    assert plan.scored is not None and plan.options is not None
    ids, after, options = plan.scored.ids, plan.scored.after, plan.options
    after = after or engine.compress(ContextPrompt((), ""), [Variant()], PrefillOptions())[0][0]
    split, tokens = len(ids) - len(plan.question), [Token(engine.grammars.vocabulary.decode_bytes(ids[:1]), None, [])]
    for start, part in ((after, ids[: split + 1]), (context, ids[split:])):
        row = RowCache(start, part[:1], options.seed, plan.ceiling), part[1:]
        for _, piece, logprobs in forced(engine.backend, [row]):
            own = logprobs.gather(1, torch.tensor(piece, device=logprobs.device)[:, None])[:, 0]
            values, likeliest = (one.tolist() for one in logprobs.topk(options.top_logprobs))
            tokens += map(partial(_token, engine), piece, own.tolist(), map(dict, map(zip, likeliest, values)))
            pause()
    return tokens[plan.scored.n_added :]


def _token(engine: Engine, number: int, logprob: float, top: Mapping[int, float]) -> Token:
    spelled = engine.grammars.vocabulary.decode_bytes([number])
    return Token(spelled, max(LEAST_LOGPROB, logprob), [_token(engine, *pair, {}) for pair in top.items()])


def _parser(form: ReplyForm, row: Row) -> Any:
    start = row.answer.start
    fields: dict[str, Any] = {"content": {}} | ({"tool_calls": form.calls} if form.calls else {})
    if ANALYSIS in (start.reasoning, start.invited):
        channels = "final|commentary" if form.reasoning else "final|commentary|analysis"
        fields["channel"] = {"open_pattern": rf"<\|channel\|>(?:{channels})<\|message\|>", "close_pattern": MESSAGE_END}
    if form.reasoning:
        openings = "|".join(map(re.escape, REASONING))
        closings = "|".join(MESSAGE_END if a == ANALYSIS else re.escape(b) for a, b in REASONING.items())
        fields["reasoning"] = {"open_pattern": rf"^\s*(?:{openings})\s*", "close_pattern": rf"\s*(?:{closings})\s*"}
    parser = ResponseParser({"start_anchor_pattern": "^", "fields": fields}, prefix="", tools=list(form.tools))
    parser.feed(start.reasoning if form.reasoning else "")
    return parser


def _visible(prompts: Prompts, text: str) -> str:
    return "".join(piece for piece in prompts.pieces(text) if prompts.control_ids.get(piece) not in prompts.special_ids)
