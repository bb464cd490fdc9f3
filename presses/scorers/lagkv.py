"""Scores from how a block of entries differs from the block after it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress
from kvpress_like.support.checks import check_int


def lagged_spread(blocks: Tensor) -> Tensor:
    """[H, P − 1, Λ] from [H, P, Λ, d]: each token's spread over channels, on the scale of the next block."""
    low, high = blocks[:, 1:].aminmax(dim=2, keepdim=True)
    scaled = ((blocks[:, :-1] - low) / (high - low)).where(high > low, 0)  # ThinK leaves constant channels
    return scaled.std(-1).softmax(-1)


@dataclass
class LagKVPress(ScorerPress):
    """Keeps the keys and values that stand out against the block that follows them. arXiv 2504.04704.

    A block has `lag_size` tokens. With `cross_scoring` scores are compared across blocks; without, only the ranks
    within each block count. The first `n_sink` tokens rank highest.
    """

    n_sink: int = 4
    lag_size: int = 128
    cross_scoring: bool = False

    def validate(self) -> None:
        super().validate()
        check_int("n_sink", self.n_sink)
        check_int("lag_size", self.lag_size, 1)

    def score_layer(self, layer: Layer) -> Tensor:
        sinks, lag, rest = self.n_sink, self.lag_size, max(0, layer.width - self.n_sink)
        scores = torch.ones_like(layer.positions, dtype=torch.float32)
        if (count := rest // lag) < 2:
            scores[:, sinks:] = torch.arange(rest, device=scores.device) / rest
            return scores
        keys, values = (
            lagged_spread(part[:, sinks : sinks + count * lag].float().unflatten(1, (count, lag)))
            for part in (layer.keys, layer.values)
        )
        blocks = (keys + values) / 2
        if not self.cross_scoring:
            blocks = blocks.argsort(dim=-1, stable=True).argsort(dim=-1) / lag
        scores[:, sinks : sinks + (count - 1) * lag] = blocks.flatten(1)
        return scores
