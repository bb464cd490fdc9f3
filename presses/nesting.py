"""What the presses that hold other presses have in common."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvpress_like.compress.method import Method
from kvpress_like.layer import Layer
from kvpress_like.press import BasePress, Needs, ScorerPress, WrapperPress
from kvpress_like.ratio import ExactRatio
from kvpress_like.support.checks import check_type
from kvpress_like.support.namesakes import ours, theirs

HABITS = {
    Needs.CONTEXT: "it ranks all layers at once, after the prefill",
    Needs.STEPS: "it acts while decoding",
    Needs.NEW_POSITIONS: "it moves keys to new positions",
    Needs.HOOK: "it runs on a Transformers Cache, which keeps whole windows",
}


def check_inner(owner: BasePress, press: Any, refused: Needs = Needs.NOTHING) -> None:
    """Refuse an inner press that is none, or that has a need which its owner cannot meet."""
    check_type(f"the press inside {type(owner).__name__}", press, BasePress, "a press such as SnapKVPress()")
    for need, habit in HABITS.items():
        if ours(press).needs & refused & need:
            raise ValueError(f"{type(owner).__name__} cannot hold {type(press).__name__}: {habit}")


def budget_of(ratio: float) -> int | None:
    """The mean entries a head that a ratio stands for, if the engine made it from a budget."""
    return ratio.target if isinstance(ratio, ExactRatio) else None


def survivors(press: BasePress, layer: Layer) -> Layer:
    """What an adapted inner press leaves of a layer. Of a scorer, only the scores count."""
    if isinstance(press, ScorerPress) and not press.overrides("compress"):
        return ScorerPress.press_layer(press, layer)
    return press.apply(layer)


class Holder(BasePress):
    """Lets the presses inside it prepare for a context, in the order of its arguments."""

    def prepare(self, token_ids: Sequence[int]) -> tuple[BasePress, Sequence[int]]:
        ready: dict[int, Method] = {}
        for inner in self.members:
            own, token_ids = inner.prepare(token_ids)
            if own is not theirs(inner):
                ready[id(theirs(inner))] = own
        if not ready:
            return theirs(self), token_ids

        def swapped(value: Any) -> Any:
            return [*map(swapped, value)] if isinstance(value, list | tuple) else ready.get(id(value), value)

        press = copy.copy(self)
        vars(press).update({name: swapped(value) for name, value in vars(self).items()})
        return press, token_ids


@dataclass
class Rewriter(WrapperPress, Holder):
    """Changes what an inner press has kept, which need not be a scorer."""

    @property
    def has_ratio(self) -> bool:
        return self.inner.has_ratio

    @property
    def target_ratio(self) -> float:
        return self.inner.target_ratio

    @property
    def chunkable(self) -> bool:
        return self.inner.chunkable
