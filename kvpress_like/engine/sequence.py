"""One answer in the making, and the check that ends it."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from ..kv.context import CompressedContext
from ..support.errors import not_finite
from .batch import Batch
from .cache import SequenceCache
from .draft import draft
from .grammar import Guide
from .params import SamplingParams
from .step import StepInput
from .text import AnswerText, Vocabulary

FIRST_TOKENS = 32  # of an answer, which a compaction before the question makes room for too


class SequenceState:
    def __init__(self, cache: SequenceCache, params: SamplingParams, vocabulary: Vocabulary) -> None:
        self.cache, self.params, self.prompt = cache, params, cache.prompt
        """What follows the context: any quoted passages, the question, the template's closing and the answer prefix."""
        self.answer = AnswerText(vocabulary, params.stop_strings, self.prompt)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.guide: Any = params.grammar and Guide(params.grammar, self.answer.start, params.eos_token_id)
        self.unchecked: list[tuple[int, float]] = []
        self.draft: list[int] = []
        self.finish_reason: str | None = None
        self.stop: str | int | None = None
        self.model_calls, self.read_bytes = 0, 0.0
        self.seed = (
            int(torch.randint(2**62, (), device="cpu")) if params.do_sample and params.seed is None else params.seed
        )
        if params.max_new_tokens == 0:
            self._end("length")

    @property
    def context(self) -> CompressedContext:
        """The one it began with, until its first compaction."""
        return self.cache.context

    @property
    def running(self) -> bool:
        return self.finish_reason is None

    def check(self) -> None:
        """Take the unchecked tokens one at a time. Whatever follows the one that ends the sequence is dropped."""
        params, tokens, self.unchecked = self.params, self.unchecked, []
        for token, logprob in tokens:
            if not self.running:
                break
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            if token in params.eos_token_id:
                self._end("eos", token)
            elif token in params.stop_token_ids:
                self._end("stop", token)
            else:
                since = self.answer.add(token)
                if len(self.token_ids) > params.min_new_tokens and (match := self.answer.find_stop(since)):
                    stop, end = match
                    self._end("stop", stop, end if params.include_stop_string else end - len(stop))
                elif len(self.token_ids) == params.max_new_tokens:
                    self._end("length")

    def _end(self, reason: str, stop: str | int | None = None, cut: int | None = None) -> None:
        self.finish_reason, self.stop = reason, stop
        self.answer.close(cut)

    def feed(self, batch: Batch) -> StepInput:
        """The next model call's input: the prompt at first, later the last token and a draft of the next ones."""
        params, count, self.draft = self.params, len(self.token_ids), []
        room = self.cache.make_room(batch, 0 if count else min(params.max_new_tokens - 1, FIRST_TOKENS))
        if count and (limit := min(params.prompt_lookup_num_tokens, params.max_new_tokens - count - 1, room)):
            guess = draft(self.context.token_text, "".join(map(chr, self.prompt + self.token_ids)), limit)
            self.draft = list(takewhile(lambda t: t not in params.eos_token_id | params.stop_token_ids, guess))
        return self.cache.feed(batch, self.draft, len(self.draft) + 1)

    def receive(self, batch: Batch, chosen: Sequence[tuple[int, float]]) -> None:
        """A call's tokens and log-probabilities. Each counts only if the draft before it was what was chosen."""
        agreed = len(list(takewhile(lambda pair: pair[0][0] == pair[1], zip(chosen, self.draft, strict=False))))
        if any(math.isnan(logprob) for _, logprob in chosen[: agreed + 1]):
            raise not_finite("logits")
        self.unchecked = list(chosen[: agreed + 1])
        self.model_calls += 1
        self.cache.advance(batch, [token for token, _ in self.unchecked])
        self.read_bytes += self.cache.read_bytes

    @property
    def details(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("token_ids", "logprobs", "finish_reason", "stop", "model_calls")}
        own |= {"top_logprobs": self.top_logprobs[: len(self.token_ids)]} if self.params.top_logprobs else {}
        own |= dict(zip(("reasoning", "final_answer"), self.answer.split(), strict=True))
        own |= {"index_bytes": index.nbytes} if (index := self.cache.recalled.index) else {}
        own |= {"read_bytes": round(self.read_bytes / max(1, self.model_calls))} if self.params.selector else {}
        return own | {"peak_cache_bytes": self.cache.peak_bytes, "final_cache_bytes": self.cache.nbytes}
