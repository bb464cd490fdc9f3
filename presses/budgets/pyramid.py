"""Budgets that shrink from the first layer to the last."""

from dataclasses import dataclass
from typing import Any

from kvpress_like.compat.helpers import overridden
from kvpress_like.compat.modules import module_of
from kvpress_like.layer import Layer
from kvpress_like.selection import best
from kvpress_like.support.checks import check_number
from kvpress_like.support.namesakes import ours

from ..nesting import budget_of
from ..scorers.attention import SnapKVPress


@dataclass
class PyramidKVPress(SnapKVPress):
    """SnapKV with more entries in the early layers, whose attention is the most spread out. arXiv 2406.02069.

    Budgets fall linearly from layer to layer, down to no less than the average divided by `beta`. If that would leave a
    layer fewer than `window_size` entries, all layers get the same.
    """

    beta: float = 20

    heads_agree = True

    def validate(self) -> None:
        super().validate()
        check_number("beta", self.beta, 1)

    def layer_budget(self, rank: int, n_layers: int, length: float, mean: float) -> int:
        """The entries a head of this layer, if the layers are to keep `mean` of `length` on average."""
        window = self.window_size
        middle = (window + mean) - window  # as kvpress computes it, since the rounding can decide an entry
        low = middle / self.beta
        high = 2 * middle - low
        if high >= length - window:
            high = length - window
            low = 2 * middle - high
        if not length >= high >= low >= window:
            return max(1, round(mean))
        return round(high - rank * ((high - low) / max(1, n_layers - 1)))

    def get_layer_budget(self, module: Any, q_len: int) -> int:
        """kvpress's form of `layer_budget`. An override is used."""
        return ours(self).layer_budget(
            module.layer_idx, module.config.num_hidden_layers, q_len, q_len * (1 - self.compression_ratio)
        )

    def press_layer(self, layer: Layer) -> Layer:
        site, budget = layer.site, budget_of(self.compression_ratio)
        # In a chunked prefill the layers already differ in length, so a budget is shared out by the tokens read.
        length = layer.length if budget is None else layer.n_seen
        mean = length * (1 - self.compression_ratio) if budget is None else budget
        if mean >= length:
            return layer
        if overridden(self, PyramidKVPress, "get_layer_budget"):
            count = self.get_layer_budget(module_of(site), layer.width)
        else:
            count = self.layer_budget(site.rank, site.n_pressed, length, mean)
        return layer.keep(best(self.scores(layer), count))
