"""Refitting what a selection keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpress_like.checks import check_number
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs, check_ratio

from ..nesting import check_inner
from ..reconstruction.kvgrad import KVgradPress
from .reference import targets
from .solver import EVIDENCE, refit


def check_selection(owner: BasePress, press: Any) -> None:
    """Refuse an inner press that `owner` cannot run at a ratio of its choice, once it has seen the full cache."""
    check_inner(owner, press)
    name, inner = type(owner).__name__, type(press).__name__
    if press.needs != Needs.CONTEXT or not press.has_ratio:
        raise ValueError(
            f"{name} cannot hold {inner}: it needs a press with a ratio that acts only after the prefill, "
            f"such as KVgradPress or KVzipPress"
        )
    if press.target_ratio:
        raise ValueError(f"{name} sets the ratio of the press inside it: leave out {inner}'s compression_ratio")


@dataclass
class FittedPress(BasePress):
    """Refits the kept entries' biases and values to imitate the full cache. After Attention Matching.

    `press` selects the entries. The greater `ridge`, the closer they stay to what they were.
    """

    compression_ratio: float = 0.0
    press: BasePress = field(default_factory=KVgradPress)
    ridge: float = 0.03

    own_needs = Needs.CONTEXT

    def validate(self) -> None:
        check_ratio(self.compression_ratio)
        check_number("ridge", self.ridge, 0, ends="()")
        check_selection(self, self.press)

    def press_context(self, prefill: Prefill) -> Prefill:
        return self.at_ratios(prefill, [self.compression_ratio])[0] if self.compression_ratio else prefill

    def at_ratios(self, prefill: Prefill, ratios: Sequence[float]) -> list[Prefill]:
        """The context at each ratio, fitted in one pass over the reference queries."""
        runner = prefill.runner
        selections = [self.press.with_ratio(ratio).press_context(prefill) for ratio in ratios]
        # A layer that lost nothing is exact as it is.
        fits = [
            {i: one.layers[i] for i in runner.pressed if one.layers[i].lengths != prefill.layers[i].lengths}
            for one in selections
        ]
        # Earlier chunks have had their queries, unless they all fitted the budget.
        resumed = any(EVIDENCE[0] in entries.marks for entries in prefill.layers)
        for batch in targets(prefill, prefill.start if resumed else 0) if any(fits) else ():
            for layers in fits:
                for i, entries in layers.items():
                    layers[i] = refit(entries, batch[i], runner.form(i), self.ridge)
            del batch  # before the next is made
        return [one.with_layers(layers) for one, layers in zip(selections, fits, strict=True)]
