"""Latent attention, as in DeepSeek-V2 and V3: a block makes all heads' keys and values from one latent a token.

Such a layer is stored as one head, whose keys are the RoPE keys [N, ρ] and whose values are the latents [N, r]. There
are two ways to attend to it. Many queries *expand* the latents, as the model does. A few *absorb* the expansion: they
are moved into the latents' space, where they have ρ + r channels, and their output is moved back.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...internals.pytorch import global_hooks, hooks_of
from ...kv.entries import Entries
from ..attention import Call, current_pass

ABSORBED_TOKENS = 128  # about here, in DeepSeek's sizes, both ways take the same arithmetic
TOLERANCE = 0.1  # quantised weights round this far, and a block that is built otherwise is off by about 1


def watch_latents(block: Any) -> None:
    """Make a shadow block's RoPE keys and latents reach `Call.latents`."""

    def expand_kv(latents: Tensor, rope_keys: Tensor) -> Any:
        current_pass().latents = rope_keys[0], latents[0]
        return type(block).expand_kv(block, latents, rope_keys)

    vars(block)["expand_kv"] = expand_kv


def has_latents(module: nn.Module) -> bool:
    return hasattr(type(module), "expand_kv") and hasattr(module, "kv_b_proj")


def is_hooked(block: Any) -> bool:
    """Absorbed queries would go round a user's hook on the expansion, or a replacement for it."""
    parts = list(block.kv_b_proj.modules())
    forwards = (vars(part)["forward"] for part in parts if "forward" in vars(part))
    # accelerate's only move tensors between devices.
    replaced = any("accelerate." not in str(getattr(getattr(one, "func", None), "__module__", "")) for one in forwards)
    return replaced or "expand_kv" in vars(block) or bool(global_hooks()) or any(map(hooks_of, parts))


class Expansion:
    """One block's linear map from latents to the keys and values of its H heads."""

    def __init__(self, block: Any, n_heads: int, key_size: int, sizes: tuple[int, int]) -> None:
        """`sizes` are ρ and r. An expanded key has `key_size` channels, of which the RoPE key is the last ρ."""
        self.block, self.n_heads, (self.rope_size, self.rank) = block, n_heads, sizes
        self.own_size = key_size - self.rope_size
        self._matrices: tuple[Tensor, Tensor] | None = None

    def expand(self, rope_keys: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        """[N, ρ] and [N, r] give keys [H, N, d] and values [H, N, dv], by the model's own code."""
        count = len(latents)
        if not count:  # which that code cannot reshape
            rope_keys, latents = rope_keys.new_zeros(1, self.rope_size), latents.new_zeros(1, self.rank)
        keys, values = type(self.block).expand_kv(self.block, latents[None, None], rope_keys[None, None])
        return keys[0, :, :count], values[0, :, :count]

    def entries(self, held: Entries) -> Entries:
        """Latent entries as those of H heads."""
        keys, values = (part.flatten(0, 1) for part in self.expand(held.keys, held.values))
        notes = replace(held, keys=keys[:0], values=values[:0])
        notes = notes.map(lambda part: part.repeat(self.n_heads, *[1] * (part.dim() - 1)))
        return replace(notes, keys=keys, values=values, lengths=held.lengths * self.n_heads)

    def absorbed(self, queries: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """Queries [H, 1, T, d] give [H, 1, T, dv]. `attend` takes [1, H, T, ρ + r] to [1, H, T, r]."""
        to_keys, to_values = self.matrices(queries)
        own, turned = queries[:, 0].split([self.own_size, self.rope_size], -1)
        output = attend(torch.cat([turned, own @ to_keys], -1)[None])
        return (output[0] @ to_values.mT)[:, None]

    def matrices(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The map to the keys' own channels, [H, d − ρ, r], and to the values, [H, dv, r], in the dtype of `like`."""
        linear = self.block.kv_b_proj
        if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and not linear.weight.is_meta:
            weight = linear.weight.detach().to(like.dtype).unflatten(0, (self.n_heads, -1))
            return weight[:, : self.own_size], weight[:, self.own_size :]
        if (found := self._matrices) is None:
            # Quantised, adapted or offloaded weights show themselves only through the module's output.
            basis = torch.eye(self.rank, dtype=like.dtype, device=like.device)
            keys, values = self.expand(basis.new_zeros(self.rank, self.rope_size), basis)
            found = keys[..., : self.own_size].mT.detach().clone(), values.mT.detach().clone()
            if not any(weight.is_meta for weight in linear.parameters()):  # those are offloaded to save the memory
                self._matrices = found
        return found[0].to(like.dtype), found[1].to(like.dtype)


def latent_sizes(call: Call) -> tuple[int, int] | None:
    """ρ and r, if this call of one token attends to just what `Expansion` makes of its latent."""
    if call.latents is None:
        return None
    (queries, keys, values), (rope_key, latent) = call.tensors(), call.latents
    sizes = rope_key.shape[-1], latent.shape[-1]
    if len(latent) > 1 or queries.shape[1] > 1 or not 0 < sizes[0] < keys.shape[-1]:
        return None
    expansion = Expansion(call.module, len(keys), keys.shape[-1], sizes)
    to_keys, to_values = expansion.matrices(latent)
    found = torch.cat([latent @ to_keys.mT, rope_key.expand(len(keys), -1, -1), latent @ to_values.mT], -1).float()
    expected = torch.cat([keys, values], -1).float()
    biased = any(part.any() for part in expansion.expand(torch.zeros_like(rope_key[0]), torch.zeros_like(latent[0])))
    same = found.shape == expected.shape and (found - expected).norm() <= TOLERANCE * expected.norm()
    return sizes if same and not biased else None
