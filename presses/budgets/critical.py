"""CriticalKV (arXiv 2502.03805): part of the budget goes by score, and the rest by score times effect on the output."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from kvpress_like.compat.modules import site_of
from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress, WrapperPress
from kvpress_like.selection import best
from kvpress_like.support.checks import check_number

from ..reconstruction.projection import projected_l1_norms
from ..scorers.expected import ExpectedAttentionPress
from .adakv import AdaKVPress


def two_stage_scores(layer: Layer, scores: Tensor, first_stage: int | list[int], epsilon: float) -> Tensor:
    """[H, N]: each head's `first_stage` best entries on top, and the others' scores times ‖W_O v‖₁."""
    norms = layer.memo.get(projected_l1_norms, lambda: projected_l1_norms(layer.site, layer.values, layer.heads))
    # Negative scores are lifted to 0, or a larger effect would lower an entry's rank.
    floor = scores.where(layer.present, 0).amin(1, keepdim=True).clamp(max=0)
    rescored = (scores - floor + epsilon) * norms
    rescored = rescored.masked_fill(best(scores, first_stage), torch.finfo(rescored.dtype).max)
    return rescored.masked_fill(~layer.present, -torch.inf)


def check_stages(epsilon: float, first_stage_ratio: float) -> None:
    check_number("epsilon", epsilon, 0, ends="[)")
    check_number("first_stage_ratio", first_stage_ratio, 0, 1)


def warn_of_value_norms(press: ScorerPress) -> None:
    if isinstance(press, ExpectedAttentionPress) and press.use_vnorm:
        warnings.warn("CriticalKV weighs the values itself: give ExpectedAttentionPress use_vnorm=False", stacklevel=4)


@dataclass
class CriticalKVPress(WrapperPress, ScorerPress):  # type: ignore[misc]
    """Fills part of each head's budget by score, and the rest by score times effect on the output. arXiv 2502.03805.

    `first_stage_ratio` is the first part. An entry's effect is ‖W_O v‖₁, the L1 norm of its value after the output
    projection. `epsilon` is added to the score before the two are multiplied.
    """

    compression_ratio: ClassVar[float]  # type: ignore[misc]  # the inner press's, so no argument of this one
    epsilon: float = 1e-4
    first_stage_ratio: float = 0.5

    score_reads_ratio = True

    if TYPE_CHECKING:  # which does not see that the ratio is no argument

        def __init__(self, press: ScorerPress, epsilon: float = 1e-4, first_stage_ratio: float = 0.5) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        warn_of_value_norms(self.press)

    def validate(self) -> None:
        super().validate()
        check_stages(self.epsilon, self.first_stage_ratio)

    def score_layer(self, layer: Layer) -> Tensor:
        share = self.first_stage_ratio
        first_stage = max(1, int((1 - self.compression_ratio) * layer.width * share)) if share else 0
        return two_stage_scores(layer, self.inner.scores(layer), first_stage, self.epsilon)

    @staticmethod
    def vwl1norm(values: Tensor, module: nn.Module) -> Tensor:
        """kvpress's helper: ‖W_O v‖₁ of values [B, H, N, d], averaged over each KV head's query heads."""
        site = site_of(module)
        return torch.stack([projected_l1_norms(site, row, slice(None)) for row in values])


@dataclass
class CriticalAdaKVPress(AdaKVPress):
    """AdaKV sets each head's budget, and CriticalKV chooses its entries. arXiv 2502.03805.

    `press` is required. The other arguments are those of AdaKVPress and CriticalKVPress.
    """

    press: ScorerPress = None  # type: ignore[assignment]  # required, whatever kvpress's signature says
    epsilon: float = 1e-4
    first_stage_ratio: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        warn_of_value_norms(self.press)

    def validate(self) -> None:
        super().validate()
        check_stages(self.epsilon, self.first_stage_ratio)

    def choose(self, layer: Layer) -> Tensor:
        scores = self.inner.scores(layer)
        budgets, safe = self.head_budgets(layer, scores)
        first_stage = [max(safe, int(budget * self.first_stage_ratio)) for budget in budgets]
        return best(two_stage_scores(layer, scores, first_stage, self.epsilon), budgets)
