"""Recipes that share out a budget among heads, by what the model needs of each to repeat a passage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill

from ..artefact import Artefact
from ..head_scores import STREAMING, HeadScores
from ..lukv import N_RATIOS
from ..passages import Recipe, importance
from ..shape import Shape

STEPS = 200  # a head's budget is shared out in this many equal steps


class RetrievalHeads(HeadScores):
    """A head's score is the importance of the entries that it would lose by streaming."""

    replays = True

    def see_passage(self, prefill: Prefill) -> None:
        length = len(prefill.token_ids)
        # A short passage has its ends shortened, so that it still has a middle.
        middle = slice(min(STREAMING["sink_size"], length // 8), -min(STREAMING["recent_size"], length // 4))
        for layer, scores in importance(prefill, plus=True).items():
            self.scores[layer] += scores[:, middle].sum(1)


class BudgetCurves(Recipe):
    """LU-KV: each step of the budget goes to the head whose next entries, in the scorer's order, matter most."""

    replays = True

    def __init__(self, press: Any, shape: Shape, n_tokens: int) -> None:
        super().__init__(press, shape, n_tokens)
        self.orders: dict[int, Tensor] = {}
        self.gained = torch.zeros(shape.n_layers, shape.n_heads, STEPS + 1, dtype=torch.float64)
        """The importance that a head holds after each step."""

    def see_layer(self, layer: Layer) -> None:
        self.orders[layer.site.index] = self.press.priorities(layer).argsort(dim=1, descending=True).cpu()

    def see_passage(self, prefill: Prefill) -> None:
        for layer, scores in importance(prefill, plus=True).items():
            held = pad(scores.gather(1, self.orders[layer]).double().cumsum(1), (1, 0))
            self.gained[layer] += interpolate(held[None], STEPS + 1, mode="linear", align_corners=True)[0]

    def finish(self, progress: Callable[[int, int], None]) -> Artefact:
        curves = torch.zeros(N_RATIOS, self.shape.n_layers, self.shape.n_heads, dtype=torch.float32)
        if pressed := list(self.shape.pressed):
            gains = torch.stack([hull_slopes(self.gained[layer]) for layer in pressed])
            gains[..., 0] = torch.inf  # no head is left empty
            # Step-major, so that equal gains go to all heads in turn.
            ranks = gains.permute(2, 0, 1).flatten().argsort(descending=True, stable=True).argsort()
            ranks = ranks.view(STEPS, len(pressed), -1)
            for row in range(N_RATIOS):
                curves[row, pressed] = (ranks >= ranks.numel() * (N_RATIOS - row) // 100).float().mean(0)
        return Artefact({"budget_curves": curves})


def hull_slopes(curves: Tensor) -> Tensor:
    """[H, S + 1] gives [H, S], the slopes of each curve's concave hull. They never rise, so greed is optimal."""
    steps = torch.arange(curves.shape[1])
    spans = steps - steps[:, None]
    chords = ((curves[:, None] - curves[:, :, None]) / spans).masked_fill(spans <= 0, -torch.inf)  # [H, from, to]
    steepest = chords.flip(2).cummax(2).values.flip(2)[:, :, 1:]  # [H, from, step]: of the chords that end after it
    return steepest.masked_fill(spans[:, :-1] < 0, torch.inf).amin(1)
