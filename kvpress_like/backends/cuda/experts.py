"""Mixtures of experts in a CUDA graph, by whichever of Transformers' ways does not wait for the card."""

from typing import Any

from torch import nn

from ...internals.transformers import experts_name, set_experts_name
from ...model.cards import has_grouped_products

COPIED_BYTES = 2**30  # of one layer's experts in a call. A graph keeps them allocated
USUAL_CHOSEN = 8  # experts for a token, where the config has another name for it


def batch_experts(shadow: nn.Module) -> None:
    """Give a shadow `batched_mm`, which `generate` also decodes with, in place of products that would wait."""
    for experts in _waiting(shadow):
        set_experts_name(experts.config, "batched_mm")


def most_batched_tokens(model: nn.Module) -> int | None:
    """`batched_mm` copies each token's experts, so it suits only short calls. None if the model has no need of it."""
    copied = [
        sum(weight.nbytes for weight in experts.parameters(recurse=False))
        // experts.num_experts
        * (getattr(experts.config, "num_experts_per_tok", None) or USUAL_CHOSEN)
        for experts in _waiting(model)
    ]
    return max(1, COPIED_BYTES // max(copied)) if copied else None


def _waiting(model: nn.Module) -> list[Any]:
    grouped = (module for module in model.modules() if experts_name(module) in ("grouped_mm", "auto"))
    weights = ((module, next(module.parameters(recurse=False), None)) for module in grouped)
    return [module for module, one in weights if one is not None and not has_grouped_products(one.device, one.dtype)]
