"""Head-wise budgets within a layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import WrapperPress
from kvpress_like.ratio import n_kept
from kvpress_like.selection import best, share_out
from kvpress_like.support.checks import check_number


@dataclass
class AdaKVPress(WrapperPress):
    """The heads of a layer compete for its budget, after each is given a guaranteed share. arXiv 2407.11550.

    `alpha_safeguard` is that share, as a fraction of the average number of entries kept per head.
    """

    alpha_safeguard: float = 0.2

    def validate(self) -> None:
        super().validate()
        check_number("alpha_safeguard", self.alpha_safeguard, 0, 1)

    def head_budgets(self, layer: Layer, scores: Tensor) -> tuple[list[int], int]:
        """How many entries each head gets, and the safe share."""
        kept = n_kept(layer.length, self.compression_ratio)
        safe = max(1, int(kept * self.alpha_safeguard)) if self.alpha_safeguard else 0
        secured = scores.masked_fill(best(scores, safe) & layer.present, torch.inf)
        return share_out([secured], kept * len(scores))[0], safe

    def choose(self, layer: Layer) -> Tensor:
        """A mask [H, N] of what stays."""
        scores = self.inner.scores(layer)
        return best(scores, self.head_budgets(layer, scores)[0])

    def press_layer(self, layer: Layer) -> Layer:
        return layer.keep(self.choose(layer)) if self.compression_ratio else layer
