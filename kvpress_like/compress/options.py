"""What a compression is asked to do, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..kv.codec import Codec
from ..kv.config import CompressionConfig
from ..prefill import Progress, no_progress
from ..support.checks import check_int, check_type
from .method import Method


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

    @property
    def tell(self) -> Progress:
        return no_progress if self.progress is None else self.progress


def check_config(config: CompressionConfig, options: PrefillOptions) -> None:
    """Refuse arguments that make no sense together, whatever the model and the text."""
    press, name = config.method, type(config.press).__name__
    if press is not None:
        check_type("press", press, Method, "a press such as SnapKVPress(0.5), or None")
        press.validate_all()
    if config.codec is not None:
        check_type("codec", config.codec, Codec, "a codec such as KIVICodec(), or None")
        config.codec.validate()
        if config.bits is not None or options.cache is not None:
            raise ValueError(f"give {'cache' if config.bits is None else 'bits'} or codec, not both")
        if config.max_cache_bytes is not None:
            raise ValueError(
                "a codec's bytes are known only once it has run: give a ratio or a budget, not max_cache_bytes"
            )
    sizes = {"budget": config.budget, "max_cache_bytes": config.max_cache_bytes}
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
        if not config.chunkable:
            raise ValueError(f"{name} needs the whole context at once: leave out prefill_chunk_size")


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
