"""From a size in bytes to the budget or the bits that reach it, so that methods can be compared at equal bytes."""

import copy
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from kvpress_like.compress.ceiling import Ceiling
from kvpress_like.engine.engine import Engine
from kvpress_like.kv.config import CompressionConfig
from kvpress_like.kv.encoded import encode
from kvpress_like.kv.entries import Entries
from kvpress_like.model.layers.rope import Rope

WIDTHS = (None, (16, 16), (8, 8), (8, 6), (6, 6), (6, 4), (5, 4), (4, 4), (4, 3), (3, 3), (3, 2), (2, 2))
"""Quantization alone takes the first of these that fits, or else the last. Keys need more bits than values."""
LONGEST_TRIAL = 512  # entries a head that a codec is tried on, to learn its bytes


@dataclass(frozen=True)
class Size:
    """One of the two is given."""

    max_cache_bytes: int | None = None
    """A ceiling on all that a row holds."""
    size_share: float | None = None
    """The context's share of its full cache. In a chat it is a ceiling: that share of the whole chat's full cache."""

    def in_bytes(self, engine: Engine, n_tokens: int) -> int:
        full = Ceiling(engine.runner, CompressionConfig()).unpressed_bytes(n_tokens, 0)
        return self.max_cache_bytes or max(1, int(full * (self.size_share or 1)))


def _ceiling(engine: Engine, variant: CompressionConfig, n_bytes: int) -> Ceiling:
    ceiling = engine.compressor(replace(variant, max_cache_bytes=n_bytes)).ceiling
    assert ceiling is not None
    return ceiling


def at_size(
    engine: Engine, variant: CompressionConfig, n_bytes: int, n_tokens: int, n_tail: int = 0
) -> CompressionConfig:
    """The variant for a context of so many tokens. Beside a tail, it keeps to the size as a ceiling."""
    if variant.codec is not None:
        return _encoded_at_size(engine, variant, n_bytes, n_tokens)
    if variant.press is None:
        widths = (Ceiling(engine.runner, CompressionConfig(bits=bits)) for bits in WIDTHS)
        fitting = (one.config for one in widths if one.unpressed_bytes(n_tokens, n_tail) <= n_bytes)
        return next(fitting, CompressionConfig(bits=WIDTHS[-1]))
    if n_tail:
        return replace(variant, max_cache_bytes=n_bytes)
    # Unlike a ceiling, a budget suits every press, and lets a long context be read once for all of them.
    return replace(variant, budget=_ceiling(engine, variant, n_bytes).budget(n_tokens))


def with_field(part: Any, **fields: Any) -> Any:
    """A copy of a codec or a selector."""
    vars(part := copy.copy(part)).update(fields)
    return part


def _encoded_at_size(engine: Engine, variant: CompressionConfig, n_bytes: int, n_tokens: int) -> CompressionConfig:
    """A codec alone reaches a size by its `compression_ratio`, if it has one. A press keeps as many entries as fit."""
    runner, codec, plain = engine.runner, variant.codec, Ceiling(engine.runner, replace(variant, codec=None))
    if variant.press is None:
        ratio = max(0.0, 1 - n_bytes / max(1, plain.unpressed_bytes(n_tokens, 0)))
        return replace(variant, codec=with_field(codec, compression_ratio=ratio)) if _has_ratio(codec) else variant
    bookkeeping = plain.head_bytes(n_tokens) - sum(
        spec.n_heads * (spec.key_size + spec.value_size) * spec.dtype.itemsize
        for spec in (runner.specs[i] for i in runner.pressed)
    )

    @cache
    def code_bytes(count: int) -> float:
        if _has_ratio(codec):
            return (1 - codec.compression_ratio) * count * runner.token_bytes
        if count > LONGEST_TRIAL:
            slope = (code_bytes(LONGEST_TRIAL) - code_bytes(LONGEST_TRIAL // 2)) / (LONGEST_TRIAL // 2)
            return code_bytes(LONGEST_TRIAL) + slope * (count - LONGEST_TRIAL)
        generator, layers = torch.Generator().manual_seed(0), {}
        for spec in (runner.specs[i] for i in runner.holding):
            sizes, length = (spec.key_size, spec.value_size), min(count, (spec.window or count + 1) - 1)
            keys, values = (torch.randn(spec.n_heads, length, size, generator=generator) for size in sizes)
            layers[spec.index] = Entries.whole(keys, values, count).to(spec.device, spec.dtype)
        return sum(entries.nbytes for entries in encode(codec, layers, dict.fromkeys(layers, Rope())).values())

    room, counts = float(n_bytes - runner.state_bytes), range(1, n_tokens + 1)
    return replace(variant, budget=max(1, bisect_right(counts, room, key=lambda n: code_bytes(n) + n * bookkeeping)))


def _has_ratio(codec: Any) -> bool:
    return "compression_ratio" in vars(codec)


def with_room(engine: Engine, variant: CompressionConfig, n_tokens: int) -> CompressionConfig:
    """Under a ceiling, the context leaves room for the question and the answer."""
    if not isinstance(variant.max_cache_bytes, int):
        return variant
    return replace(variant, max_cache_bytes=_ceiling(engine, variant, variant.max_cache_bytes).beside_tail(n_tokens))
