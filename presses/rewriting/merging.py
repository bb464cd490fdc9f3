"""Folding evicted values into the ones that stay."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kvpress_like.backends.reference.partial import BLOCK_ELEMENTS
from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.support.checks import check_number

from ..nesting import Rewriter, check_inner, survivors


def nearest(keys: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the keys [E, d], the highest cosine with any of the targets [K, d], and which target has it."""
    keys, targets = normalize(keys, dim=-1, eps=1e-6), normalize(targets, dim=-1, eps=1e-6)
    found = [(block @ targets.T).max(1) for block in keys.split(max(1, BLOCK_ELEMENTS[keys.is_cpu] // len(targets)))]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


@dataclass
class MergingPress(Rewriter):
    """Averages each evicted value into the survivor with the most similar key. After arXiv 2210.09461, 2406.13035.

    `press` is required, and chooses what is evicted. A value is merged only if the keys' cosine similarity reaches
    `similarity_threshold`, and is in the most similar `merge_fraction` of the head's evicted entries.
    """

    press: ScorerPress = None  # type: ignore[assignment]  # required, whatever kvpress's signature says
    similarity_threshold: float = 0.0
    merge_fraction: float = 1.0

    def validate(self) -> None:
        check_inner(self, self.press, Needs.CONTEXT | Needs.STEPS)
        check_number("similarity_threshold", self.similarity_threshold, 0, 1)
        check_number("merge_fraction", self.merge_fraction, 0, 1, "(]")

    def press_layer(self, layer: Layer) -> Layer:
        kept = survivors(self.inner, layer)
        if kept.lengths == layer.lengths:
            return kept
        values = kept.values.clone()
        for h, (before, after) in enumerate(zip(layer.lengths, kept.lengths, strict=True)):
            if 0 < after < before:
                stays = torch.isin(layer.positions[h, :before], kept.positions[h, :after])
                keys, evicted = layer.keys[h, :before].float(), layer.values[h, :before][~stays].float()
                cosines, partners = nearest(keys[~stays], keys[stays])
                values[h, :after] = self.merged(values[h, :after].float(), evicted, cosines, partners)
        return replace(kept, values=values)

    def merged(self, values: Tensor, evicted: Tensor, cosines: Tensor, partners: Tensor) -> Tensor:
        """One head's kept values [K, dv], with the evicted ones [E, dv] averaged into their partners."""
        merges = cosines >= self.similarity_threshold
        if self.merge_fraction < 1:
            merges &= cosines >= cosines.where(merges, -2).quantile(1 - self.merge_fraction)  # −2 is below any cosine
        sizes = evicted.norm(dim=-1)
        weights = (cosines * sizes / (sizes + values.norm(dim=-1)[partners] + 1e-6)).where(merges, 0)[:, None]
        totals = torch.ones_like(values[:, :1]).index_put((partners,), weights, accumulate=True)
        return values.index_put((partners,), weights * evicted, accumulate=True) / totals
