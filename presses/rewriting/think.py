"""Pruning the keys' channels."""

from dataclasses import dataclass, replace

import torch

from kvpress_like.layer import Layer
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.support.checks import check_int


@dataclass
class ThinKPress(BasePress):
    """Zeroes the key channels that add least to the last tokens' logits. arXiv 2407.21018.

    The keys keep their shape, so this measures the method's quality and frees no memory.

    `key_channel_compression_ratio` is the fraction of channels zeroed, judged by the last `window_size` tokens.
    """

    key_channel_compression_ratio: float = 0.0
    window_size: int = 32

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        check_ratio(self.key_channel_compression_ratio, "key_channel_compression_ratio")
        check_int("window_size", self.window_size, 1)

    @property
    def compression_ratio(self) -> float:
        """The share of the cache that is zero, since the keys are half of it."""
        return self.key_channel_compression_ratio / 2

    @property
    def chunkable(self) -> bool:
        return True

    def press_layer(self, layer: Layer) -> Layer:
        count = int(layer.keys.shape[2] * self.key_channel_compression_ratio)
        if not count:
            return layer
        # The keys of earlier chunks have lost their channels already.
        fresh = ((layer.positions >= layer.tokens.positions[0]) & layer.present)[..., None]
        queries = layer.tokens[-self.window_size :].queries.float()
        weights = queries.square().mean((1, 2)) * layer.keys.float().where(fresh, 0).square().sum(1)
        pruned = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, weights.argsort(stable=True)[:, :count], True)
        return replace(layer, keys=layer.keys.masked_fill(fresh & pruned[:, None], 0))
