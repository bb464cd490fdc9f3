"""Refusing a context length that the model cannot read, before any sample is made for it."""

from collections.abc import Sequence
from typing import Any

from kvpress_like.model.layers.rope import position_limit
from kvpress_like.press import Needs

from .config import EvalConfig
from .sources import DEFAULT_LENGTH, OFFLINE, TEXT, benchmark_of
from .variants import Entry


def longest_context(config: EvalConfig, entries: Sequence[Entry]) -> int:
    """The positions that the run's settings ask for; 0 where only the data can tell."""
    if config.prefill_chunk_size and any(entry.variant.needs & Needs.NEW_POSITIONS for entry in entries):
        return 0  # Such a press reads past the model's positions.
    if config.dataset == "ruler":
        return 0  # Its lengths name folders, and were counted with another tokenizer.
    sized = benchmark_of(config, check=False) in (*OFFLINE, TEXT)
    longest = max(config.context_lengths, default=DEFAULT_LENGTH if sized else 0)
    return min(longest, config.max_context_length or longest)


def check_length(length: int, model_config: Any) -> None:
    limit = None if model_config is None else position_limit(model_config.get_text_config())
    if limit is not None and length > limit:
        raise ValueError(
            f"A context length of {length} tokens is beyond the model's {limit} positions: "
            "lower --context-length, or truncate with --max-context-length."
        )
