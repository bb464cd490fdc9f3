"""Compare presses on benchmarks or on your own data."""

from .metrics import score, score_all

__all__ = ["score", "score_all"]
