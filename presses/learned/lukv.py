"""LU-KV: each head's share of the budget is measured beforehand."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import BasePress, ScorerPress, check_ratio
from kvpress_like.selection import best
from kvpress_like.support.checks import check_int, check_type
from kvpress_like.support.namesakes import Adapted

from ..scorers.expected import ExpectedAttentionPress
from .artefact import Artefact, short_name
from .base import Learned, PathLike, shape_of
from .downloads import Unavailable, from_url
from .shape import Shape

N_RATIOS = 99  # the curves' rows are for the ratios 0.01 to 0.99

BUDGET_CURVE_URLS = {
    ("meta-llama/Llama-3.1-8B-Instruct", "ExpectedAttentionPress"): (
        "https://raw.githubusercontent.com/baidu-baige/LU-KV/main/evaluation/curve_data/llama-3.1-8b/"
        "ea_0.02_sink4_win1_llama_avg_ratio.npy"
    ),
}
"""By the model's id and the inner press's class. Users may add to it."""


@dataclass
class LUKVPress(Learned, BasePress):
    """Gives each head the share of the budget that served it best on sample text. arXiv 2602.08585.

    `press` ranks the entries within a head. The first `sink` and the last `window` entries rank highest. `path` names
    the calibration file or published artefact: see docs/presses.md#learned-presses.
    """

    press: ScorerPress = field(default_factory=lambda: ExpectedAttentionPress(epsilon=2e-2))
    compression_ratio: float = 0.0
    sink: int = 4
    window: int = 1
    path: PathLike | None = None
    budget_curves: Any = field(default=None, init=False, repr=False, compare=False)
    """[99, L, H]: the fraction that each head removes at each overall ratio."""
    _pressed: Any = field(default=None, init=False, repr=False, compare=False)

    holder = "budget_curves"
    derived = ("_pressed",)
    published_form = "a .npy file of budget curves"
    inner = Adapted[ScorerPress]("press")

    def validate(self) -> None:
        super().validate()
        check_type("LUKVPress's press", self.press, ScorerPress, "a ScorerPress")
        check_ratio(self.compression_ratio)
        check_int("sink", self.sink)
        check_int("window", self.window)

    @property
    def kind(self) -> str:
        scorer = type(self.press).__name__
        return "lukv" if scorer == "ExpectedAttentionPress" else f"lukv_{scorer}"

    def post_init_from_model(self, model: Any) -> None:
        super().post_init_from_model(model)
        self._pressed = shape_of(model).pressed

    def press_layer(self, layer: Layer) -> Layer:
        counts = self.head_budgets(layer)
        if all(count >= length for count, length in zip(counts, layer.lengths, strict=True)):
            return layer
        return layer.keep(best(self.priorities(layer), counts))

    def priorities(self, layer: Layer) -> Tensor:
        """[H, N]: the inner press's order, with ties to the earlier entry, and the protected ends above all."""
        ranks = self.inner.scores(layer).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        steps = torch.arange(layer.width, device=ranks.device)
        ends = (steps < self.sink) | (steps >= layer.present.sum(1, keepdim=True) - self.window)
        return (-ranks).float().masked_fill(ends, 1).masked_fill(~layer.present, -torch.inf)

    def head_budgets(self, layer: Layer) -> list[int]:
        """How many entries each head keeps."""
        if (budget := getattr(self.compression_ratio, "target", None)) is not None:
            wanted, total = self._under_budget(layer, budget)
        elif self.compression_ratio == 0:
            return list(layer.lengths)
        else:
            wanted = layer.length * self._kept_fractions(self.compression_ratio)[layer.site.index, layer.heads]
            total = max(len(wanted), round(float(wanted.sum())))
        counts = wanted.long()
        by_remainder = (wanted - counts).argsort(descending=True, stable=True)
        counts[by_remainder[: max(0, total - int(counts.sum()))]] += 1
        return counts.clamp(min=1).tolist()

    def _kept_fractions(self, ratio: float) -> Tensor:
        row = min(max(round(100 * ratio) - 1, 0), N_RATIOS - 1)
        return (1 - torch.as_tensor(self.budget_curves[row]).cpu().float()).clamp(0, 1)

    def _under_budget(self, layer: Layer, budget: int) -> tuple[Tensor, int]:
        """The heads' shares and their total, scaled so that the model's mean is the budget.

        They follow from the number of tokens read, since after a chunk the layers' lengths are already unequal.
        """
        seen = layer.n_seen
        if seen <= budget:
            return torch.tensor(layer.lengths), sum(layer.lengths)
        fractions = self._kept_fractions(1 - budget / seen)[list(self._pressed)].double().clamp(min=1e-9)
        wanted = 1 + (budget - 1) * fractions / fractions.mean()  # every head keeps one entry
        rank = layer.site.rank
        total = round(float(wanted[: rank + 1].sum())) - round(float(wanted[:rank].sum()))
        return wanted[rank], total

    def origin(self, model_id: str) -> Hashable:
        scorer = type(self.press).__name__
        urls = {short_name(name): url for (name, inner), url in BUDGET_CURVE_URLS.items() if inner == scorer}
        return BUDGET_CURVE_URLS.get((model_id, scorer)) or urls.get(short_name(model_id))

    def download(self, model_id: str, shape: Shape) -> Path:
        if (url := self.origin(model_id)) is None:
            raise Unavailable(f"BUDGET_CURVE_URLS has no entry for it and {type(self.press).__name__}")
        return from_url(str(url))

    def read_published(self, path: Path) -> Artefact:
        with path.open("rb") as file:
            return Artefact({"budget_curves": torch.from_numpy(np.lib.format.read_array(file, allow_pickle=False))})

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        curves = artefact.tensor("budget_curves", N_RATIOS, shape.n_layers, shape.n_heads)
        return {"budget_curves": curves.float()}

    def remedy(self, model: Any, output: Path | None = None) -> str:
        if type(self.press).__module__.startswith("kvpress_like.") and not self.inner.inner_presses():
            return super().remedy(model, output)
        return "Make one with kvpress_like.presses.learned.calibration.calibrate(pipe, press, text)"
