"""From a compression ratio (the fraction removed) to counts, and back."""

import math


class ExactRatio(float):
    """A ratio made from two counts. Rounding must give those counts back, which plain doubles do not promise."""

    target: int
    """The count that is to remain."""


def ratio_for(length: float, target: int) -> float:
    """The ratio that leaves `target` of `length` entries; 0 if they already fit."""
    ratio = 1 - target / length if length > target else 0.0
    while ratio and length * (1 - ratio) < target:  # users' presses evaluate this form themselves
        ratio -= 2**-53
    exact = ExactRatio(ratio)
    exact.target = target
    return exact


def n_kept(length: float, ratio: float) -> int:
    """max(1, ⌊length·(1 − ratio)⌋), evaluated in this form to agree with kvpress; 0 for a ratio of 1."""
    return 0 if ratio >= 1 else max(1, _floor(length * (1 - ratio), ratio))


def n_dropped(total: int, ratio: float) -> int:
    """⌊total·ratio⌋."""
    return _floor(total * ratio, ratio)


def _floor(value: float, ratio: float) -> int:
    return math.floor(value + 1e-6 if isinstance(ratio, ExactRatio) else value)
