"""Scores for long answers, which repeat themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, normalize

from kvpress_like.layer import Layer
from kvpress_like.press import Needs
from kvpress_like.selection import protect
from kvpress_like.support.checks import check_int, check_number

from .attention import WindowScorer

BLOCK = 2**22  # similarities held at once


@dataclass
class RKVPress(WindowScorer):
    """Keeps what the last tokens attend to, unless other keys are much like it. R-KV, arXiv 2505.24133.

    The score is `mix` × attention − (1 − `mix`) × redundancy. The attention is that of the last `window_size` tokens,
    which stay, and is the largest among `kernel_size` neighbours. A key's redundancy is its mean similarity to the
    others, but it does not count against the newest key whose cosine with it is above `similarity`.
    """

    window_size: int = 8
    kernel_size: int = 7
    mix: float = 0.1
    similarity: float = 0.5

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        super().validate()
        check_int("window_size", self.window_size, 1)
        if check_int("kernel_size", self.kernel_size, 1) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, so that the neighbours are centred, not {self.kernel_size}")
        check_number("mix", self.mix, 0, 1)
        check_number("similarity", self.similarity, -1, 1)

    def score_layer(self, layer: Layer) -> Tensor:
        protected = min(self.window_size, layer.width)
        if not (older := layer.width - protected):
            return torch.zeros_like(layer.positions, dtype=torch.float32)
        attention = torch.cat([block.amax(1) for block in layer.attention(layer.tokens[-self.window_size :])], 1)
        attention = normalize(attention[..., :older], p=1, dim=-1).mean(1)
        importance = max_pool1d(attention, self.kernel_size, stride=1, padding=self.kernel_size // 2)
        scores = self.mix * importance - (1 - self.mix) * self.redundancy(layer.keys)[:, :older]
        return protect(scores, last=protected)

    def redundancy(self, keys: Tensor) -> Tensor:
        """[H, N] from keys [H, N, d]; each head's add up to 1."""
        keys = normalize(keys.float(), dim=-1)
        heads, length, _ = keys.shape
        total, steps = keys.new_zeros(heads, length), torch.arange(length, device=keys.device)
        for rows in steps.split(max(1, BLOCK // (heads * length))):
            similar = (keys[:, rows] @ keys.mT).masked_fill_(rows[:, None] == steps, 0)
            newest = steps.where(similar > self.similarity, -1).amax(2, keepdim=True)
            total += similar.masked_fill_(steps == newest, 0).sum(1)
        return (total / length).softmax(-1)
