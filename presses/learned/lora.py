"""A LoRA adapter in PEFT's format, applied without touching the model that it adapts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kvpress_like.model.shadow import unwrapped

from .artefact import Artefact

# Variants whose saved tensors look like plain LoRA's, and mean something else.
UNSUPPORTED = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters")
WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")


@dataclass(frozen=True, eq=False)
class Update:
    """Adds scale · up · down to a linear module, as its forward hook."""

    down: Tensor
    up: Tensor
    scale: float

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        change = args[0].to(output.device).float() @ self.down.to(output.device).T @ self.up.to(output.device).T
        return (output + change * self.scale).to(output.dtype)


def read_updates(adapter: Artefact) -> dict[str, Update]:
    """By the module's name. The settings are those of adapter_config.json."""
    config, updates = adapter.settings, {}
    if config.get("peft_type", "LORA") != "LORA" or any(config.get(name) for name in UNSUPPORTED):
        raise ValueError("its adapter is not a plain LoRA")
    for key in adapter.tensors:
        if (match := WEIGHT.fullmatch(key)) is None:
            raise ValueError(f"its adapter is not a plain LoRA: it holds {key}")
        name, stem = match[1], key.rpartition(".lora_")[0]
        down = adapter.tensor(f"{stem}.lora_A.weight", None, None)
        up = adapter.tensor(f"{stem}.lora_B.weight", None, len(down))
        own = (
            a for ending, a in (config.get("alpha_pattern") or {}).items() if re.fullmatch(rf"(.*\.)?({ending})", name)
        )
        alpha = next(own, config.get("lora_alpha", 8))
        rank = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        updates[name] = Update(down.float(), up.float(), alpha / rank)
    return updates


def targets(model: Any, updates: Mapping[str, Update]) -> dict[nn.Module, Update]:
    """The model's modules that the updates belong to."""

    modules, found = dict(unwrapped(model).named_modules()), {}
    for name, update in updates.items():
        if (module := modules.get(name)) is None:
            raise ValueError(f"its adapter changes {name}, which the model does not have")
        sizes = update.down.shape[1], len(update.up)
        ours = getattr(module, "in_features", sizes[0]), getattr(module, "out_features", sizes[1])
        if sizes != ours:
            raise ValueError(f"its adapter takes {name} to have the sizes {sizes}, and the model's are {ours}")
        found[module] = update
    return found
