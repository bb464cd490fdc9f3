"""Scores from the attention that the context's own tokens pay."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvpress_like.checks import check_int
from kvpress_like.layer import Layer, Tokens
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.selection import protect


def attention_received(layer: Layer, tokens: Tokens) -> Tensor:
    """[H, N]: the attention that each entry gets, summed over the tokens and averaged over its query heads."""
    total = layer.keys.new_zeros(layer.positions.shape).float()
    for block in layer.attention(tokens):
        total += block.sum(2).mean(1)
    return total


def smooth(scores: Tensor, width: int) -> Tensor:
    """A centred moving average along the entries, with zeros beyond the ends."""
    return avg_pool1d(scores, width, stride=1, padding=width // 2) if scores.numel() else scores


@dataclass
class SnapKVPress(ScorerPress):
    """Keeps what the last tokens attend to, and those tokens. arXiv 2404.14469."""

    window_size: int = 64
    kernel_size: int = 5

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        super().validate()
        check_int("window_size", self.window_size, 1)
        if check_int("kernel_size", self.kernel_size, 1) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, so that the average is centred, not {self.kernel_size}")

    def score_layer(self, layer: Layer) -> Tensor:
        window = layer.tokens[-self.window_size :]
        # After a short last chunk, or few decode steps, fewer queries are at hand than entries are protected.
        protected = min(self.window_size, layer.width)
        scores = attention_received(layer, window)[:, : layer.width - protected] / len(window)
        return protect(smooth(scores, self.kernel_size), last=protected)


@dataclass
class TOVAPress(ScorerPress):
    """Keeps what the last token attends to, averaged over all heads. arXiv 2401.06104."""

    own_needs = Needs.LAYERS | Needs.QUERIES

    def score_layer(self, layer: Layer) -> Tensor:
        scores = attention_received(layer, layer.tokens[-1:])[:, :-1]
        return protect(scores.mean(0).expand_as(scores), last=1)
