"""Recipes that need only the queries and keys of a prefill."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvpress_like.layer import Layer

from ..artefact import Artefact
from ..passages import Recipe
from ..shape import Shape


class Moments(Recipe):
    """Running sums over each query head's queries."""

    def __init__(self, press: Any, shape: Shape, n_tokens: int) -> None:
        super().__init__(press, shape, n_tokens)
        sizes = shape.n_layers, shape.n_heads, shape.group, shape.key_size
        self.counts = torch.zeros(shape.n_layers, 1, 1, 1, dtype=torch.float64)
        self.sums = torch.zeros(sizes, dtype=torch.float64)
        self.squares = torch.zeros(*sizes, shape.key_size, dtype=torch.float64)

    def add(self, layer: int, queries: Tensor) -> None:
        """Queries [H, G, T, d]."""
        queries = queries.cpu().double()
        self.counts[layer] += queries.shape[2]
        self.sums[layer] += queries.sum(2)
        self.squares[layer] += queries.mT @ queries


class QFilters(Moments):
    """The first right singular vector of each query head's queries, averaged over the heads that share keys."""

    def see_layer(self, layer: Layer) -> None:
        self.add(layer.site.index, layer.tokens.queries)

    def finish(self, progress: Callable[[int, int], None]) -> Artefact:
        directions = torch.linalg.eigh(self.squares).eigenvectors[..., -1]
        directions *= (directions * self.sums).sum(-1, keepdim=True).sign()
        return Artefact({"q_filters": -directions.mean(2).float()})


class QueryStatistics(Moments):
    """The mean and the unbiased covariance of the queries before RoPE, the sinks' left out."""

    def see_layer(self, layer: Layer) -> None:
        tokens = layer.tokens[self.press.n_sink :]
        queries = layer.site.rope.rotate(tokens.queries.float(), -tokens.places)
        self.add(layer.site.index, queries / self.shape.amplitude)

    def finish(self, progress: Callable[[int, int], None]) -> Artefact:
        if self.shape.pressed and self.counts.max() < 2:
            raise ValueError(f"n_sink={self.press.n_sink} leaves no queries of the text's passages")
        mean = self.sums / self.counts.clamp(min=1)
        covariance = (self.squares - self.sums[..., None] * mean[..., None, :]) / (self.counts - 1).clamp(min=1)[
            ..., None
        ]
        tensors = {"query_mean": mean.flatten(1, 2).float(), "query_cov": covariance.flatten(1, 2).float()}
        return Artefact(tensors, {"n_sink": self.press.n_sink})
