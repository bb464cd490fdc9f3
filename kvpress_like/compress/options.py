"""What a compression is asked to do, and what it cost."""

import copy
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..kv.bits import parse_bits
from ..kv.recipe import Recipe
from ..prefill import Progress, no_progress
from ..press import BasePress, Needs
from ..ratio import n_kept, ratio_for
from ..support.checks import check_int, check_size, check_type
from ..support.namesakes import ours


@dataclass(frozen=True)
class Variant:
    """One way to compress a context."""

    press: BasePress | None = None
    """None keeps everything."""
    budget: int | None = None
    """How many entries to keep per head, on average. It replaces the press's ratio."""
    max_cache_bytes: int | str | None = None
    """The most that the context may hold, such as `"20MB"`. It replaces the press's ratio too."""
    bits: Any = None
    """The width in which entries are stored: 2 to 8 or 16, or a pair for keys and values. None is the model's dtype."""
    chosen: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    """Filled in by the pipeline: which of "press" and "bits" the user has left to it."""

    def __post_init__(self) -> None:
        vars(self)["bits"] = parse_bits(self.bits)
        if self.max_cache_bytes is not None:
            vars(self)["max_cache_bytes"] = check_size("max_cache_bytes", self.max_cache_bytes)

    @property
    def family(self) -> list[BasePress]:
        """The press and all those inside it."""
        return [] if self.press is None else list(map(ours, ours(self.press).family()))

    @property
    def recipe(self) -> Recipe:
        assert not isinstance(self.max_cache_bytes, str)
        press = snapshot(self.press)
        ratio = ours(press).target_ratio if press is not None and ours(press).has_ratio else None
        if not isinstance(ratio, numbers.Real):
            return Recipe(press)
        return Recipe(ours(press).with_ratio(0.0), float(ratio), self.budget, self.max_cache_bytes, chosen=self.chosen)

    @property
    def takes_notes(self) -> bool:
        """Whether the press marks each entry from its token's hidden state, and so must see every token once."""
        return any(one.entry_bytes and one.own_needs & Needs.QUERIES for one in self.family)

    @property
    def needs(self) -> Needs:
        return Needs.NOTHING if self.press is None else ours(self.press).needs

    @property
    def layerwise(self) -> bool:
        """Whether the press is done with each layer before the next is read."""
        return not self.needs & (Needs.CONTEXT | Needs.NEW_POSITIONS)

    @property
    def chunkable(self) -> bool:
        return self.press is None or not self.needs & (Needs.LAYERS | Needs.CONTEXT) or ours(self.press).chunkable

    def in_windows(self, windows: Sequence[int | None]) -> "Variant":
        """With the mean budget of layers that have these sliding windows. In a window, a ratio is of the window."""
        if self.budget is None or self.press is None or not any(windows):
            return self
        ratio = ours(self.press).target_ratio
        budgets = [min(self.budget, n_kept(window - 1, ratio)) if window else self.budget for window in windows]
        return replace(self, budget=sum(budgets) // len(budgets))

    def at(self, length: float) -> BasePress:
        """The press for heads of this mean length."""
        assert self.press is not None
        return self.press if self.budget is None else ours(self.press).with_ratio(ratio_for(length, self.budget))


def final_budget(variant: Variant, n_tokens: int) -> int | None:
    """The entries per head that the variant is to end with, if it says."""
    if variant.budget is not None or variant.press is None or not ours(variant.press).has_ratio:
        return variant.budget
    return n_kept(n_tokens, ours(variant.press).target_ratio)


@dataclass(frozen=True)
class PrefillOptions:
    """How a context is read, whatever the press."""

    chunk_size: int | None = None
    seed: int | None = None
    cache: Any = None
    """A Transformers `Cache` to fill."""
    progress: Progress | None = None
    rope_length: int = 0
    """The least RoPE length to read it with."""
    room: int = 0
    """The tokens that are to fit after it, within the budget or the ceiling."""
    n_pinned: int = 0
    """How many of the first tokens stay whole where they fit."""

    @property
    def tell(self) -> Progress:
        return no_progress if self.progress is None else self.progress


def check_variant(variant: Variant, options: PrefillOptions) -> None:
    """Refuse arguments that make no sense together, whatever the model and the text."""
    press, name = ours(variant.press), type(variant.press).__name__
    if press is not None:
        check_type("press", press, BasePress, "a press such as SnapKVPress(0.5), or None")
        press.validate_all()
    sizes = {"budget": variant.budget, "max_cache_bytes": variant.max_cache_bytes}
    if None not in sizes.values():
        raise ValueError("give budget or max_cache_bytes, not both")
    for option, size in sizes.items():
        if size is None:
            continue
        check_int(option, size, 1)
        if press is None:
            raise ValueError(f"{option} needs a press to choose the entries, such as press=SnapKVPress()")
        if option == "max_cache_bytes" and not (press.has_ratio and press.chunkable):
            why = "needs the whole context at once" if press.has_ratio else "has no compression_ratio to set"
            raise ValueError(f"{name} {why}, so it cannot keep to max_cache_bytes: use a press such as SnapKVPress()")
        press.with_ratio(0.0)
        if ratio := press.target_ratio:
            raise ValueError(f"give {option} ({size}) or the press's compression_ratio ({ratio}), not both")
    if options.chunk_size is not None:
        check_int("prefill_chunk_size", options.chunk_size, 1)
        if not variant.chunkable:
            raise ValueError(f"{name} needs the whole context at once: leave out prefill_chunk_size")


@dataclass
class Timing:
    """Seconds spent on one variant of a context."""

    prefill: float = 0.0
    """The model's own pass, which the variants of a whole-context prefill share."""
    scoring: float = 0.0
    """Scoring, which the ratios of one press share. It is counted in full for each."""
    selection: float = 0.0
    """The rest, this variant's alone."""

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.prefill + other.prefill, self.scoring + other.scoring, self.selection + other.selection)


def snapshot(value: Any, with_state: bool = False) -> Any:
    """A copy of a press that reassigning its arguments does not reach; `with_state`, nor does filling its dicts."""
    if isinstance(value, BasePress):
        value = copy.copy(value)
        vars(value).update({name: snapshot(item, with_state) for name, item in vars(value).items()})
    elif isinstance(value, list) or (with_state and isinstance(value, dict)):
        value = copy.copy(value)
        for key in range(len(value)) if isinstance(value, list) else value:
            value[key] = snapshot(value[key], with_state)
    return value
