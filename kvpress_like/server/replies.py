"""From a row's growing text to the pieces of a reply: content, reasoning, calls of tools and log-probabilities."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from ..compress.options import PrefillOptions, Variant
from ..engine.cache import SequenceCache
from ..engine.engine import Engine
from ..engine.forcing import forced
from ..engine.sequence import SequenceState
from ..inputs.history import call_id
from ..inputs.prompts import ContextPrompt
from ..inputs.splitting import Said, Splitter
from ..kv.context import CompressedContext
from ..support.pausing import pause
from .pieces import Call, Delta, ReplyForm, Token
from .tickets import Plan

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    """What a row has said since the last `take`."""

    def __init__(self, engine: Engine, form: ReplyForm, row: SequenceState, echoed: Sequence[Token]) -> None:
        self.engine, self.form, self.row = engine, form, row
        self.calls: list[Call] = []
        self._delta, self._n_tokens = Delta(form.echo, tokens=list(echoed)), 0
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in form.tools}
        self._splitter = Splitter(row.answer.visible, row.answer.start.reasoning, form.formats, tools)
        self._content = self._reasoning = ""

    def update(self) -> int:
        """Counts the new tokens."""
        row, first = self.row, self._n_tokens
        text, self._n_tokens = row.answer.release(raw=self.form.split), len(row.token_ids)
        cut = row.finish_reason == "length"
        self._add(self._splitter.feed(text, not row.running, cut) if self.form.split else Said(text=text))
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
        return {"role": "assistant", "content": self._content, "reasoning": self._reasoning, "tool_calls": calls}

    def _add(self, said: Said) -> None:
        self._delta.text += said.text
        self._delta.reasoning += said.reasoning
        self._content += said.text
        self._reasoning += said.reasoning
        for name, arguments in said.calls:
            if self.form.several_calls or not self.calls:
                index, before = len(self.calls), self.form.n_calls
                # Mistral's templates refuse an id that is not nine letters or digits.
                known = secrets.token_hex(5)[:9] if before is None else call_id(before + index, name, arguments)
                self.calls.append(Call(index, known, name, arguments))
                self._delta.calls.append(self.calls[-1])


def prompt_tokens(engine: Engine, plan: Plan, context: CompressedContext) -> list[Token]:
    """The log-probabilities of a prompt: of its context as a prefill sees it, and of its question after the press."""
    assert plan.scored is not None and plan.options is not None
    ids, after, options = plan.scored.ids, plan.scored.after, plan.options
    after = after or engine.compress(ContextPrompt((), ""), [Variant()], PrefillOptions())[0][0]
    split, tokens = len(ids) - len(plan.question), [Token(engine.grammars.vocabulary.decode_bytes(ids[:1]), None, [])]
    for start, part in ((after, ids[: split + 1]), (context, ids[split:])):
        row = SequenceCache(start, part[:1], options.seed, plan.ceiling), part[1:]
        for _, piece, logprobs in forced(engine.backend, [row]):
            own = logprobs.gather(1, torch.tensor(piece, device=logprobs.device)[:, None])[:, 0]
            values, likeliest = (one.tolist() for one in logprobs.topk(options.top_logprobs))
            tokens += map(partial(_token, engine), piece, own.tolist(), map(dict, map(zip, likeliest, values)))
            pause()
    return tokens[plan.scored.n_added :]


def _token(engine: Engine, number: int, logprob: float, top: Mapping[int, float]) -> Token:
    spelled = engine.grammars.vocabulary.decode_bytes([number])
    return Token(spelled, max(LEAST_LOGPROB, logprob), [_token(engine, *pair, {}) for pair in top.items()])
