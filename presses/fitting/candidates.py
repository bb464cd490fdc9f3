"""Which entries a fit may choose from, and how many it may keep: by a press's word, or by the segments' scores.

Heads that share a budget are a *group*. Lists have one item for each stack, unless they say otherwise.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.prefill import Prefill
from kvpress_like.ratio import n_dropped
from kvpress_like.selection import N_SINKS
from kvpress_like.support.transfer import sent

from .heads import FITTED, MARKS
from .segments import Plan, Segment
from .stacks import VECTORS, Columns, Sliced, ranks

LEAST = 16  # candidates of each head. One that spreads its attention has only low scores, and still needs a few entries


@dataclass(frozen=True, eq=False)
class Offer:
    """A stack's entries as [A, n], and two masks [A, n]."""

    columns: Columns
    """But keys and values have no padding: they are [E, d], with the heads end to end."""
    offered: Tensor
    favoured: Tensor
    """Those that a press would keep."""


class Candidates(ABC):
    base: Prefill
    """The result, but for its pressed layers."""
    groups: list[list[int]]
    """The group of each head."""

    @abstractmethod
    def earlier(self) -> list[tuple[Columns, list[int]]]:
        """The entries that stay of those that were pressed before, with the heads end to end, and their lengths."""

    @abstractmethod
    def allowed(self, k: int) -> list[int]:
        """For each group, how many entries it may have up to the end of slice k."""

    @abstractmethod
    def offers(self, segment: Segment, room: list[int]) -> list[Offer]:
        """The segment's candidates, of which each group has this much `room`."""


def widened(ratio: float, surplus: float) -> float:
    """The ratio that leaves the candidates."""
    return ratio - min(surplus, 1 - ratio, ratio / 2)


class FromPress(Candidates):
    """Offers what `wider` holds, and keeps as many entries in each segment as the `selection` has there."""

    def __init__(self, plan: Plan, selection: Prefill, wider: Prefill) -> None:
        self.base, self.chosen, self.wider = selection, plan.sliced(selection, MARKS), plan.sliced(wider, MARKS)
        # A selection that gives all heads of a layer, or all layers, the same size was asked to, so that stays.
        layers = [selection.layers[i] for stack in plan.stacks for i in stack]
        by_head = all(entries.even and len(entries.lengths) > 1 for entries in layers)
        by_layer = len({len(entries.keys) for entries in layers}) == 1
        numbers: dict[object, int] = {}
        self.groups = [
            [
                numbers.setdefault((i, h) if by_head else i if by_layer else None, len(numbers))
                for i in stack
                for h in range(chosen.n_heads)
            ]
            for stack, chosen in zip(plan.stacks, self.chosen, strict=True)
        ]

    def earlier(self) -> list[tuple[Columns, list[int]]]:
        return [(chosen.take(0), chosen.lengths(0)) for chosen in self.chosen]

    def allowed(self, k: int) -> list[int]:
        return by_group([chosen.before[:, k + 1].tolist() for chosen in self.chosen], self.groups)

    def offers(self, segment: Segment, room: list[int]) -> list[Offer]:
        offers = []
        for chosen, wider in zip(self.chosen, self.wider, strict=True):
            columns, present = _offered(wider, segment.slice)
            theirs, real = chosen.padded(segment.slice, ["positions"])
            positions = theirs["positions"].where(real, torch.iinfo(torch.int32).max)
            nearest = torch.searchsorted(positions, columns["positions"]).clamp(max=real.shape[1] - 1)
            offers.append(Offer(columns, present, positions.gather(1, nearest) == columns["positions"]))
        return offers


class FromScores(Candidates):
    """Offers the best-scored entries of the whole model. Each segment keeps the same fraction of its entries."""

    def __init__(self, plan: Plan, ratio: float, surplus: float) -> None:
        self.base, self.whole = plan.prefill, plan.sliced(plan.prefill, MARKS)
        self.groups = [[0] * len(whole.before) for whole in self.whole]
        self.extra = ratio - widened(ratio, surplus)
        self.before: list[int] = torch.cat([whole.before for whole in self.whole]).sum(0).tolist()
        total, old = self.before[-1], self.before[1]
        self.budget = total - n_dropped(total, ratio)
        # Entries that were pressed before keep the share of the tokens that they stand for.
        share = self.budget * plan.start // len(plan.prefill.token_ids)
        self.kept = min(old, max(share, self.budget - (total - old)))

    def earlier(self) -> list[tuple[Columns, list[int]]]:
        found = [whole.padded(0, [FITTED["worth"]]) for whole in self.whole]
        best = [mask.cpu() for mask in self._best(found, [one[FITTED["worth"]] for one, _ in found], self.kept)]
        return [(whole.take(0, only=mask), mask.sum(1).tolist()) for whole, mask in zip(self.whole, best, strict=True)]

    def allowed(self, k: int) -> list[int]:
        old, total = self.before[1], self.before[-1]
        return [self.kept + (self.budget - self.kept) * (self.before[k + 1] - old) // max(1, total - old)]

    def offers(self, segment: Segment, room: list[int]) -> list[Offer]:
        k = segment.slice
        found = [whole.padded(k, ["positions"]) for whole in self.whole]
        best = self._best(found, segment.scores, room[0] + int(self.extra * (self.before[k + 1] - self.before[k])))
        offers = []
        for whole, (columns, present), scores, mask in zip(self.whole, found, segment.scores, best, strict=True):
            mask = mask.scatter(1, scores.topk(min(LEAST, scores.shape[1])).indices, True)
            columns, offered = _offered(whole, k, ((mask | (columns["positions"] < N_SINKS)) & present).cpu())
            offers.append(Offer(columns, offered, torch.zeros_like(offered)))
        return offers

    def _best(self, found: list[tuple[Columns, Tensor]], scores: list[Tensor], count: int) -> list[Tensor]:
        """Masks of the `count` entries with the highest scores."""
        scores = [part.where(present, -torch.inf) for part, (_, present) in zip(scores, found, strict=True)]
        places = ranks(scores, [sent(own, part.device) for own, part in zip(self.groups, scores, strict=True)])
        return [present & (place < count) for (_, present), place in zip(found, places, strict=True)]


def _offered(entries: Sliced, k: int, only: Tensor | None = None) -> tuple[Columns, Tensor]:
    columns, present = entries.padded(k, [name for name in entries.names if name not in VECTORS], only)
    return columns | entries.take(k, VECTORS, only), present


def by_group(counts: list[list[int]], groups: list[list[int]]) -> list[int]:
    """The sum of the heads' counts in each group."""
    sums = [0] * (max(map(max, groups)) + 1)
    for own, numbers in zip(counts, groups, strict=True):
        for count, group in zip(own, numbers, strict=True):
            sums[group] += count
    return sums
