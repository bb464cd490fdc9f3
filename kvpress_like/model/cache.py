"""A Transformers `Cache`: finding, copying and weighing it."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import Cache

from ..internals.pytorch import plain_parts
from ..internals.transformers import STORED_TENSORS
from .shadow import unwrapped


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a call's keywords or a model's outputs: `past_key_values`, `cache` or `layer_past`."""
    return next((value for value in values.values() if isinstance(value, Cache)), None)


def cache_keyword(model: Any) -> str:
    """The keyword by which the model takes a `Cache`."""
    names = inspect.signature(type(unwrapped(model)).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def fork(value: Any) -> Any:
    """A cache, or a part of one, that can grow while the original stays as it is."""
    if isinstance(value, Tensor):
        return value.clone()  # recurrent states are written in place
    if type(value) is list:
        return [fork(item) for item in value]
    if type(value) is dict:
        return {name: item if name in STORED_TENSORS else fork(item) for name, item in value.items()}
    if _is_holder(value):
        value = copy.copy(value)
        vars(value).update(fork(vars(value)))
    return value


def nbytes(holder: Any) -> int:
    """The memory of all the tensors that a cache, or a part of one, holds."""
    storages = (tensor.untyped_storage() for tensor in _tensors(holder) if tensor.dim())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from plain_parts(value).values()
    elif _is_holder(value) or dataclasses.is_dataclass(type(value)):
        value = vars(value)
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_holder(value: Any) -> bool:
    return hasattr(value, "reorder_cache") and not isinstance(value, type)
