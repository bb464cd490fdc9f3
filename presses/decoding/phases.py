"""One press for the prefill, and another for the answer."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from kvpress_like.compress.method import Staged, Step
from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs
from kvpress_like.support.namesakes import Adapted

from ..nesting import Holder, check_inner


@dataclass
class PrefillDecodingPress(Holder, Staged):
    """Presses the context with one press, and the answer's cache with another. A ratio or budget goes to the first."""

    prefilling_press: BasePress | None = None
    decoding_press: BasePress | None = None

    heads_agree = True
    prefilling = Adapted[BasePress | None]("prefilling_press")
    decoding = Adapted[BasePress | None]("decoding_press")

    def validate(self) -> None:
        first, second = self.prefilling, self.decoding
        for press in (first, second):
            if press is not None:
                check_inner(self, press)
        if first is not None and first.needs == Needs.STEPS:
            raise ValueError(f"{type(first).__name__} acts only while decoding: give it as decoding_press")
        if second is not None and not second.needs & (Needs.STEPS | Needs.HOOK):
            name = type(second).__name__
            raise ValueError(f"{name} does nothing while decoding: give DecodingPress({name}()) as decoding_press")

    @property
    def needs(self) -> Needs:
        first, second = self.prefilling, self.decoding
        needs = Needs.NOTHING if first is None else first.needs & ~Needs.STEPS
        if second is not None:
            needs |= second.needs & Needs.STEPS
        return needs | super().needs & Needs.HOOK

    @property
    def has_ratio(self) -> bool:
        return self.prefilling is not None and self.prefilling.has_ratio

    @property
    def target_ratio(self) -> float:
        assert self.prefilling is not None
        return self.prefilling.target_ratio

    def with_ratio(self, ratio: float) -> Self:
        if self.prefilling is None:
            raise ValueError("PrefillDecodingPress has no prefilling_press, so it takes no ratio or budget")
        press = copy.copy(self)
        press.prefilling_press = self.prefilling.with_ratio(ratio)
        return press

    @property
    def chunkable(self) -> bool:
        return self.prefilling is None or self.prefilling.chunkable

    def reset(self) -> None:
        """There is nothing to clear: each answer has a state of its own."""

    def stages(self, prefilling: bool) -> list[BasePress]:
        """The member whose `forward_hook` is given a call on a Transformers `Cache`, if there is one."""
        press = self.prefilling if prefilling else self.decoding
        return [] if press is None else [press]

    def press_layer(self, layer: Layer) -> Layer:
        return layer if self.prefilling is None else self.prefilling.apply(layer)

    def press_context(self, prefill: Prefill) -> Prefill:
        return prefill if self.prefilling is None else self.prefilling.press_context(prefill)

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        return layer if self.decoding is None else self.decoding.press_step(layer, state)

    def wakes(self, step: Step, state: dict[str, Any]) -> bool:
        return self.decoding is not None and self.decoding.wakes(step, state)
