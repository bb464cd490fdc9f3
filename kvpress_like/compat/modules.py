"""The `module` argument of kvpress's protocol: making one for a `LayerInfo`, and a `LayerInfo` for one."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..internals.pytorch import replace_weights
from ..model.attention import Call
from ..model.blocks import Rotary, project, rotary_of
from ..model.layers.probe import SHIFT
from ..model.layers.rope import RopeLengths, find_layout
from ..model.runner import ORIGIN, LayerInfo
from ..model.shadow import shadow_of

SITE = "kvpress_like_site"


def module_of(site: LayerInfo) -> Any:
    """The user's attention block with kvpress's attributes. It is a copy, so what a press sets on it stays private."""
    block, rotary, widened = vars(site.module).get(ORIGIN) or (site.module, rotary_of(site.module), False)
    if widened:  # its weights must match the float32 tensors that come with it
        block = shadow_of(block)
        for part in block.modules():
            replace_weights(part, lambda weight: None if weight is None else nn.Parameter(weight.float(), False))
    module = object.__new__(type(block))
    state = vars(module)
    state.update(vars(block), masked_key_indices=None, **{SITE: site})
    if rotary is not None:
        state["rotary_emb"] = rotary if isinstance(rotary, Rotary) else Rotary(rotary, block)
        if site.rope.frequencies is not None:
            vars(state["rotary_emb"])["inv_freq"] = site.rope.frequencies
    state.setdefault("layer_idx", site.index)
    state.setdefault("num_key_value_groups", site.group)
    return module


def site_of(module: Any, length: int = 0) -> LayerInfo:
    """For a module from `module_of`, its site; for a plain model's, what it shows of itself at this context length."""
    if SITE in vars(module):
        return vars(module)[SITE]
    rotary, config = rotary_of(module), module.config
    holder = nn.ModuleDict({} if rotary is None else {"rotary": rotary.rotary})
    vars(holder)["config"] = config
    call = _lone_token(module, rotary)
    n_heads, group = call.tensors()[0].shape[:2]
    layout = find_layout(holder, call.query[0, :, :1], call.query[0, :, 1:], SHIFT)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    pressed = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
    rank = sum(i < module.layer_idx for i in pressed)
    params = replace(call.params(), sinks=getattr(module, "sinks", None))
    rope = layout.bind(holder, RopeLengths.of(config).at(length))
    return LayerInfo(module.layer_idx, rank, len(pressed), module, n_heads, group, params, rope)


@torch.no_grad()
def _lone_token(module: Any, rotary: Rotary | None) -> Call:
    """The block's attention call for one and the same token at positions 0 and `SHIFT`."""
    weight = next(weight for weight in module.parameters() if weight.is_floating_point())
    hidden = torch.arange(module.config.hidden_size, device="cpu" if weight.is_meta else weight.device).cos()
    hidden = hidden.to(weight.dtype).expand(1, 2, -1)
    places = torch.tensor([[0, SHIFT]], device=hidden.device)
    return project(module, hidden, None if rotary is None else rotary(hidden, places))
