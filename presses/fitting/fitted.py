"""Refitting what a selection keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kvpress_like.model.runner import Runner
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.ratio import n_dropped
from kvpress_like.support.checks import check_int, check_number, check_type
from kvpress_like.support.namesakes import Adapted, at_ratio, ours

from ..nesting import check_inner
from ..reconstruction.kvgrad import KVgradPress
from .candidates import FromPress, FromScores, widened
from .draft import Draft
from .effort import EFFORTS
from .heads import MARKS
from .opening import with_opening
from .rounding import coarse_bits
from .segments import Plan
from .synthetic_queries import room_after


def check_selection(owner: BasePress, press: Any) -> None:
    """Refuse an inner press that `owner` cannot run at a ratio of its choice, once it has seen the full cache."""
    check_inner(owner, press)
    name, inner, press = type(owner).__name__, type(press).__name__, ours(press)
    if press.needs != Needs.CONTEXT or not press.has_ratio:
        raise ValueError(
            f"{name} cannot hold {inner}: it needs a press with a ratio that acts only after the prefill, "
            f"such as KVgradPress or KVzipPress"
        )
    if press.target_ratio:
        raise ValueError(f"{name} sets the ratio of the press inside it: leave out {inner}'s compression_ratio")


@dataclass
class FittedPress(BasePress):
    """Chooses entries and refits their keys, biases and values to imitate the full cache. After Attention Matching.

    `effort` is "low", "medium" or "high", and trades time for quality. `press` offers twice as many candidates as will
    stay, but at most `surplus` of all entries more. The default `press` runs no replay of its own. Keys
    move in `steps` steps of gradient descent. The greater `ridge`, the less the regressions change biases and values.
    """

    compression_ratio: float = 0.0
    press: BasePress = field(default_factory=KVgradPress)
    ridge: float = 0.03
    surplus: float = 0.06
    steps: int = 12
    effort: str = "medium"

    own_needs = Needs.CONTEXT
    method_version = 3
    inner = Adapted[BasePress]("press")

    @property
    def entry_bytes(self) -> int:  # type: ignore[override]
        """A bias and two marks. The marks of `press` are counted with it, but are not made unless it runs."""
        return 12 if self._runs_press else 12 - self.press.entry_bytes

    @property
    def _runs_press(self) -> bool:
        """If not, the exchanges score the entries. A surplus of 0 promises exactly those that `press` chooses."""
        return not self.surplus or self.press != KVgradPress()

    def validate(self) -> None:
        check_ratio(self.compression_ratio)
        check_number("ridge", self.ridge, 0, ends="()")
        check_number("surplus (a fraction of all entries)", self.surplus, 0, 1)
        check_int("steps", self.steps)
        check_type("effort", self.effort, str, "low, medium or high")
        if self.effort not in EFFORTS:
            raise ValueError(f"effort must be low, medium or high, not {self.effort!r}")
        check_selection(self, self.press)

    def working_bytes(self, runner: Runner, n_tokens: int, share: float) -> int:
        selecting = self.inner.working_bytes(runner, n_tokens, share) if self._runs_press else 0
        return max(
            selecting, EFFORTS[self.effort].working_bytes(runner, n_tokens, 1 - widened(1 - share, self.surplus))
        )

    def press_context(self, prefill: Prefill) -> Prefill:
        return self.at_ratios(prefill, [self.compression_ratio])[0] if self.compression_ratio else prefill

    def at_ratios(self, prefill: Prefill, ratios: Sequence[float]) -> list[Prefill]:
        """The context at each ratio, fitted in one pass over the reference queries."""
        # Earlier chunks have had their queries, unless they all fitted the budget. With nothing new, all go again.
        marked = all(name in prefill.layers[i].marks for i in prefill.runner.pressed for name in MARKS)
        start = prefill.start if marked and prefill.start < len(prefill.token_ids) else 0
        if marked and not start:  # all but images, which cannot be read again
            start = min(prefill.runner.after_images(prefill.token_ids[: prefill.start]), len(prefill.token_ids) - 1)
        if len(prefill.token_ids) <= prefill.n_opening or room_after(prefill) == 0:
            return [self._select(prefill, ratio) for ratio in ratios]  # nothing to ask about, or nowhere to ask from
        plan = Plan(prefill, start, EFFORTS[self.effort], gradients=isinstance(self.press, KVgradPress))
        fit = partial(_settled, plan, partial(self._begin, plan), ratios)
        key = self.settings("compression_ratio"), coarse_bits(prefill) and prefill.bits, *ratios
        return [prefill if one is None else replace(one, bits=prefill.bits) for one in prefill.memo.get(key, fit)]

    def _begin(self, plan: Plan, ratio: float) -> Draft | Prefill:
        """A draft, or the result itself if the ratio removes nothing."""
        prefill, pressed = plan.prefill, plan.prefill.runner.pressed
        if not self._runs_press:
            if not n_dropped(sum(len(prefill.layers[i].keys) for i in pressed), ratio):
                return prefill
            return Draft(plan, FromScores(plan, ratio, self.surplus), self.ridge, self.steps)
        wider = selection = self._select(prefill, ratio)
        if all(selection.layers[i].lengths == prefill.layers[i].lengths for i in pressed):
            return selection
        if self.surplus:
            wider = self._select(prefill, widened(ratio, self.surplus))
            wider = wider if plan.start else with_opening(wider, prefill)
        return Draft(plan, FromPress(plan, selection, wider), self.ridge, self.steps)

    def _select(self, prefill: Prefill, ratio: float) -> Prefill:
        return at_ratio(self.press, ratio).press_context(prefill)


def _settled(plan: Plan, begin: Callable[[Any], Draft | Prefill], items: Sequence[Any]) -> list[Prefill | None]:
    """Each item's result, from one pass over the segments. None stands for the plan's own prefill."""
    with torch.autocast(plan.prefill.runner.device.type, enabled=False):
        results = list(map(begin, items))
        drafts = [result for result in results if isinstance(result, Draft)]
        for segment in plan.segments() if drafts else ():
            for draft in drafts:
                draft.settle(segment, last=draft is drafts[-1] and not plan.prefill.memo.shared)
            del segment  # before the next is made
    return [one.finished() if isinstance(one, Draft) else None if one is plan.prefill else one for one in results]
