"""How far a compressed context's predictions are from the full one's, on answers that the model writes itself."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpress_like.compress.contexts import closed, empty
from kvpress_like.engine.batch import Batch
from kvpress_like.engine.step import StepInput
from kvpress_like.inputs.prompts import ContextPrompt
from kvpress_like.kv.context import CompressedContext
from kvpress_like.kv.identity import ModelIdentity
from kvpress_like.model.vision.images import images_in
from kvpress_like.prefill import Prefill

from .synthetic_queries import copies, probes, room_after

LOGITS = 2**24  # the most to ask for in one call, unless one probe needs more
N_LIKELIEST = 256  # tokens whose probabilities are kept for each step of a copy


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: list[int]
    """The question, and the full cache's answer but for its last token."""
    expected: Tensor
    """[n, vocab], the full cache's log-probabilities after each of the last n tokens."""
    likeliest: Tensor | None = None
    """[n, k], if `expected` has only these tokens, and then all the others as one."""

    def divergence(self, logits: Tensor) -> Tensor:
        """The mean KL from the full cache to these logits [n, vocab]."""
        found = logits.float().log_softmax(-1)
        found = found if self.likeliest is None else _lumped(found, self.likeliest)
        terms = self.expected.exp() * (self.expected - found)
        return terms.masked_fill(self.expected.isneginf(), 0).sum(-1).clamp(min=0).mean()

    def lumped(self) -> "Probe":
        """With only the likeliest tokens of each step, in tensors that a backward pass can use."""
        likeliest = self.expected.topk(min(N_LIKELIEST, self.expected.shape[1] - 1)).indices
        return Probe(self.tokens, _lumped(self.expected, likeliest), likeliest)


def _lumped(logprobs: Tensor, likeliest: Tensor) -> Tensor:
    others = logprobs.scatter(1, likeliest, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([logprobs.gather(1, likeliest), others], 1)


def probe_prompts(prefill: Prefill, count: int, length: int, press: str = "AutoPress") -> list[list[int]]:
    """The ids before each answer. Refuses a model or a context that cannot run them. Reads no layers."""
    if not prefill.runner.batched:
        name = type(prefill.runner.model).__name__
        raise ValueError(f"{press} runs its probes as a batch, which {name} cannot: use FittedPress with a ratio")
    if images_in(prefill.token_ids):
        raise ValueError(f"{press} makes its probes from the text, so it takes no images: use FittedPress with a ratio")
    rows = [one.question + one.answer for one in probes(prefill, count)]
    longest, room = max(map(len, rows)), room_after(prefill)
    if room is not None and longest + length > room:
        raise ValueError(
            f"{press} asks questions after the context's {prefill.next_position} tokens, and the model's positions "
            f"leave no room: pass max_context_length={prefill.next_position + room - longest - length}"
        )
    return rows


@torch.inference_mode()
def answer_probes(prefill: Prefill, prompts: Sequence[Sequence[int]], length: int) -> list[Probe]:
    """The full cache's greedy answers to these prompts, of up to `length` tokens."""
    rows = [list(prompt) for prompt in prompts]
    [context], batch = _contexts([replace(prefill, bits=None)]), Batch(prefill.backend)
    expected: list[list[Tensor]] = [[] for _ in rows]
    feeds = {n: StepInput(n, context, 0, list(row), 1) for n, row in enumerate(rows)}
    while feeds:
        logprobs = batch.step(list(feeds.values())).float().log_softmax(-1)
        for n, found, token in zip(list(feeds), logprobs, logprobs.argmax(-1).tolist(), strict=True):
            expected[n].append(found)
            if token in prefill.prompts.special_ids or len(expected[n]) == length:
                del feeds[n]
            else:
                feeds[n] = StepInput(n, context, len(rows[n]), [token], 1, state=feeds[n].new_state)
                rows[n].append(token)
    return [Probe(row, torch.stack(steps)) for row, steps in zip(rows, expected, strict=True)]


@torch.inference_mode()
def copy_probes(prefill: Prefill, count: int) -> list[Probe]:
    """The full cache's predictions while it copies spans of the text."""
    spans = [(one.question, one.answer[: _room(prefill) - len(one.question)]) for one in copies(prefill, count)]
    rows = [([*question, *answer[:-1]], len(answer)) for question, answer in spans if len(question) < _room(prefill)]
    found = zip(rows, _logits(replace(prefill, bits=None), rows), strict=True)
    return [Probe(tokens, logits.float().log_softmax(-1)).lumped() for (tokens, _), logits in found]


@torch.inference_mode()
def divergences(candidate: Prefill, answered: Sequence[Probe]) -> list[float]:
    """KL(full ‖ candidate) on each probe, in nats a token."""
    logits = _logits(candidate, [(probe.tokens, len(probe.expected)) for probe in answered])
    return torch.stack(list(map(Probe.divergence, answered, logits))).tolist() if answered else []


def _logits(prefill: Prefill, rows: Sequence[tuple[list[int], int]]) -> Iterator[Tensor]:
    """For each row of tokens, the logits after so many of its last ones."""
    [context], batch = _contexts([prefill]), Batch(prefill.backend)
    size = max(1, LOGITS // (prefill.runner.config.vocab_size * max((count for _, count in rows), default=1)))
    for first in range(0, len(rows), size):
        feeds = [StepInput(n, context, 0, *row) for n, row in enumerate(rows[first : first + size])]
        yield from batch.step(feeds).split([feed.n_logits for feed in feeds])
        for feed in feeds:
            batch.release(feed.sequence)


def _room(prefill: Prefill) -> int:
    return room_after(prefill) or sys.maxsize


def _contexts(prefills: Sequence[Prefill]) -> list[CompressedContext]:
    identity = ModelIdentity("", {}, "")  # these contexts never leave their model
    return [closed(empty(one.runner, ContextPrompt((), ""), identity), one, one.bits, False) for one in prefills]
