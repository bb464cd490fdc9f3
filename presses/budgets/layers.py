"""Presses that treat some layers more harshly than others."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kvpress_like.layer import Layer
from kvpress_like.press import BasePress, Needs
from kvpress_like.support.checks import check_int, check_number
from kvpress_like.support.namesakes import Adapted, at_ratio

from ..measured import MeasuredPress
from ..nesting import Holder, check_inner
from ..scorers.attention import attention_received


@dataclass
class PerLayerCompressionPress(Holder):
    """Runs the inner press with a ratio of its own for each of the model's layers. A ratio of 1 empties the layer."""

    press: BasePress
    compression_ratios: Sequence[float]

    heads_agree = True
    inner = Adapted[BasePress]("press")

    def validate(self) -> None:
        check_inner(self, self.press, Needs.CONTEXT | Needs.STEPS)
        self.inner.with_ratio(0.0)  # refuses a press that has no ratio
        if isinstance(self.compression_ratios, str | dict) or not hasattr(self.compression_ratios, "__len__"):
            raise TypeError(f"compression_ratios must be a list of ratios, not {self.compression_ratios!r}")
        if not len(self.compression_ratios):
            raise ValueError("compression_ratios is empty: give one ratio for each layer")
        for index, ratio in enumerate(self.compression_ratios):
            check_number(f"compression_ratios[{index}]", ratio, 0, 1)

    def post_init_from_model(self, model: Any) -> None:
        given, layers = len(self.compression_ratios), model.config.get_text_config().num_hidden_layers
        if given != layers:
            raise ValueError(f"compression_ratios has {given} values, and the model has {layers} layers")
        super().post_init_from_model(model)

    @property
    def compression_ratio(self) -> float:
        return fmean(self.compression_ratios)

    def press_layer(self, layer: Layer) -> Layer:
        return at_ratio(self.press, float(self.compression_ratios[layer.site.index])).apply(layer)


@dataclass
class SimLayerKVPress(MeasuredPress):
    """A layer whose last tokens attend mostly to the two ends of the context keeps only those. arXiv 2410.13846.

    The ends are the first `n_initial` and the last `n_recent` tokens. A layer is cut if its last `n_last` tokens give
    them more than `lazy_threshold` of their attention, so the default of 1 removes nothing.
    """

    lazy_threshold: float = 1.0
    n_last: int = 1
    n_recent: int = 1024
    n_initial: int = 4

    own_needs = Needs.LAYERS | Needs.QUERIES
    heads_agree = True

    def validate(self) -> None:
        check_number("lazy_threshold", self.lazy_threshold, 0, 1)
        check_int("n_last", self.n_last, 1)
        check_int("n_recent", self.n_recent, 1)
        check_int("n_initial", self.n_initial)

    @property
    def compression_ratios(self) -> list[float]:
        """The fraction that the latest run removed from each layer."""
        return list(self._removed.values())

    def is_lazy(self, layer: Layer) -> bool:
        positions, end = layer.positions, layer.n_seen - self.n_last
        attention = attention_received(layer, layer.tokens[-self.n_last :]) / self.n_last
        at_ends = (positions < self.n_initial) | (positions >= end - self.n_recent) & (positions < end)
        return float((attention * at_ends).sum(1).mean()) > self.lazy_threshold

    def press_layer(self, layer: Layer) -> Layer:
        kept, shortest = layer, self.n_initial + self.n_recent + self.n_last
        if self.lazy_threshold < 1 and layer.n_seen <= shortest:
            if layer.site.rank == 0:
                warnings.warn(f"SimLayerKVPress leaves a context of up to {shortest} tokens as it is", stacklevel=2)
        elif self.lazy_threshold < 1 and self.is_lazy(layer):
            first_recent = layer.n_seen - (self.n_recent - self.n_last)
            kept = layer.keep((layer.positions < self.n_initial) | (layer.positions >= first_recent))
        self.record(layer, 1 - kept.length / layer.length if layer.length else 0.0)
        return kept
