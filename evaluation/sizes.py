"""From a size in bytes to the budget or the bits that reach it, so that methods can be compared at equal bytes."""

from dataclasses import dataclass, replace

from kvpress_like.compress.ceiling import Ceiling
from kvpress_like.compress.options import Variant
from kvpress_like.engine.engine import Engine

WIDTHS = (None, (16, 16), (8, 8), (8, 6), (6, 6), (6, 4), (5, 4), (4, 4), (4, 3), (3, 3), (3, 2), (2, 2))
"""Quantization alone takes the first of these that fits, or else the last. Keys need more bits than values."""


@dataclass(frozen=True)
class Size:
    """One of the two is given."""

    max_cache_bytes: int | None = None
    """A ceiling on all that a row holds."""
    size_share: float | None = None
    """The context's share of its full cache. In a chat it is a ceiling: that share of the whole chat's full cache."""

    def in_bytes(self, engine: Engine, n_tokens: int) -> int:
        full = Ceiling(engine.runner, Variant()).unpressed_bytes(n_tokens, 0)
        return self.max_cache_bytes or max(1, int(full * (self.size_share or 1)))


def _ceiling(engine: Engine, variant: Variant, n_bytes: int) -> Ceiling:
    ceiling = engine.growth(replace(variant, max_cache_bytes=n_bytes)).ceiling
    assert ceiling is not None
    return ceiling


def at_size(engine: Engine, variant: Variant, n_bytes: int, n_tokens: int, n_tail: int = 0) -> Variant:
    """The variant for a context of so many tokens. Beside a tail, it keeps to the size as a ceiling."""
    if variant.press is None:
        widths = (Ceiling(engine.runner, Variant(bits=bits)) for bits in WIDTHS)
        fitting = (one.variant for one in widths if one.unpressed_bytes(n_tokens, n_tail) <= n_bytes)
        return next(fitting, Variant(bits=WIDTHS[-1]))
    if n_tail:
        return replace(variant, max_cache_bytes=n_bytes)
    # Unlike a ceiling, a budget suits every press, and lets a long context be read once for all of them.
    return replace(variant, budget=_ceiling(engine, variant, n_bytes).budget(n_tokens))


def with_room(engine: Engine, variant: Variant, n_tokens: int) -> Variant:
    """Under a ceiling, the context leaves room for the question and the answer."""
    if not isinstance(variant.max_cache_bytes, int):
        return variant
    return replace(variant, max_cache_bytes=_ceiling(engine, variant, variant.max_cache_bytes).beside_tail(n_tokens))
