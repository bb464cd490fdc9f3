"""Everything that differs between the supported releases of Transformers."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a call's keywords or a model's outputs: `past_key_values`, `cache` or `layer_past`."""
    return next((value for value in values.values() if isinstance(value, Cache)), None)


@functools.cache
def cache_keyword(kind: Any) -> str | None:
    """The keyword by which this class of model takes a `Cache`."""
    names = inspect.signature(kind.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in names), None)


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
