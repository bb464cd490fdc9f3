"""Scores that ignore the content."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress
from kvpress_like.ratio import n_kept
from kvpress_like.selection import N_SINKS
from kvpress_like.support.checks import check_int


@dataclass
class RandomPress(ScorerPress):
    """Keeps entries at random: the baseline that a method has to beat."""

    seed: int | None = None

    def validate(self) -> None:
        super().validate()
        if self.seed is not None:
            check_int("seed", self.seed, None)

    def score_layer(self, layer: Layer) -> Tensor:
        return torch.rand(
            layer.positions.shape, generator=layer.generator(self.seed), device=layer.keys.device, dtype=torch.float32
        )


@dataclass
class StreamingLLMPress(ScorerPress):
    """Keeps the first tokens, which soak up attention, and the newest. arXiv 2309.17453."""

    n_sink: int = 4

    score_reads_ratio = True

    def validate(self) -> None:
        super().validate()
        check_int("n_sink", self.n_sink)

    def score_layer(self, layer: Layer) -> Tensor:
        kept = n_kept(layer.width, self.compression_ratio)
        sinks = min(self.n_sink, kept)
        scores = torch.ones_like(layer.positions, dtype=torch.float32)
        scores[:, sinks : sinks + layer.width - kept] = 0
        return scores


@dataclass
class PromptWindowPress(RandomPress):
    """Keeps the prompt and the newest tokens, and the rest of an answer at random: the baseline for long answers.

    The newest are `window_size` tokens, or half of what stays if that is less. If the prompt does not fit beside them,
    it keeps its first tokens and a random part of the others.
    """

    window_size: int = 128

    score_reads_ratio = True

    def validate(self) -> None:
        super().validate()
        check_int("window_size", self.window_size)

    def score_layer(self, layer: Layer) -> Tensor:
        scores, window = super().score_layer(layer), n_kept(layer.width, self.compression_ratio) // 2
        if layer.n_prompt is not None:
            scores += layer.positions < layer.n_prompt
        scores[:, layer.width - min(self.window_size, window) :] = 2
        return scores.masked_fill(layer.positions < N_SINKS, 3)
