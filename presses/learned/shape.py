"""The sizes of a model that its artefacts must match."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvpress_like.model.layers.probe import holders_of, probe_layers


@dataclass(frozen=True)
class Shape:
    n_layers: int
    """All of them, sliding and recurrent ones too."""
    pressed: tuple[int, ...]
    """The numbers of the layers that are pressed."""
    n_heads: int
    group: int
    key_size: int
    hidden_size: int
    amplitude: float
    """The factor by which RoPE lengthens a query, which is not 1 under YaRN and longrope."""
    dtype: torch.dtype
    devices: Mapping[int, torch.device]

    @classmethod
    def of(cls, model: Any, device: torch.device) -> Shape:
        """From a run of one token, since configs name these sizes in many ways."""
        specs = probe_layers(model, device)
        pressed = [specs[i] for i in sorted(set(holders_of(specs))) if specs[i].window is None]
        sizes = {(spec.n_heads, spec.group, spec.key_size) for spec in pressed or specs}
        if len(sizes) != 1:
            reason = "its attention layers differ in size" if sizes else "it does not show its queries and keys"
            raise ValueError(f"learned presses cannot run on {type(model).__name__}: {reason}")
        config = model.config.get_text_config()
        n_layers = max(config.num_hidden_layers, *(spec.index + 1 for spec in specs))
        numbers, devices = tuple(spec.index for spec in pressed), {spec.index: spec.device for spec in specs}
        rotary = next((model.get_submodule(spec.rope.module) for spec in pressed if spec.rope.module), None)
        amplitude = float(getattr(rotary, "attention_scaling", 1.0))
        return cls(n_layers, numbers, *sizes.pop(), config.hidden_size, amplitude, model.dtype, devices)

    def device(self, layer: int | None = None) -> torch.device:
        """Where a layer runs; by default, the first."""
        first = next(iter(self.devices.values()))
        return first if layer is None else self.devices.get(layer, first)
