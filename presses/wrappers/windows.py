"""Pressing the layers that have a sliding window."""

from dataclasses import dataclass
from typing import Any

from kvpress_like.compress.method import Step
from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs

from ..fitting.fitted import FittedPress
from ..learned.base import Learned
from ..nesting import Rewriter, check_inner

REFUSED = {
    Learned: "it has learned nothing about such layers",
    FittedPress: "its fit takes every entry to stay in view",
}


@dataclass
class SlidingWindowPress(Rewriter):
    """Runs `press` on the layers with a sliding window too, which otherwise keep their whole window.

    What stays in such a layer still drops out of view once it is a window's length behind. Its ratio is the inner
    press's, and it must be the outermost press.
    """

    press: BasePress  # type: ignore[assignment]  # any press, and not only a scorer

    own_needs = Needs.WINDOWS
    heads_agree = True

    def validate(self) -> None:
        check_inner(self, self.press, Needs.HOOK)
        for inner in self.inner.family():
            if why := next((why for kind, why in REFUSED.items() if isinstance(inner, kind)), None):
                raise ValueError(f"SlidingWindowPress cannot hold {type(inner).__name__}: {why}")

    def apply(self, layer: Layer) -> Layer:
        return self.inner.apply(layer)

    def press_context(self, prefill: Prefill) -> Prefill:
        return self.inner.press_context(prefill)

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        return self.inner.press_step(layer, state)

    def wakes(self, step: Step, state: dict[str, Any]) -> bool:
        return self.inner.wakes(step, state)
