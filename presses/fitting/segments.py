"""Cutting the context into segments, each with the target of its fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kvpress_like.backends.cpu import release_freed_memory
from kvpress_like.prefill import Prefill

from .effort import Effort
from .exchanges import Attended, observe
from .stacks import Sliced, stacks
from .synthetic_queries import references, room_after
from .targets import Stakes, Target, draws, stakes_of, summarise

OTHER_TOKENS = 10  # of the answer in an exchange on another segment. Many short ones do more than a few long ones
SPACING = 10  # one in so many of those joins a segment's, within the effort's limits
SHARED_BYTES = 2**30  # targets up to this size are kept for the other ratios of a sweep
BEYOND = 2**31 - 1  # the last segment also has any entries that a press has put after the text


@dataclass(frozen=True, eq=False)
class Segment:
    """Its parts are lists with one item for each stack."""

    slice: int
    """Its number in anything that `Plan.sliced` gives."""
    targets: list[Target]
    scores: list[Tensor]
    """[A, n], the log scores of the segment's entries in the full cache."""


class Plan:
    """Runs of sentences of about equal length, which cover the context from token `start` on."""

    def __init__(self, prefill: Prefill, start: int, effort: Effort, gradients: bool) -> None:
        """Without `gradients`, the model runs no backward pass."""
        self.prefill, self.effort, self.gradients, self.stacks = prefill, effort, gradients, stacks(prefill.runner)
        self.start = start
        exchanges = references(prefill, start, effort.answers)
        self.rows = [[*one.question, *one.answer, *one.sequel][: room_after(prefill)] for one in exchanges]
        self.beginnings = [
            row[: len(one.question) + OTHER_TOKENS] for row, one in zip(self.rows, exchanges, strict=True)
        ]
        count = min(len(self.rows), -(-sum(map(len, self.rows)) // effort.segment))
        self.firsts = [len(self.rows) * k // count for k in range(count + 1)]
        stops = list(accumulate((len(one.answer) for one in exchanges), initial=max(start, prefill.n_opening)))
        self.bounds = [start, *(stops[first] for first in self.firsts[1:-1]), BEYOND]

    def sliced(self, prefill: Prefill, marks: Sequence[str] = ()) -> list[Sliced]:
        """For each stack. Slice 0 has the entries before `start`, and each later one a segment's."""
        return [Sliced([prefill.layers[i] for i in stack], self.bounds, marks) for stack in self.stacks]

    def segments(self) -> Iterator[Segment]:
        prefill, count = self.prefill, len(self.bounds) - 1
        specs = [prefill.runner.specs[i] for i in prefill.runner.pressed]
        size = sum(2 * spec.n_heads * (spec.key_size + spec.value_size) for spec in specs)
        shared = prefill.memo.shared and count * self.effort.queries * size <= SHARED_BYTES
        for n, (first, last) in enumerate(pairwise(self.firsts)):
            prefill.progress("fit", n, count)
            run = partial(self._segment, n + 1, self.rows[first:last] + self._others(n))
            yield prefill.memo.get((Segment, self.effort, self.gradients, *self.bounds, n), run) if shared else run()
        prefill.progress("fit", count, count)

    def _others(self, n: int) -> list[list[int]]:
        """The beginnings of exchanges outside segment n: evenly spread, and other ones for each segment."""
        fewest, most = self.effort.others
        others = self.beginnings[: self.firsts[n]] + self.beginnings[self.firsts[n + 1] :]
        step = max(1, -(-len(others) // min(most, max(fewest, len(others) // SPACING))))
        return others[n % step :: step]

    @cached_property
    def _whole(self) -> list[Sliced]:
        return self.sliced(self.prefill)

    @cached_property
    def _stakes(self) -> dict[int, Stakes]:
        total = sum(map(len, self.rows))
        size = min(self.effort.sample, max(total // 4, len(self.rows[0])), room_after(self.prefill) or total)
        spread = self.rows[:: max(1, total // (size + len(self.rows[0])))]
        return stakes_of(self.prefill, [token for row in spread for token in row][:size] if self.gradients else [])

    def _segment(self, k: int, rows: Sequence[Sequence[int]]) -> Segment:
        runner, stakes = self.prefill.runner, self._stakes
        entries = [whole.by_layer(k) for whole in self._whole]
        places = {i: (s, n) for s, stack in enumerate(self.stacks) for n, i in enumerate(stack)}
        counts = [whole.before[:, k + 1].split(whole.n_heads) for whole in self._whole]
        draw, targets, scores = cache(draws), dict[int, Target](), dict[int, Tensor]()

        def note(i: int, attended: Attended) -> None:
            random, (s, n) = draw(attended.total[0].numel(), self.effort.queries, attended.total.device), places[i]
            target, scores[i] = summarise(attended, entries[s](n), stakes[i], runner.params(i), random)
            if s not in targets:
                targets[s] = target.blank(len(self._whole[s].before))
            targets[s].put(slice(n * len(scores[i]), (n + 1) * len(scores[i])), target)
            if len(scores) % 3 == 0:
                release_freed_memory()

        release_freed_memory()  # each stage would otherwise add its own holes to those of the last
        observe(self.prefill, rows, {i: counts[s][n].tolist() for i, (s, n) in places.items()}, note)
        release_freed_memory()
        by_stack = [torch.cat([scores[i] for i in stack]).nan_to_num() for stack in self.stacks]
        return Segment(k, [targets[s] for s in range(len(self.stacks))], by_stack)
