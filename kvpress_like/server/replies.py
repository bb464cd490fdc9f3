"""From a sequence's growing text to the pieces of a reply: content, reasoning, calls of tools and log-probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch

from ..compress.options import PrefillOptions
from ..engine.cache import SequenceCache
from ..engine.engine import Engine
from ..engine.forcing import forced
from ..engine.sequence import SequenceState
from ..frontend import reply as parsing
from ..inputs.prompts import ContextPrompt
from ..inputs.splitting import Said
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..support.pausing import pause
from .planning.tickets import Plan
from .protocols.pieces import Call, Delta, ReplyForm, Token

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    """What a sequence has said since the last `take`."""

    def __init__(self, engine: Engine, form: ReplyForm, sequence: SequenceState, echoed: Sequence[Token]) -> None:
        self.engine, self.form, self.sequence = engine, form, sequence
        self._delta, self._n_tokens = Delta(form.echo, tokens=list(echoed)), 0
        self.n_reasoning = 0
        """The tokens up to the last that has added to the reasoning."""
        self._parsed = parsing.Reply(engine.prompts, form.tools, sequence, form.n_calls)
        self.calls, self.message = self._parsed.calls, self._parsed.message

    def update(self) -> int:
        """Counts the new tokens."""
        sequence, first = self.sequence, self._n_tokens
        text, self._n_tokens = sequence.answer.release(raw=self.form.split), len(sequence.token_ids)
        known = len(self.calls)
        said = self._parsed.feed(text) if self.form.split else Said(text=text)
        self._delta.text += said.text
        self._delta.reasoning += said.reasoning
        self.n_reasoning = self._n_tokens if said.reasoning else self.n_reasoning
        self._delta.calls += (Call(i, one["id"], **one["function"]) for i, one in enumerate(self.calls[known:], known))
        if self.form.logprobs:
            tops: Iterable[Mapping[int, float]] = sequence.top_logprobs[first:] or repeat({})
            self._delta.tokens += map(
                partial(_token, self.engine), sequence.token_ids[first:], sequence.logprobs[first:], tops
            )
        return self._n_tokens - first

    def citations(self) -> list[dict[str, Any]]:
        """The library cites its `messages[i]`, which here is the path of a text in the request."""
        texts = self.form.texts
        found = self.sequence.cache.recalled.citations([{"content": text} for text in texts.values()])
        paths = {f"messages[{at}]": path for at, path in enumerate(texts)} if found else {}
        return [one | {"document": paths.get(one["document"], one["document"])} for one in found]

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta


def prompt_tokens(engine: Engine, plan: Plan, context: CompressedContext) -> list[Token]:
    """The log-probabilities of a prompt: of its context as a prefill sees it, and of its question after the press."""
    assert plan.scored is not None and plan.params is not None
    ids, after, params = plan.scored.ids, plan.scored.after, plan.params
    after = after or engine.compress(ContextPrompt((), ""), [CompressionConfig()], PrefillOptions())[0][0]
    split, tokens = len(ids) - len(plan.question), [Token(engine.grammars.vocabulary.decode_bytes(ids[:1]), None, [])]
    for start, part in ((after, ids[: split + 1]), (context, ids[split:])):
        sequence = SequenceCache(start, part[:1], params.seed, plan.ceiling), part[1:]
        for _, piece, logprobs in forced(engine.backend, [sequence]):
            own = logprobs.gather(1, torch.tensor(piece, device=logprobs.device)[:, None])[:, 0]
            values, likeliest = (one.tolist() for one in logprobs.topk(params.top_logprobs))
            tokens += map(partial(_token, engine), piece, own.tolist(), map(dict, map(zip, likeliest, values)))
            pause()
    return tokens[plan.scored.n_added :]


def _token(engine: Engine, number: int, logprob: float, top: Mapping[int, float]) -> Token:
    spelled = engine.grammars.vocabulary.decode_bytes([number])
    return Token(spelled, max(LEAST_LOGPROB, logprob), [_token(engine, *pair, {}) for pair in top.items()])
