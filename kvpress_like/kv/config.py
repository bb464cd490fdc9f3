"""The one config of a compression. A context remembers its own, so that it can grow in the same way."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..ratio import n_kept, ratio_for
from ..support.checks import check_size
from ..support.namesakes import at_ratio, ours
from .bits import parse_bits
from .needs import Needs
from .stored import StoredPress, describe, snapshot


@dataclass(frozen=True)
class CompressionConfig:
    """One way to compress a context."""

    press: Any = None
    """None keeps everything."""
    budget: int | None = None
    """How many entries to keep per head, on average. It replaces the press's ratio."""
    max_cache_bytes: int | str | None = None
    """The most that the context may hold, such as `"20MB"`. It replaces the press's ratio too."""
    bits: Any = None
    """The width in which entries are stored: 2 to 8 or 16, or a pair for keys and values. None is the model's dtype."""
    codec: Any = None
    """A `Codec` to store the entries with, in place of `bits`."""
    chosen: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    """Filled in by the pipeline: which of "press" and "bits" the user has left to it."""
    reserved: int = field(default=0, kw_only=True, repr=False)
    """Filled in by the pipeline: the tokens of `max_cache_bytes` that are set aside for recalled passages."""

    def __post_init__(self) -> None:
        vars(self)["bits"] = parse_bits(self.bits)
        if self.max_cache_bytes is not None:
            vars(self)["max_cache_bytes"] = check_size("max_cache_bytes", self.max_cache_bytes)

    @property
    def method(self) -> Any:
        """The press as the engine calls it: a user's is adapted here. See `namesakes`."""
        return ours(self.press)

    @property
    def ratio(self) -> float | None:
        """The press's, if it has one to set."""
        ratio = self.method.target_ratio if getattr(self.method, "has_ratio", False) is True else None
        return ratio if isinstance(ratio, numbers.Real) else None  # type: ignore[return-value]

    @property
    def family(self) -> list[Any]:
        """The press and all those inside it."""
        return [] if self.press is None else self.method.family()

    @property
    def takes_notes(self) -> bool:
        """Whether the press marks each entry from its token's hidden state, and so must see every token once."""
        return any(one.entry_bytes and one.own_needs & Needs.QUERIES for one in self.family)

    @property
    def needs(self) -> Needs:
        return Needs.NOTHING if self.press is None else self.method.needs

    @property
    def layerwise(self) -> bool:
        """Whether the press is done with each layer before the next is read."""
        return not self.needs & (Needs.CONTEXT | Needs.NEW_POSITIONS)

    @property
    def chunkable(self) -> bool:
        return self.press is None or not self.needs & (Needs.LAYERS | Needs.CONTEXT) or self.method.chunkable

    def final_budget(self, n_tokens: int) -> int | None:
        """The entries per head that so many tokens are to end with, if it says."""
        return self.budget if self.budget is not None or self.ratio is None else n_kept(n_tokens, self.ratio)

    def in_windows(self, windows: Sequence[int | None]) -> CompressionConfig:
        """With the mean budget of layers that have these sliding windows. In a window, a ratio is of the window."""
        if self.budget is None or self.press is None or not any(windows):
            return self
        ratio = self.method.target_ratio
        budgets = [min(self.budget, n_kept(window - 1, ratio)) if window else self.budget for window in windows]
        return replace(self, budget=sum(budgets) // len(budgets))

    def at(self, length: float) -> Any:
        """The `method` for heads of this mean length."""
        return self.method if self.budget is None else at_ratio(self.press, ratio_for(length, self.budget))

    def remembered(self) -> CompressionConfig:
        """As a context keeps it. The entries have their own bits or codec."""
        own = replace(self, press=snapshot(self.press), bits=None, codec=None, reserved=0)
        return CompressionConfig(own.press) if self.ratio is None else own

    @property
    def description(self) -> Any:
        """See `StoredPress`. It is equal for presses that differ only in their ratio."""
        if isinstance(self.press, StoredPress):
            return self.press.description
        try:
            return describe(self.press if self.ratio is None else self.method.with_ratio(0.0), exact=True)
        except ValueError:
            return type(self.press).__name__

    def as_json(self) -> dict[str, Any]:
        sizes = {"ratio": self.ratio and float(self.ratio), "budget": self.budget}
        return {"press": self.description, **sizes, "max_cache_bytes": self.max_cache_bytes, "chosen": self.chosen}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> CompressionConfig:
        press = stored.get("press") and StoredPress(stored["press"], stored.get("ratio"))
        return cls(press, stored.get("budget"), stored.get("max_cache_bytes"), chosen=tuple(stored.get("chosen", ())))


Variant = CompressionConfig
"""Its public name: one of the ways of `pipe.compress_many`."""
