"""Scores from a CUR decomposition of the keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress
from kvpress_like.support.checks import check_int

from ..choices import check_choice

SKETCH = 20
LEVERAGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "key": lambda keys, values: keys,
    "value": lambda keys, values: values,
    "kv_avg": lambda keys, values: (keys + values) / 2,
    "kv_product": lambda keys, values: keys * values,
}


def shares(scores: Tensor, window: int) -> Tensor:
    """Scores [H, N] divided by their sum over each run of `window` entries."""
    length, window = scores.shape[1], min(window, scores.shape[1])
    runs = pad(scores, (0, -length % window)).unflatten(1, (-1, window))
    return normalize(runs, p=1, dim=-1, eps=1e-30).flatten(1)[:, :length]


@dataclass
class CURPress(ScorerPress):
    """Keeps the entries whose key and value have the highest approximate leverage. arXiv 2509.15038.

    Leverage is estimated by squared norms, after a random projection if `use_random_leverage`. With
    `use_local_approximation` they are normalised within windows of `local_window_size` entries. `leverage_type` is
    "key", "value", "kv_avg" or "kv_product". The first `num_sinks` tokens rank highest.
    """

    num_sinks: int = 4
    leverage_type: str = "kv_product"
    use_random_leverage: bool = False
    use_local_approximation: bool = True
    local_window_size: int = 16

    def validate(self) -> None:
        super().validate()
        check_int("num_sinks", self.num_sinks)
        check_choice("leverage_type", self.leverage_type, LEVERAGES)
        check_int("local_window_size", self.local_window_size, 1)

    def score_layer(self, layer: Layer) -> Tensor:
        parts = [layer.keys.float(), layer.values.float()]
        if self.use_random_leverage:
            size = max(part.shape[-1] for part in parts)
            sketch = (
                torch.randn(size, SKETCH, generator=layer.generator(), device=layer.keys.device, dtype=torch.float32)
                / SKETCH**0.5
            )
            parts = [part @ sketch[: part.shape[-1]] for part in parts]
        parts = [part.square().sum(-1) for part in parts]
        if self.use_local_approximation:
            parts = [shares(part, self.local_window_size) for part in parts]
        scores = shares(LEVERAGES[self.leverage_type](*parts), layer.width).clone()
        scores[:, : self.num_sinks] = 1
        return scores
