"""Choosing the ratio by measurement."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvpress_like.model.runner import Runner
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs
from kvpress_like.support.checks import check_int, check_number
from kvpress_like.support.namesakes import Adapted, at_ratio

from .fitted import FittedPress, check_selection
from .probing import Probe, answer_probes, copy_probes, divergences, probe_prompts
from .segments import SHARED_BYTES

RATIOS = (0.3, 0.5, 0.65, 0.75, 0.825, 0.875, 0.91, 0.94, 0.96, 0.97, 0.98)  # each keeps about 70% of the one before
COPIES = 3  # spans that are copied, for each of `n_probes`
WIDER = 6, 8, 16  # the bits to try where those given cannot keep to the tolerance


@dataclass
class AutoPress(BasePress):
    """Compresses as far as a tolerance on the KL from the full cache allows. The KL is an estimate, from probes.

    `max_kl` is in nats a token. `press` is tried at some of the `candidates`, on `n_probes` answers of up to
    `probe_length` tokens, and on copies of three times as many spans of the text. If none is within the tolerance,
    nothing is removed. With `bits`, the probes read the rounded entries, and more are used if those cannot do.
    """

    max_kl: float = 0.05
    press: BasePress = field(default_factory=FittedPress)
    candidates: Sequence[float] = RATIOS
    n_probes: int = 8
    probe_length: int = 16

    own_needs = Needs.CONTEXT
    heads_agree = True
    inner = Adapted[Any]("press")

    def validate(self) -> None:
        check_number("max_kl", self.max_kl, 0, ends="[)")
        check_int("n_probes", self.n_probes, 1)
        check_int("probe_length", self.probe_length, 1)
        if not isinstance(self.candidates, list | tuple) or not self.candidates:
            raise TypeError(f"candidates must be a list of ratios such as [0.5, 0.75, 0.9], not {self.candidates!r}")
        for ratio in self.candidates:
            check_number("each of the candidates (a fraction removed)", ratio, 0, 1, "()")
        check_selection(self, self.press)

    def check_room(self, prefill: Prefill) -> None:
        if self.max_kl:
            probe_prompts(prefill, self.n_probes, self.probe_length)
            at_ratio(self.press, max(self.candidates)).check_room(prefill)

    def working_bytes(self, runner: Runner, n_tokens: int, share: float) -> int:
        """The rounds share the fit's targets, and the first holds its candidates together."""
        targets = min(SHARED_BYTES, 4 * n_tokens * runner.token_bytes) if isinstance(self.press, FittedPress) else 0
        return super().working_bytes(runner, n_tokens, 0.5) + targets

    def press_context(self, prefill: Prefill) -> Prefill:
        ratios = sorted({float(ratio) for ratio in self.candidates})
        if not self.max_kl or len(prefill.token_ids) <= prefill.n_opening:
            ratios = []
        measured: dict[float, float] = {}
        prefill.memo.shared = True  # by the rounds
        chosen, result = 0.0, prefill
        # Two rounds: every few ratios, then those between the last that passed and the first that failed.
        for stride in (math.isqrt(len(ratios)) or 1, 1):
            if not (tried := ratios[stride - 1 :: stride]):
                break
            outcomes = self._try(prefill, tried)
            measured |= {ratio: kl for ratio, (_, kl) in outcomes.items()}
            failed = next((ratio for ratio in tried if not measured[ratio] <= self.max_kl), 1.0)
            if passed := [ratio for ratio in tried if ratio < failed]:
                chosen, result = passed[-1], outcomes[passed[-1]][0]
            ratios = [ratio for ratio in ratios if chosen < ratio < failed]
        widened = {}
        if measured and not chosen and prefill.bits is not None:
            result, measured[0.0] = self._rounded(prefill)
            widened = {} if result.bits == prefill.bits else {"chosen_bits": list(result.bits or ())}
        report = {
            "chosen_ratio": chosen,
            "probe_kl": measured.get(chosen, 0.0),
            "tried": [{"ratio": r, "kl": kl if math.isfinite(kl) else None} for r, kl in sorted(measured.items())],
        }
        return replace(result, report={**result.report, **report, **widened})

    def _rounded(self, prefill: Prefill) -> tuple[Prefill, float]:
        """With nothing removed, in its own bits or else the fewest that keep to the tolerance; and the KL."""
        assert prefill.bits is not None
        [(result, kl)] = self._try(prefill, [0.0]).values()
        if not kl <= self.max_kl:
            why = f"{prefill.bits} bits alone give a KL of about {kl:.2g}"
            for width in (width for width in WIDER if width > min(prefill.bits)):
                bits = max(width, prefill.bits[0]), max(width, prefill.bits[1])
                [(result, kl)] = self._try(prefill.with_bits(bits), [0.0]).values()
                if kl <= self.max_kl:
                    break
            warnings.warn(f"AutoPress stores {result.bits} bits for max_kl={self.max_kl}, since {why}", stacklevel=2)
        return result, kl

    def _try(self, prefill: Prefill, ratios: Sequence[float]) -> dict[float, tuple[Prefill, float]]:
        """The context and its KL at each ratio. Presses that differ only in their tolerance share the work."""

        def probes() -> tuple[list[Probe], list[Probe]]:
            prompts = probe_prompts(prefill, self.n_probes, self.probe_length)
            return answer_probes(prefill, prompts, self.probe_length), copy_probes(prefill, COPIES * self.n_probes)

        def kl(candidate: Prefill) -> float:
            answers, copies = prefill.memo.get((Probe, self.n_probes, self.probe_length), probes)
            found = divergences(candidate, [*answers, *copies])
            # The fit has seen every span, so its copies flatter it. The worst of them is close to a real question's.
            return float(np.max([np.mean(found[: len(answers)]), *found[len(answers) :]]))

        def measure() -> dict[float, tuple[Prefill, float]]:
            if not any(ratios):
                pressed = [prefill.with_layers({})]
            elif isinstance(self.press, FittedPress):
                pressed = self.inner.at_ratios(prefill, ratios)
            else:
                pressed = [at_ratio(self.press, ratio).press_context(prefill) for ratio in ratios]
            return {ratio: (one, kl(one)) for ratio, one in zip(ratios, pressed, strict=True)}

        return prefill.memo.get((self.settings("max_kl"), prefill.bits, *ratios), measure)
