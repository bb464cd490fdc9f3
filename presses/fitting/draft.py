"""A compressed cache in the making, which is settled one segment of the context at a time."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpress_like.backends.cpu import release_freed_memory
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams
from kvpress_like.prefill import Prefill
from kvpress_like.support.transfer import sent

from .candidates import Candidates, Offer, by_group
from .descent import descend
from .heads import FITTED, Heads
from .pool import Pool
from .pruning import prune
from .rounding import coarse_bits, key_means, rounded, with_key_codes
from .segments import Plan, Segment
from .solver import fit_biases_and_values, fit_values
from .stacks import VECTORS, Columns
from .targets import Target


class Draft:
    """Its lists have one item for each stack."""

    def __init__(self, plan: Plan, candidates: Candidates, ridge: float, steps: int) -> None:
        self.plan, self.candidates, self.ridge, self.steps = plan, candidates, ridge * plan.effort.ridge, steps
        self.pools = [Pool(*earlier) for earlier in candidates.earlier()]
        self.bits = coarse_bits(plan.prefill)
        self.means = {i: key_means(plan.prefill, i) for stack in plan.stacks for i in stack if self.bits}

    def settle(self, segment: Segment, last: bool) -> None:
        """Choose among the segment's candidates, and fit those that stay. The `last` to use it may spoil it."""
        runner, groups, effort = self.plan.prefill.runner, self.candidates.groups, self.plan.effort
        settled = by_group([pool.lengths for pool in self.pools], groups)
        room = [
            max(0, most - count) for most, count in zip(self.candidates.allowed(segment.slice), settled, strict=True)
        ]
        offers, params = self.candidates.offers(segment, room), [runner.params(stack[0]) for stack in self.plan.stacks]
        stacks = [
            _heads(effort.shared, last, *parts)
            for parts in zip(self.pools, offers, segment.targets, params, strict=True)
        ]
        counts = by_group([offer.offered.sum(1).tolist() for offer in offers], groups)
        numbers = [sent(own, offer.offered.device) for own, offer in zip(groups, offers, strict=True)]
        for n, stays in enumerate(prune(stacks, numbers, counts, room, self.ridge, effort.shrink)):
            heads, widths = stacks.pop(0)[0].keep(stays)
            release_freed_memory()
            self._fit(heads, widths, self.plan.stacks[n])
            _store(self.pools[n], heads, offers[n])

    def _fit(self, heads: Heads, widths: list[int], stack: list[int]) -> None:
        effort, spec, counts = self.plan.effort, self.plan.prefill.runner.specs[stack[0]], heads.new.sum(1).tolist()
        means = torch.cat([self.means[i] for i in stack]) if self.bits else None
        largest = min(torch.finfo(dtype).max for dtype in (spec.dtype, torch.float32))
        moves = [self.steps > 0 and 0 < count <= effort.crowded for count in counts]
        for moving in (False, True):
            own = [width if move == moving else 0 for width, move in zip(widths, moves, strict=True)]
            for which, _, batch in heads.batches(own):
                if moving:  # the segment's evidence counts once
                    batch = replace(fit_biases_and_values(batch, self.ridge), evidence=batch.evidence)
                    batch = descend(batch, self.steps, effort.minibatch, spec.dtype)
                if means is not None and self.bits:
                    batch = rounded(batch, means[which], self.bits)
                batch = (fit_values if moving and not self.bits else fit_biases_and_values)(batch, self.ridge)
                heads.update(which, replace(batch, values=batch.values.clamp(-largest, largest)))

    def finished(self) -> Prefill:
        base, layers = self.candidates.base, dict[int, Entries]()
        for stack, pool in zip(self.plan.stacks, self.pools, strict=True):
            layers.update(zip(stack, pool.finished([base.layers[i].next_position for i in stack]), strict=True))
        fitted = replace(base.with_layers(layers), bits=self.plan.prefill.bits)
        return with_key_codes(fitted, self.means) if self.bits else fitted


def _heads(
    shared: int, last: bool, pool: Pool, offer: Offer, target: Target, params: AttentionParams
) -> tuple[Heads, list[int]]:
    """The earlier entries in use and the candidates. The index is a row of the pool, or a place in the offer."""
    index, earlier, target = pool.split(target, params, shared, owned=last)
    places = torch.arange(offer.offered.shape[1], device=index.device).expand_as(offer.offered)
    parts = {}
    for field, name in FITTED.items():
        old, own = earlier.pop(name), offer.columns.pop(name)
        if name in VECTORS:
            parts[field] = torch.cat([old.flatten(0, 1), own, own.new_zeros(1, own.shape[1])])
        else:
            parts[field] = torch.cat([old, own], 1)
    parts["evidence"][:, index.shape[1] :] = 0  # what an earlier fit of the same tokens left is of no use
    offered = offer.offered.flatten().cumsum(0).view_as(places) + (index.numel() - 1)
    rows = torch.cat([torch.arange(index.numel(), device=index.device).view_as(index), offered], 1)
    new, favoured = (pad(mask, (index.shape[1], 0)) for mask in (offer.offered, offer.favoured))
    heads = Heads(target, params, torch.cat([index, places], 1), new, favoured, **parts, rows=rows)
    return heads.keep(torch.cat([index >= 0, offer.offered], 1))


def _store(pool: Pool, heads: Heads, offer: Offer) -> None:
    def fitted(mask: Tensor) -> tuple[Columns, Any]:
        where = mask.nonzero(as_tuple=True)
        rows = heads.rows[where]
        return {name: getattr(heads, f)[rows if name in VECTORS else where] for f, name in FITTED.items()}, where

    columns, where = fitted((heads.index >= 0) & ~heads.new)
    pool.update(heads.index[where], columns)
    columns, where = fitted(heads.new)
    others = {name: column[where[0], heads.index[where]] for name, column in offer.columns.items()}
    pool.add(columns | others, where[0], heads.new.sum(1).tolist())
