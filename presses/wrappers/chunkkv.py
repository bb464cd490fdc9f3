"""Presses that keep runs of neighbouring tokens, the same in every head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import WrapperPress
from kvpress_like.ratio import ExactRatio, n_kept
from kvpress_like.selection import descending
from kvpress_like.support.checks import check_int

from ..nesting import survivors
from ..pooling import Pool


class Chunks:
    """A layer's U tokens as a table of C chunks of `size` original positions, with their scores over all heads."""

    def __init__(self, layer: Layer, scores: Tensor, size: int) -> None:
        self.pool = Pool(layer)
        self.scores = self.pool.mean(scores) * len(scores)
        """[U]"""
        positions = self.pool.positions
        numbers, self.chunk = (positions // size).unique(return_inverse=True)
        """[U], each token's row."""
        self.cells = self.chunk, positions % size
        self.table = self.scores.new_full((len(numbers), min(size, int(positions[-1]) + 1)), torch.nan)
        """[C, size], NaN where there is no token."""
        self.table[self.cells] = self.scores
        self.means = self.table.nanmean(1)

    def chunk_ranks(self) -> Tensor:
        """[U], the rank of each token's chunk by its mean, from 0."""
        return descending(self.means).argsort()[self.chunk]

    def ranks_within(self) -> Tensor:
        """[U], each token's rank in its chunk, from 0."""
        return descending(self.table.nan_to_num(nan=-torch.inf)).argsort(1)[self.cells]

    def order(self) -> Tensor:
        """[U], the tokens from the best chunk to the worst, and the best first within a chunk."""
        return (self.chunk_ranks() * self.table.shape[1] + self.ranks_within()).argsort()

    def entropies(self) -> Tensor:
        """[C], from 0 where one token has all of the chunk's score to 1 where all have the same."""
        lifted = self.table - self.table.nan_to_num().amin(1, keepdim=True).clamp(max=0)
        shares = lifted / (lifted.nansum(1, keepdim=True) + 1e-8)
        sizes = self.table.isfinite().sum(1)
        return (-(shares * (shares + 1e-8).log()).nansum(1) / sizes.log()).clamp(0, 1).where(sizes > 1, 0)


@dataclass
class ChunkKVPress(WrapperPress):
    """Keeps the best chunks whole, so that phrases survive intact. arXiv 2502.00299.

    A chunk has `chunk_length` tokens, and is ranked by the mean of the scores that `press` gives them.
    """

    chunk_length: int = 20

    heads_agree = True

    def validate(self) -> None:
        super().validate()
        check_int("chunk_length", self.chunk_length, 1)

    def press_layer(self, layer: Layer) -> Layer:
        ratio = self.compression_ratio
        if ratio == 0 or layer.width < self.chunk_length:
            return survivors(self.inner, layer)
        chunks = Chunks(layer, self.inner.scores(layer), self.chunk_length)
        if isinstance(ratio, ExactRatio):  # a budget is met exactly, by keeping a part of one chunk
            return layer.keep(chunks.pool.first(chunks.order(), n_kept(layer.length, ratio)))
        return layer.keep(chunks.pool.spread(chunks.chunk_ranks() < n_kept(len(chunks.means), ratio)))


@dataclass
class EntropyGatedChunkKVPress(ChunkKVPress):
    """ChunkKV, except that a chunk whose high score comes from a few tokens keeps only those.

    Such a chunk keeps its best `low_entropy_chunk_length` tokens.
    """

    chunk_length: int = 10
    low_entropy_chunk_length: int = 4

    heads_agree = True

    def validate(self) -> None:
        super().validate()
        if check_int("low_entropy_chunk_length", self.low_entropy_chunk_length, 1) >= self.chunk_length:
            raise ValueError(
                f"low_entropy_chunk_length ({self.low_entropy_chunk_length}) must be below "
                f"chunk_length ({self.chunk_length})"
            )

    def press_layer(self, layer: Layer) -> Layer:
        if self.compression_ratio == 0 or not layer.width:
            return layer
        chunks = Chunks(layer, self.inner.scores(layer), self.chunk_length)
        entropies = chunks.entropies()
        spiky = (chunks.means >= chunks.means.median()) & (entropies < entropies.median())
        deferred = spiky[chunks.chunk] & (chunks.ranks_within() >= self.low_entropy_chunk_length)
        by_chunk, by_score = chunks.order(), descending(chunks.scores)
        order = torch.cat([by_chunk[~deferred[by_chunk]], by_score[deferred[by_score]]])
        return layer.keep(chunks.pool.first(order, n_kept(layer.length, self.compression_ratio)))
