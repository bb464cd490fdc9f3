"""From logits to tokens, on the logits' device: the same few operators for any number of sequences, and one read."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.transfer import beside
from .drawing import draw
from .sequence import SequenceState

EXCLUDED = -1e30  # processors exclude ids with −inf or with the least finite number


class Choice(NamedTuple):
    """One token to choose: the one after a sequence's answer and the first `n_drafted` tokens of its draft."""

    sequence: SequenceState
    n_drafted: int

    @property
    def number(self) -> int:
        return len(self.sequence.token_ids) + self.n_drafted

    def ids(self) -> np.ndarray:
        """All the tokens before it."""
        sequence = self.sequence
        return np.concatenate(
            [sequence.context.token_tensor.numpy(), sequence.cache.ids + sequence.draft[: self.n_drafted]]
        )

    def recent(self, ids: np.ndarray) -> np.ndarray:
        """Those of the ids that the penalties look at."""
        window = self.sequence.params.repeat_last_n
        return ids if window is None else ids[max(0, len(ids) - window) :]


def choose(sequences: Sequence[SequenceState], logits: Tensor) -> list[list[tuple[int, float]]]:
    """For each sequence, the token and its log-probability after its last token and after each token of its draft.

    A token is chosen as it would be without speculation, and the draft only decides which choices are kept. So
    speculation changes neither the distribution nor, with a seed, the draws.
    """
    choices = [Choice(sequence, n) for sequence in sequences for n in range(len(sequence.draft) + 1)]
    logits = logits.float()
    scores = _constrained(_shifted(_penalised(logits, choices), choices), choices)
    tokens = _pick(scores, choices)
    accepted = True
    for at, choice in enumerate(choices):
        # A processor may keep state, so it must never see a draft that was rejected.
        if choice.sequence.params.logits_processor and (accepted or not choice.n_drafted):
            tokens[at] = _pick(_processed(scores[at : at + 1].clone(), choice), [choice])[0]
            accepted = choice.sequence.draft[choice.n_drafted :][:1] == [int(tokens[at])]
    logprobs = logits.log_softmax(-1)
    _note_likeliest(logprobs, choices)
    logprobs = logprobs.gather(1, tokens[:, None])[:, 0]
    chosen = ((int(token), logprob) for token, logprob in torch.stack([tokens.float(), logprobs], 1).tolist())
    return [list(islice(chosen, len(sequence.draft) + 1)) for sequence in sequences]


def _penalised(logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    penalties = np.array([choice.sequence.params.repetition_penalty for choice in choices], np.float32)
    if (penalties == 1).all():
        return logits
    seen = np.zeros(logits.shape, bool)
    for at in np.flatnonzero(penalties != 1).tolist():
        seen[at, choices[at].recent(choices[at].ids())] = True
    penalty = beside(logits, penalties[:, None])
    return torch.where(beside(logits, seen), torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _shifted(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """`logit_bias`, and the penalties for tokens of the answer."""
    params = [choice.sequence.params for choice in choices]
    shifted = [at for at, one in enumerate(params) if one.logit_bias or one.presence_penalty or one.frequency_penalty]
    if not shifted:
        return scores
    shifts = np.zeros(scores.shape, np.float32)
    for at in shifted:
        (sequence, n_drafted), one = choices[at], params[at]
        answer = np.array(sequence.token_ids + sequence.draft[:n_drafted], np.int64)
        ids, counts = np.unique(choices[at].recent(answer), return_counts=True)
        shifts[at, list(one.logit_bias)] = list(one.logit_bias.values())
        shifts[at, ids] -= one.presence_penalty + one.frequency_penalty * counts
    return scores + beside(scores, shifts)


def _constrained(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    """Once a draft has left the grammar, the choices after it are never kept, and so need no mask."""
    guided = [
        (at, sequence)
        for at, (sequence, n_drafted) in enumerate(choices)
        if sequence.guide is not None and not n_drafted
    ]
    if not guided:
        return scores
    banned = np.zeros(scores.shape, bool)
    for at, sequence in guided:
        allowed = sequence.guide.allowed(sequence.token_ids, sequence.draft)[:, : scores.shape[1]]
        banned[at : at + len(allowed)] = True
        banned[at : at + len(allowed), : allowed.shape[1]] = ~allowed
    return scores.masked_fill(beside(scores, banned), -torch.inf)


def _note_likeliest(logprobs: Tensor, choices: Sequence[Choice]) -> None:
    """Those of a rejected draft are overwritten by the next step."""
    if most := max(choice.sequence.params.top_logprobs for choice in choices):
        values, ids = (part.tolist() for part in logprobs.topk(most))
        for choice, pairs in zip(choices, map(zip, ids, values), strict=True):
            if count := choice.sequence.params.top_logprobs:
                choice.sequence.top_logprobs[choice.number :] = [dict(islice(pairs, count))]


def _processed(scores: Tensor, choice: Choice) -> Tensor:
    ids = beside(scores, choice.ids()[None])
    for processor in choice.sequence.params.logits_processor:
        scores = processor(ids, scores)
    if not (scores > EXCLUDED).any():
        raise ValueError(f"logits_processor left no token to choose after {choice.number} tokens")
    return scores


def _pick(scores: Tensor, choices: Sequence[Choice]) -> Tensor:
    masked = [(at, token) for at, one in enumerate(choices) for token in one.sequence.params.masked_ids(one.number)]
    if masked:
        rest = scores.index_put(tuple(beside(scores, np.array(masked).T)), scores.new_full((), -torch.inf))
        scores = torch.where(rest.amax(1, keepdim=True) > EXCLUDED, rest, scores)  # it yields if nothing else is left
    tokens = scores.argmax(-1)
    if sampled := [at for at, one in enumerate(choices) if one.sequence.params.do_sample]:
        index = beside(scores, np.array(sampled))
        streams = [f"{choices[at].sequence.seed} {choices[at].number}" for at in sampled]
        tokens[index] = draw(scores[index], [choices[at].sequence.params for at in sampled], streams)
    return tokens
