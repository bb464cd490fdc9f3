"""Scores from the keys alone."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress


@dataclass
class KnormPress(ScorerPress):
    """Keeps the keys of smallest norm, which tend to draw the most attention. arXiv 2406.11430."""

    def score_layer(self, layer: Layer) -> Tensor:
        return -layer.keys.float().norm(dim=-1)


@dataclass
class KeyDiffPress(ScorerPress):
    """Keeps the keys least like the mean key. arXiv 2504.15364."""

    def score_layer(self, layer: Layer) -> Tensor:
        keys = layer.keys.float()
        return -cosine_similarity(keys, normalize(keys, dim=-1).mean(1, keepdim=True), dim=-1)
