"""What a compression is asked to do, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..model.runner import Runner
from ..prefill import Progress, no_progress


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
    old_results: Sequence[str] = ()
    """Results of tools in the chat's earlier turns, which a compaction takes from first."""

    def for_prompt(self, runner: Runner, length: int) -> "PrefillOptions":
        """Longrope chooses its frequencies by the `length` of the whole prompt, question included."""
        switch = runner.rope_lengths.long_above
        return self if switch is None or length <= switch else replace(self, rope_length=switch + 1)

    @property
    def tell(self) -> Progress:
        return no_progress if self.progress is None else self.progress


@dataclass
class Timing:
    """Seconds spent on one config of a context."""

    prefill: float = 0.0
    """The model's own pass, which the configs of a whole-context prefill share."""
    scoring: float = 0.0
    """Scoring, which the ratios of one press share. It is counted in full for each."""
    selection: float = 0.0
    """The rest, this config's alone."""

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.prefill + other.prefill, self.scoring + other.scoring, self.selection + other.selection)
