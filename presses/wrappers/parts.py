"""Presses that show their scorer a part of the context at a time."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from kvpress_like.layer import Layer, NoTokensError
from kvpress_like.press import Needs, WrapperPress
from kvpress_like.ratio import ExactRatio, n_kept
from kvpress_like.selection import best
from kvpress_like.support.checks import check_int

from ..scorers.attention import WindowScorer


def chunk_budgets(length: int, size: int, ratio: float) -> list[tuple[int, int, int]]:
    """(start, stop, how many stay) for consecutive chunks. Under a budget, the counts add up to it."""
    spans = list(pairwise([*range(0, length, size), length]))
    if not isinstance(ratio, ExactRatio):
        return [(start, stop, n_kept(stop - start, ratio)) for start, stop in spans]
    total = n_kept(length, ratio)
    return [(start, stop, total * stop // length - total * start // length) for start, stop in spans]


@dataclass
class BlockPress(WrapperPress):
    """Takes the context in blocks, and after each keeps the best of the block and the survivors. arXiv 2504.15364.

    A block has `block_size` tokens.
    """

    block_size: int = 128

    heads_agree = True

    def validate(self) -> None:
        super().validate()
        check_int("block_size", self.block_size, 1)

    @property
    def query_window(self) -> int | None:
        return None if self.inner.needs & Needs.QUERIES else 0

    def press_layer(self, layer: Layer) -> Layer:
        if self.compression_ratio == 0:
            return layer
        count = n_kept(layer.length, self.compression_ratio)
        if not self.inner.needs & Needs.QUERIES:
            with suppress(NoTokensError):  # it reads them, and has not said so
                return layer.keep(self._choose(replace(layer, new=None), count))
        return layer.keep(self._choose(layer, count))

    def _choose(self, layer: Layer, count: int) -> Tensor:
        # The heads come to hold different tokens, so a scorer that reads the tokens is given one head at a time.
        together = layer.latents is not None or (layer.even and layer.new is None)
        groups = [layer] if together else list(layer.split_heads())
        mask = torch.zeros_like(layer.present)
        for group, rows in zip(groups, mask.chunk(len(groups)), strict=True):
            rows.scatter_(1, self._survivors(group, count), True)
        return mask

    def _survivors(self, layer: Layer, count: int) -> Tensor:
        """Their indices, [H, count]."""
        everything = torch.arange(layer.width, device=layer.keys.device).expand_as(layer.positions)
        held = everything[:, :count]
        for start in range(count, layer.width, self.block_size):
            held = torch.cat([held, everything[:, start : start + self.block_size]], 1)
            part, press = layer.take(held).narrowed(), self.inner
            scores = press.scores_for(part, count) if isinstance(press, WindowScorer) else press.scores(part)
            held = held[best(scores, count)].view(len(held), count)
        return held


@dataclass
class ChunkPress(WrapperPress):
    """Presses each chunk as a context of its own, so that every part keeps its share. doi 10.1162/tacl_a_00716.

    A chunk has `chunk_length` tokens.
    """

    chunk_length: int = 1024

    heads_agree = True

    def validate(self) -> None:
        super().validate()
        check_int("chunk_length", self.chunk_length, 1)

    @property
    def chunkable(self) -> bool:
        return False  # early chunks would be thinned again and again, which is what this press is there to prevent

    def press_layer(self, layer: Layer) -> Layer:
        return layer.keep(layer.by_head(self._choose)) if self.compression_ratio else layer

    def _choose(self, layer: Layer) -> Tensor:
        mask = torch.zeros_like(layer.present)
        for start, stop, count in chunk_budgets(layer.width, self.chunk_length, self.compression_ratio):
            mask[:, start:stop] = best(self.inner.scores(layer.part(start, stop)), count)
        return mask
