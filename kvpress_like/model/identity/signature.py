"""Noticing that a model has changed since its parity check and the making of its shadows."""

import sys
import types
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...internals.pytorch import global_hooks, hooks_of, write_count
from .checksums import glimpse

MODULE_STATE = frozenset(vars(nn.Module()))  # what every module has: its tables of weights, children and hooks


class Signature(NamedTuple):
    structure: list[Any]
    """Modules, their code and their settings. After a change the parity check runs again."""
    contents: list[Any]
    """Tensors and hooks. After a change, new shadows do."""
    values: list[str]
    """A glimpse of the weights, for a write that PyTorch does not count."""


def _mark(contents: list[Any], seen: set[int], value: Any) -> Any:
    """A setting, in a form to compare. Tensors go to `contents`."""
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor):
        contents.append(None if value.is_meta else (id(value), value.data_ptr(), value.stride(), write_count(value)))
    elif isinstance(value, PreTrainedConfig) and id(value) not in seen:
        seen.add(id(value))
        return id(value), _mark(contents, seen, vars(value))
    elif isinstance(value, dict):
        return {key: _mark(contents, seen, item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [_mark(contents, seen, item) for item in value]
    return None if isinstance(value, Tensor) else id(getattr(value, "__func__", value))


def signature(model: nn.Module) -> Signature:
    structure: list[Any] = [model.device, model.dtype, *map(id, global_hooks())]
    contents: list[Any] = []
    seen: set[int] = set()
    mark = partial(_mark, contents, seen)
    kinds: dict[type, None] = {}
    for module in model.modules():
        own = {name: v for name, v in vars(module).items() if name not in MODULE_STATE and not isinstance(v, nn.Module)}
        structure.append((id(module), type(module), mark(own)))
        contents += map(id, hooks_of(module))
        kinds[type(module)] = None
    mark(tensors := [*(weights := list(model.parameters())), *model.buffers()])
    structure += ((weight.shape, weight.dtype) for weight in weights)
    # Libraries of faster kernels replace a class's forward, or a function of the model's file.
    files = (sys.modules.get(name) for name in dict.fromkeys(kind.__module__ for kind in kinds) if "modeling" in name)
    functions = (one for file in files if file for one in vars(file).values() if isinstance(one, types.FunctionType))
    structure += [*(kind.forward for kind in kinds), *functions]  # type: ignore[attr-defined]
    return Signature(structure, contents, glimpse(tensors))
