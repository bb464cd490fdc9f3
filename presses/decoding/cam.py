"""CaM: evicted values are spread over the entries that follow them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvpress_like.compress.method import Step
from kvpress_like.layer import Layer, Tokens
from kvpress_like.press import ScorerPress
from kvpress_like.ratio import ratio_for
from kvpress_like.selection import best, descending
from kvpress_like.support.checks import check_int
from kvpress_like.support.namesakes import at_ratio

from ..budgets.adakv import AdaKVPress
from ..pooling import Pool
from ..scorers.attention import attention_received
from .periodic import DecodingPress

ATTENTION = "cam"  # the mark that sums the attention an entry has had during the answer


@dataclass
class CAMPress(DecodingPress):
    """DecodingPress that merges evicted values into later ones. OpenReview LCTmppB165.

    An evicted value is spread over the next `merge_budget` kept entries. The more attention it had compared with them,
    the more likely it is to be merged.
    """

    merge_budget: int = 32

    entry_bytes = 4
    query_window = None

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.base_press, ScorerPress | AdaKVPress):
            raise TypeError(f"CAMPress takes a ScorerPress or an AdaKVPress, not {type(self.base_press).__name__}")
        check_int("merge_budget", self.merge_budget, 1)

    def is_due(self, layer: Layer | Step, steps: int) -> bool:
        overdue = steps >= self.compression_interval and layer.length > self.target_size
        return overdue or len(layer.tokens) >= self.target_size

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        last = Tokens.join([tokens[-1:] for tokens in layer.tokens_by_call()])
        total = attention_received(layer, last) + layer.marks.get(ATTENTION, 0)
        return super().press_step(layer.marked(**{ATTENTION: total}), state)

    def choose(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """Scores [H, N], and a mask of what stays: the same tokens in all heads, unless the base press is AdaKV."""
        base = at_ratio(self.base_press, ratio_for(layer.length, self.target_size))
        if isinstance(base, AdaKVPress):
            return base.inner.scores(layer), base.choose(layer)
        assert isinstance(base, ScorerPress)
        scores = Pool(layer).shared(base.scores(layer)).masked_fill(~layer.present, -torch.inf)
        return scores, best(scores, self.target_size)

    def evict(self, layer: Layer, steps: int) -> Layer:
        scores, mask = self.choose(layer)
        kept, generator = layer.keep(mask), layer.generator()
        values = kept.values.clone()
        for h, (before, after) in enumerate(zip(layer.lengths, kept.lengths, strict=True)):
            if 0 < after < before:
                stays, order = mask[h, :before], descending(scores[h, :before])
                candidates = order[~stays[order]][:steps]
                head = layer.values[h, :before], layer.marks[ATTENTION][h, :before]
                values[h, :after] = self.merged(*head, stays, candidates, generator)
        return replace(kept, values=values)

    def merged(
        self, values: Tensor, attention: Tensor, stays: Tensor, candidates: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """One head's kept values, with some of the `candidates` [c] spread over the kept entries after each."""
        kept, kept_attention = values[stays].float(), attention[stays]
        offsets = torch.arange(min(self.merge_budget, len(kept)), device=values.device)
        windows = stays.cumsum(0)[candidates, None] + offsets
        inside = windows < len(kept)
        windows, sizes = windows.clamp(max=len(kept) - 1), inside.sum(1).clamp(min=1)
        chances = (attention[candidates] / ((kept_attention[windows] * inside).sum(1) / sizes)).nan_to_num()
        inside &= (
            torch.rand(len(candidates), generator=generator, device=values.device, dtype=torch.float32) < chances
        )[:, None]
        shares = values[candidates].float() / sizes[:, None]
        return kept.index_put((windows[inside],), shares[inside.nonzero()[:, 0]], accumulate=True)
