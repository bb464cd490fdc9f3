"""Several presses in turn."""

import copy
import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kvpress_like.compress.method import Staged, Step
from kvpress_like.kv.entries import PLACE
from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs
from kvpress_like.support.namesakes import Adapted, theirs

from ..nesting import Holder, check_inner


@dataclass
class ComposedPress(Holder, Staged):
    """Runs its members in order, each on what the one before has left.

    It takes a ratio or a budget if just one member has a ratio, and passes it to that member.
    """

    presses: list[BasePress]
    # Filled in place, so that the copies which the engine runs report here, and `settings()` stays the same.
    _latest: dict[str, list[BasePress]] = field(default_factory=dict, init=False, repr=False, compare=False)

    heads_agree = True
    inner = Adapted[list[BasePress]]("presses")

    def validate(self) -> None:
        if not isinstance(self.presses, list | tuple):
            raise TypeError(f"presses must be a list of presses, not {self.presses!r:.60}")
        for press in self.inner:
            check_inner(self, press)
        for i, press in enumerate(self.inner):
            for earlier in self.inner[:i]:
                if reason := _clash(earlier.needs, press.needs):
                    raise ValueError(f"{type(press).__name__} cannot follow {type(earlier).__name__}: {reason}")

    @property
    def compression_ratio(self) -> float | None:
        """1 − Π(1 − r) over the members of the latest run; None before any."""
        if "members" not in self._latest:
            return None
        return 1 - math.prod(1 - (getattr(press, "compression_ratio", 0) or 0) for press in self._latest["members"])

    @compression_ratio.setter
    def compression_ratio(self, ratio: float) -> None:
        warnings.warn("assigning ComposedPress.compression_ratio has no effect: set a member's", stacklevel=2)

    @property
    def has_ratio(self) -> bool:
        return sum(press.has_ratio for press in self.inner) == 1

    @property
    def target_ratio(self) -> float:
        return next(press.target_ratio for press in self.inner if press.has_ratio)

    def with_ratio(self, ratio: float) -> Self:
        if not self.has_ratio:
            raise ValueError("ComposedPress takes a ratio or budget only if exactly one of its members has a ratio")
        composed = copy.copy(self)
        composed.presses = [press.with_ratio(ratio) if press.has_ratio else theirs(press) for press in self.inner]
        return composed

    @property
    def chunkable(self) -> bool:
        early = [press for press in self.inner if press.needs & (Needs.LAYERS | Needs.CONTEXT)]
        return sum(press.has_ratio for press in early) <= 1 and all(press.chunkable for press in early)

    def stages(self, prefilling: bool) -> list[BasePress]:
        """The members whose `forward_hook` is given a call on a Transformers `Cache`."""
        self._latest["members"] = list(self.presses)
        return self.inner

    @property
    def _n_early(self) -> int:
        """How many members run inside the prefill: up to the first that waits for all layers."""
        waiting = (i + 1 for i, press in enumerate(self.inner) if press.needs & Needs.CONTEXT)
        return next(waiting, len(self.presses))

    def press_layer(self, layer: Layer) -> Layer:
        before = layer
        for press in self.stages(True)[: self._n_early]:
            before = _with_tokens_at_end(layer, before)
            layer = press.apply(before)
        return layer

    def press_context(self, prefill: Prefill) -> Prefill:
        for i, press in enumerate(self.stages(True)):
            if i >= self._n_early and press.needs & Needs.LAYERS:
                layers = ((index, prefill.layer(index)) for index in prefill.runner.pressed)
                changed = {index: kept.pack() for index, layer in layers if (kept := press.apply(layer)) is not layer}
                prefill = prefill.with_layers(changed)
            if press.needs & Needs.CONTEXT:
                prefill = press.press_context(prefill)
        return prefill

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        for i, press in enumerate(self.inner):
            if press.needs & Needs.STEPS:
                layer = press.press_step(layer, state.setdefault(str(i), {}))
        return layer

    def wakes(self, step: Step, state: dict[str, Any]) -> bool:
        """Several members that act while decoding must each see what the others have left of every step."""
        (i, press), *others = ((i, one) for i, one in enumerate(self.inner) if one.needs & Needs.STEPS)
        return bool(others) or press.wakes(step, state.get(str(i), {}))


def _clash(earlier: Needs, later: Needs) -> str | None:
    if earlier & Needs.CONTEXT and later & Needs.QUERIES:
        return "it reads queries, which are gone once all layers have been ranked; put it first"
    if earlier & Needs.NEW_POSITIONS and later & Needs.CONTEXT:
        return "it would replay the context over keys that have moved; put the rerotation last"
    return None


def _with_tokens_at_end(layer: Layer, before: Layer) -> Layer:
    """If a member has moved the keys, the queries follow, so that the next member sees the last ones in place."""
    shift = layer.next_position - before.next_position
    if not shift or PLACE not in layer.marks or layer.new is None:
        return layer
    tokens = layer.new
    queries = layer.site.rope.rotate(tokens.queries, tokens.places.new_tensor([shift]))
    return replace(layer, new=replace(tokens, queries=queries, places=tokens.places + shift, kwargs={}))
