"""From a layer's attention to what the fit aims at: a sample of the queries, and a score for each entry."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from kvpress_like.model.attention import AttentionParams
from kvpress_like.prefill import Prefill
from kvpress_like.selection import N_SINKS
from kvpress_like.support.errors import attempt
from kvpress_like.support.transfer import sent

from ..reconstruction.kvgrad import sensitivities
from ..reconstruction.projection import OUTPUT_NAMES, output_blocks
from .exchanges import Attended
from .stacks import BATCH_ELEMENTS, Columns, picker

EVENNESS = 0.3  # added to the metric's eigenvalues, whose mean is 1, so that no direction of the output is free
FLOOR = 0.5  # added to each query's importance, whose mean is 1, so that any may be drawn
# Targets are most of a fit's memory. This rounding of them is far below what the fit leaves unexplained.
NARROW = {"queries": torch.int16, "output": torch.int8, "rest_output": torch.int8}


@dataclass(frozen=True, eq=False)
class Target:
    """The attention of A heads for Q queries each, in a random order. The first five parts are `Attended`'s."""

    queries: Tensor
    """[A, Q, d]. This and the two outputs are whole numbers on the `grids`, until `heads` widens them."""
    output: Tensor
    total: Tensor
    rest: Tensor
    rest_output: Tensor
    weight: Tensor
    """[A, Q], how many queries each stands for, times how much its query head counts."""
    metric: Tensor
    """[A, dv, dv]. An error e in a head's output costs eᵀ·metric·e, which can be compared across heads and layers."""
    grids: Mapping[str, Tensor] = field(default_factory=dict)
    """[A, 2, d] for each part in `NARROW`: the centre and the step of each channel."""

    def blank(self, count: int) -> Target:
        """Room for `count` heads like these, which `put` fills."""
        return self._map(lambda part: part.new_empty(count, *part.shape[1:]))

    def put(self, heads: slice, other: Target) -> None:
        for ours, theirs in zip(self._tensors(), other._tensors(), strict=True):
            ours[heads] = theirs

    def heads(self, which: Tensor) -> Target:
        """In float32."""
        own = self._map(lambda part: part.index_select(0, which))
        wide = {name: torch.addcmul(grid[:, :1], getattr(own, name), grid[:, 1:]) for name, grid in own.grids.items()}
        return replace(own, **wide, grids={})

    def with_own_rest(self) -> Target:
        """A copy whose rest `set_rest` may change."""
        grids = {**self.grids, "rest_output": self.grids["rest_output"].clone()}
        return replace(self, rest=self.rest.clone(), rest_output=self.rest_output.clone(), grids=grids)

    def set_rest(self, which: Tensor, rest: Tensor, rest_output: Tensor) -> None:
        self.rest[which] = rest
        self.rest_output[which], self.grids["rest_output"][which] = narrowed(rest_output, NARROW["rest_output"])

    def _tensors(self) -> list[Tensor]:
        return [*(part for part in vars(self).values() if isinstance(part, Tensor)), *self.grids.values()]

    def _map(self, change: Callable[[Tensor], Tensor]) -> Target:
        parts = {name: change(part) for name, part in vars(self).items() if name != "grids"}
        return Target(**parts, grids={name: change(grid) for name, grid in self.grids.items()})


def narrowed(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Vectors [h, Q, d] as whole numbers, and their grid."""
    low, high = vectors.amin(1, keepdim=True), vectors.amax(1, keepdim=True)
    centre, step = (low + high) / 2, ((high - low) / (2 * torch.iinfo(dtype).max - 1)).clamp(min=1e-30)
    return ((vectors - centre) / step).round_().to(dtype), torch.cat([centre, step], 1)


@dataclass(frozen=True, eq=False)
class Stakes:
    """What an error in a layer's attention output costs."""

    metric: Tensor
    """[H, dv, dv], for the mean query head of each KV head."""
    gains: Tensor
    """[H, G, 1], by how much each query head differs from that."""
    relative: bool
    """Whether the metric is yet to be divided by the square of the layer's mean output."""


def stakes_of(prefill: Prefill, sample: list[int]) -> dict[int, Stakes]:
    """An error counts by what the output projection makes of it, and the layer's sensitivity on the `sample` tokens.

    With no sample, all layers count the same.
    """
    found, scales = {}, _sensitivities(prefill, sample) if sample else {}
    for i in prefill.runner.pressed:
        site, values = prefill.runner.site(i, prefill.rope_length), prefill.layers[i].values[:0]
        identity = torch.eye(values.shape[1], device=values.device, dtype=torch.float32)
        grams = identity.expand(site.n_heads, site.group, -1, -1)
        if any(hasattr(site.module, name) for name in OUTPUT_NAMES):
            blocks = output_blocks(site, values if prefill.runner.widen is None else values.float())
            grams = blocks @ blocks.mT
        gains = grams.diagonal(0, 2, 3).mean(2, keepdim=True).clamp(min=1e-20)
        mean = gains.mean(1, keepdim=True)
        metric = grams.mean(1) + EVENNESS * mean * identity
        found[i] = Stakes(metric * scales.get(i, 1.0), gains / mean, relative=not scales)
    return found


def _sensitivities(prefill: Prefill, sample: list[int]) -> dict[int, float]:
    """The square of each layer's mean γ, as a share of the greatest. Nothing if the model gives no gradients."""
    with attempt(RuntimeError, FloatingPointError) as outcome:
        found = sensitivities(prefill, sample)
        means = torch.stack([norms.mean().to(prefill.runner.device) for _, norms in found])
        scales = (means / means.max()).square().tolist()
        if not all(map(math.isfinite, scales)):
            raise FloatingPointError("the gradients have overflowed")
        return {seen.layer: scale for (seen, _), scale in zip(found, scales, strict=True)}
    warnings.warn(f"FittedPress weighs all layers alike, since a backward pass failed: {outcome.failure}", stacklevel=2)
    return {}


def draws(count: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`count` uniform numbers, and an order for a sample of up to `size`. They are the same everywhere."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(count, generator=generator, dtype=torch.float32).clamp(min=1e-6)
    return sent(uniform, device), sent(torch.randperm(min(count, size), generator=generator), device)


def summarise(
    attended: Attended, entries: Columns, stakes: Stakes, params: AttentionParams, draw: tuple[Tensor, Tensor]
) -> tuple[Target, Tensor]:
    """A layer's target, and the log scores [H, n] of the segment's `entries`, whose padding has a hidden bias.

    An entry's *effect* on a query is its attention times its size in the metric. Its score is its greatest effect.
    """
    queries, output, total, rest, rest_output = (part.flatten(1, 2) for part in vars(attended).values())
    weight = stakes.gains.expand_as(attended.total).flatten(1)
    metric = stakes.metric
    if stakes.relative:
        metric = metric / (squares(output, metric) * weight).mean().clamp(min=1e-20)
    sizes = sizes_of(entries["values"].float(), output[:, ::8], metric)
    by_entry = entries["bias"].add(sizes.log(), alpha=0.5)[:, None]
    by_query = total.sub(weight.log(), alpha=0.5)[..., None]
    keys, scores, peaks = entries["keys"].float(), [], []
    step = max(1, BATCH_ELEMENTS[keys.is_cpu] // by_entry.numel())
    for block, less in zip(queries.split(step, 1), by_query.split(step, 1), strict=True):
        effects = params.logits(block.float()[:, None], keys)[:, 0].add_(by_entry).sub_(less)
        scores.append(effects.amax(1))
        peaks.append(effects[..., N_SINKS if keys.shape[1] > N_SINKS else 0 :].amax(2))
    chosen, factors = _sample(torch.cat(peaks, 1) if len(peaks) > 1 else peaks[0], *draw)
    pick = picker(chosen, total.shape[1])
    total, rest, weight = map(pick, (total, rest, weight))
    narrow = map(narrowed, (pick(part).float() for part in (queries, output, rest_output)), NARROW.values())
    (queries, output, rest_output), grids = zip(*narrow, strict=True)
    target = Target(
        queries, output, total, rest, rest_output, weight * factors, metric, dict(zip(NARROW, grids, strict=True))
    )
    return target, reduce(torch.maximum, scores)


def squares(vectors: Tensor, metric: Tensor) -> Tensor:
    """[h, n]: the square of each of the vectors [h, n, dv] in its head's metric."""
    return ((vectors @ metric) * vectors).sum(2)


def sizes_of(values: Tensor, outputs: Tensor, metric: Tensor) -> Tensor:
    """[h, n]: about the squared error in a head with these `outputs`, for each unit of attention that is lost."""
    both = squares(torch.cat([values, outputs], 1) - outputs.mean(1, keepdim=True), metric)
    return both[:, : values.shape[1]] + both[:, values.shape[1] :].mean(1, keepdim=True)


def _sample(peaks: Tensor, uniform: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Priority sampling: queries that look something up are all taken, and of the others a few stand for many.

    `peaks` [H, Q] is the log of the greatest effect on each query. Gives the chosen and their weights, [H, size].
    """
    importance = (2 * peaks).softmax(1).nan_to_num() + FLOOR / peaks.shape[1]
    priorities, chosen = (importance / uniform).topk(min(len(order) + 1, peaks.shape[1]))
    chosen, threshold = chosen[:, order], priorities[:, -1:] if len(order) < peaks.shape[1] else 0
    return chosen, (threshold / importance.gather(1, chosen)).clamp(min=1)
