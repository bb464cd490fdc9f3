"""Scores by token, for presses that make one choice for all the heads of a layer."""

import torch
from torch import Tensor

from kvpress_like.layer import Layer


class Pool:
    """The U tokens that any head of a layer holds. After an eviction, the heads need not hold the same ones."""

    def __init__(self, layer: Layer) -> None:
        self.present = layer.present
        self.aligned = layer.even and bool((layer.positions == layer.positions[:1]).all())
        self.positions = layer.positions[0] if self.aligned else layer.positions[self.present].unique()
        """[U], ascending."""
        found = torch.searchsorted(self.positions.contiguous(), layer.positions.contiguous())
        self.index = found.masked_fill(~self.present, len(self.positions))
        """[H, N], each entry's token; U on padding."""
        self.holders = self._sum(self.present.long())
        """[U], how many heads hold each token."""

    def mean(self, scores: Tensor) -> Tensor:
        """[U] from [H, N]: each token's mean over the heads that hold it."""
        return self._sum(scores.clamp(-1e30, 1e30)) / self.holders  # a score may be the largest float

    def spread(self, values: Tensor) -> Tensor:
        """[H, N] from [U], with 0 on padding."""
        return torch.cat([values, values.new_zeros(1)])[self.index]

    def shared(self, scores: Tensor) -> Tensor:
        """[H, N]: each entry's score replaced by its token's mean."""
        return self.spread(self.mean(scores))

    def first(self, order: Tensor, per_head: int) -> Tensor:
        """A mask [H, N] of as many of the tokens, taken in `order` [U], as fit in `per_head` entries a head."""
        fits = self.holders[order].cumsum(0) <= per_head * len(self.index)
        return self.spread(torch.zeros_like(fits).scatter_(0, order, fits))

    def _sum(self, values: Tensor) -> Tensor:
        if self.aligned:
            return values.sum(0)
        return values.new_zeros(len(values), len(self.positions) + 1).scatter_(1, self.index, values).sum(0)[:-1]
