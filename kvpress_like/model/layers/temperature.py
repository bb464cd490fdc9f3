"""Llama 4 scales each query by its position, which it takes from the length of its cache. The engine gives it none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import cache_keyword
from .probe import LayerSpec


def reads_cache_length(config: Any) -> bool:
    return bool(getattr(config, "attn_temperature_tuning", False))


@dataclass
class _Lengths:
    """Stands in for a cache, and stores nothing. The block adds its length to each token's place in the call."""

    lengths: Tensor

    def get_seq_length(self, layer_idx: int) -> Tensor:
        return self.lengths

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def follow_positions(shadow: Any, specs: Sequence[LayerSpec]) -> None:
    """Make such a shadow scale each query by its `position_ids`, whichever sequence it belongs to."""
    for spec in specs if reads_cache_length(shadow.config.get_text_config()) else ():
        layer = shadow.get_submodule(spec.name.rpartition(".")[0])
        layer.register_forward_pre_hook(partial(_give_lengths, cache_keyword(layer), spec.device), with_kwargs=True)


def _give_lengths(keyword: str, device: torch.device, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    [positions] = kwargs["position_ids"].to(device)
    return args, kwargs | {keyword: _Lengths(positions - torch.arange(len(positions), device=device))}
