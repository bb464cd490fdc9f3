"""Eviction by a threshold, with no budget."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.support.checks import check_int, check_number, check_type
from kvpress_like.support.namesakes import Adapted

from ..measured import MeasuredPress

# With a window's size, the mark of an entry that scored too low and goes once it leaves that window. Saved contexts may
# have it without a size, and then it holds for any window.
DOOMED = "dms"


@dataclass
class DMSPress(MeasuredPress):
    """Scores each token once, and drops those below a threshold as they leave a recent window. arXiv 2506.05345.

    `threshold` must be set before use; -4 suits KVzapPress. The window is the last `sliding_window_size` tokens. With
    `decoding` it also evicts during the answer.
    """

    press: ScorerPress
    threshold: float | None = None
    sliding_window_size: int = 128
    decoding: bool = False

    entry_bytes = 1
    query_window = None
    heads_agree = True
    inner = Adapted[ScorerPress]("press")

    def validate(self) -> None:
        check_type("DMSPress's press", self.press, ScorerPress, "a ScorerPress")
        if self.threshold is not None:  # it may be assigned after construction
            check_number("threshold", self.threshold)
        check_int("sliding_window_size", self.sliding_window_size)
        if self.decoding and not self.inner.chunkable:
            raise ValueError(f"{type(self.press).__name__} needs a whole prefill, so it cannot score while decoding")

    def post_init_from_model(self, model: nn.Module) -> None:
        if self.threshold is None:
            raise ValueError("DMSPress needs a threshold, the score below which an entry goes: -4 suits KVzapPress")
        super().post_init_from_model(model)

    @property
    def needs(self) -> Needs:
        return super().needs | Needs.QUERIES | (Needs.STEPS if self.decoding else Needs.NOTHING)

    @property
    def chunkable(self) -> bool:
        return self.inner.chunkable

    @property
    def compression_ratios(self) -> dict[int, float]:
        """For each layer, the fraction of all its tokens that the latest run removed."""
        return dict(self._removed)

    def press_layer(self, layer: Layer) -> Layer:
        assert self.threshold is not None
        fresh = (layer.positions >= layer.tokens.positions[0]) & layer.present
        part = layer.keep(fresh)
        low = (self.inner.scores(part) < self.threshold)[part.present]
        mark, none = f"{DOOMED}_{self.sliding_window_size}", torch.zeros_like(fresh)
        doomed = none.masked_scatter(fresh, low) | layer.marks.get(mark, none) | layer.marks.get(DOOMED, none)
        in_window = layer.positions >= layer.n_seen - self.sliding_window_size
        kept = (layer.marked(**{mark: doomed}) if doomed.any() else layer).keep(in_window | ~doomed)
        self.record(layer, 1 - kept.length / layer.n_seen)
        return kept

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        return self.apply(layer) if self.decoding else layer
