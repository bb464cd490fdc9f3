"""Everything that differs between the supported releases of Transformers."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache

from .shadow import unwrapped


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a call's keywords or a model's outputs: `past_key_values`, `cache` or `layer_past`."""
    return next((value for value in values.values() if isinstance(value, Cache)), None)


def cache_keyword(model: Any) -> str:
    """The keyword by which the model takes a `Cache`."""
    return _cache_keyword(type(unwrapped(model)))  # type: ignore[arg-type]


@functools.cache
def _cache_keyword(kind: Any) -> str:
    names = inspect.signature(kind.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def empty_layer(layer: Any) -> None:
    """Drop a cache layer's keys and values. Older releases' `reset` zeroes them in place, and keeps their length."""
    layer.keys = layer.values = None
    layer.is_initialized = False
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = 0
    if is_quantized(layer):
        layer._quantized_keys = layer._quantized_values = layer._pending_beam_idx = None


def is_quantized(layer: Any) -> bool:
    return hasattr(layer, "_dequantize")


def dequantized(layer: Any) -> tuple[Tensor, Tensor]:
    """The quantised part of a layer's keys and values. Newer releases put off reordering it for beams."""
    keys, values = layer._dequantize(layer._quantized_keys), layer._dequantize(layer._quantized_values)
    return layer._apply_pending_reorder(keys, values) if hasattr(layer, "_apply_pending_reorder") else (keys, values)
