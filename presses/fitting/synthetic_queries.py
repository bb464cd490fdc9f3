"""Questions and answers cut from the context itself, which stand in for those that a user will ask.

They make no sense, and need not: what matters is that they stand where real ones will, in the chat template, and
make the model look things up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from kvpress_like.prefill import Prefill

N_SEQUEL = 4  # tokens that an answer runs on, so that the way from a sentence to the next is kept too
N_CUE = 6  # tokens of the context that a question quotes
FIT_OPENERS = (
    *("What is", "Who", "When did", "Which", "How many"),
    *("Where was", "Why did the", "What was the", "\nWhat does", "\n\nHow"),
)
GENERAL_QUESTION = "What does the text say"
PROBE_OPENERS = ("What about", "In what year was", "What are", "How is")
COPY_OPENER = "Quote the place that has"
COPY_TOKENS = 32  # of one copied span


@dataclass(frozen=True)
class SyntheticQuery:
    """Token ids to run after the context. `question` ends with the template's closing."""

    question: list[int]
    answer: list[int]
    sequel: Sequence[int] = ()
    """What follows the answer in the context."""


def room_after(prefill: Prefill) -> int | None:
    """The positions that the model has left after the context."""
    limit = prefill.runner.position_limit
    return None if limit is None else limit - prefill.next_position


def sentences(prefill: Prefill, start: int, shortest: int, longest: int) -> Iterator[list[int]]:
    """The user's tokens from `start` on, cut after a sentence where possible, else after a clause, else anywhere."""
    ids, start = prefill.token_ids, max(start, prefill.n_opening)
    endings = {token: prefill.prompts.decode([token]).rstrip(" ")[-1:] for token in set(ids[start:])}
    while start < len(ids):
        last = min(len(ids), start + longest)
        stops = range(start + shortest, last + 1)
        clause = next((stop for stop in reversed(stops) if endings[ids[stop - 1]] in (",", ";")), last)
        stop = next((stop for stop in stops if endings[ids[stop - 1]] in (".", "\n")), clause)
        yield list(ids[start:stop])
        start = stop


def references(prefill: Prefill, start: int, lengths: tuple[int, int]) -> list[SyntheticQuery]:
    """For each sentence from `start` on, a question that quotes a few of its tokens, answered by the sentence.

    `lengths` bounds a sentence's tokens. The text's first sentence answers a general question instead, since
    that is where a summary begins.
    """
    prompts, rng = prefill.prompts, Random(0)
    openers, closing = [prompts.encode(text) for text in FIT_OPENERS], prompts.encode("?" + prompts.frame()[1])
    exchanges: list[SyntheticQuery] = []
    for sentence, following in pairwise([*sentences(prefill, start, *lengths), []]):
        first = rng.randrange(max(1, len(sentence) - N_CUE))
        question = [*rng.choice(openers), *sentence[first : first + N_CUE], *closing]
        if not exchanges and start <= prefill.n_opening:
            question = [*prompts.encode(GENERAL_QUESTION), *closing]
        exchanges.append(SyntheticQuery(question, sentence, following[:N_SEQUEL]))
    return exchanges


def probes(prefill: Prefill, count: int) -> list[SyntheticQuery]:
    """Questions on evenly spread places, in other words than the references, for the model to answer itself.

    Every second answer is begun with the quoted tokens. The model then goes on to recall what follows them, even
    in a list or a table, where it might otherwise answer without reading.
    """
    prompts, ids = prefill.prompts, list(prefill.token_ids[prefill.n_opening :])
    closing = prompts.encode("?" + prompts.frame()[1])
    exchanges = []
    for n in range(count):
        first = max(0, len(ids) - N_CUE) * (2 * n + 1) // (2 * count)
        cue = ids[first : first + N_CUE]
        opener = prompts.encode(PROBE_OPENERS[n // 2 % len(PROBE_OPENERS)])
        exchanges.append(SyntheticQuery([*opener, *cue, *closing], cue if n % 2 else []))
    return exchanges


def copies(prefill: Prefill, count: int) -> list[SyntheticQuery]:
    """Requests to copy up to `count` spans of the text. Each ends with the tokens before its span, as a cue.

    Half of the spans are spread evenly. The others are those with the fewest characters, where the identifiers,
    numbers and code are: the tokenizer has no words for them.
    """
    prompts, ids = prefill.prompts, list(prefill.token_ids[prefill.n_opening :])
    starts = range(min(N_CUE, len(ids) // 2), len(ids), COPY_TOKENS)
    spread = {starts[len(starts) * (2 * n + 1) // (2 * (count // 2))] for n in range(count // 2) if starts}
    others = sorted({*starts} - spread, key=lambda at: (len(prompts.decode(ids[at : at + COPY_TOKENS])), at))
    opener, closing = prompts.encode(COPY_OPENER), prompts.encode("." + prompts.frame()[1])
    cues = {at: ids[max(0, at - N_CUE) : at] for at in sorted([*spread, *others[: count - len(spread)]])}
    return [SyntheticQuery([*opener, *cue, *closing, *cue], ids[at : at + COPY_TOKENS]) for at, cue in cues.items()]
