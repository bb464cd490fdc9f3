"""Presses whose ratio is an outcome, and not a setting."""

from dataclasses import dataclass, field
from statistics import fmean

from kvpress_like.layer import Layer
from kvpress_like.press import BasePress


class NotRunError(ValueError, AssertionError, AttributeError):
    """kvpress raises either of the first two, by press. The third lets `getattr` give its default."""


@dataclass
class MeasuredPress(BasePress):
    """Reports the fraction that its latest run removed. No run reads that record."""

    # Filled in place, so that the copies which the engine runs report here, and `settings()` stays the same.
    _removed: dict[int, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    def record(self, layer: Layer, fraction: float) -> None:
        if layer.site.rank == 0:
            self._removed.clear()
        self._removed[layer.site.index] = fraction

    @property
    def compression_ratio(self) -> float:
        if not (fractions := list(self._removed.values())):
            raise NotRunError(f"{type(self).__name__}'s compression_ratio is known only after it has pressed a context")
        return fmean(fractions)
