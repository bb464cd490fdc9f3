"""RoPE as a layer really applies it, and the types whose frequencies follow the sequence's length."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import current_pass
from ..shadow import follows_length, shadow_of


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i, channels `first[i]` and `second[i]`, turns by `frequencies[i]` a position. Other channels stay."""

    frequencies: Tensor | None = None
    """None on a layer without RoPE."""
    first: slice | None = None
    second: slice | None = None
    known: bool = True

    def rotate(self, states: Tensor, shift: Tensor) -> Tensor:
        """Move states [..., T, d] by `shift` [..., T] positions."""
        angles = self._angles(shift)
        return states if angles is None else self._turn(states, angles.cos(), angles.sin())

    def mean_rotation(self, states: Tensor, places: Tensor) -> Tensor:
        """The mean, over `places` [P], of states [..., d] rotated to each."""
        angles = self._angles(places)
        return states if angles is None else self._turn(states, angles.cos().mean(0), angles.sin().mean(0))

    def _angles(self, shift: Tensor) -> Tensor | None:
        if not self.known:
            raise ValueError("this press has to undo RoPE, and the way this model rotates its keys is not recognised")
        return (
            None if self.frequencies is None else shift[..., None].float() * self.frequencies.to(shift.device).float()
        )

    def _turn(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b, turned = states[..., self.first], states[..., self.second], states.clone()
        turned[..., self.first], turned[..., self.second] = a * cos - b * sin, b * cos + a * sin
        return turned


@dataclass(frozen=True)
class RopeLayout:
    """Where a layer's frequencies live (a module and its buffer), and which channels they turn."""

    module: str | None = None
    buffer: str = ""
    first: slice | None = None
    second: slice | None = None
    known: bool = True

    def without(self, count: int) -> RopeLayout:
        """For keys that lack the first `count` channels, none of which turns."""
        first, second = (
            one and slice(one.start - count, one.stop - count, one.step) for one in (self.first, self.second)
        )
        return replace(self, first=first, second=second)

    def bind(self, model: nn.Module, rope_length: int) -> Rope:
        if self.module is None:
            return Rope(known=self.known)
        rotary = model.get_submodule(self.module)
        if follows_length(rotary):
            layer_type = self.buffer.removesuffix("inv_freq").rstrip("_")
            nothing = getattr(rotary, self.buffer).new_zeros(1, 0)
            rotary, _ = _at_length(rotary, rope_length, nothing, nothing.long(), *([layer_type] if layer_type else []))
        return Rope(getattr(rotary, self.buffer), self.first, self.second)


def find_layout(model: nn.Module, at_zero: Tensor, moved: Tensor, shift: int) -> RopeLayout:
    """The layout that best takes one token's keys [H, 1, d] at position 0 to its keys at position `shift`."""
    size = at_zero.shape[-1]
    rotaries = [(name, module) for name, module in model.named_modules() if _frequency_buffers(module)]
    layouts = [RopeLayout()]
    for name, module in rotaries:
        for buffer in _frequency_buffers(module):
            n = getattr(module, buffer).shape[-1]
            for at in {0, size - 2 * n} if 2 * n <= size else ():
                layouts.append(RopeLayout(name, buffer, slice(at, at + n), slice(at + n, at + 2 * n)))
                layouts.append(RopeLayout(name, buffer, slice(at, at + 2 * n, 2), slice(at + 1, at + 2 * n, 2)))
    steps = torch.tensor([shift], device=moved.device)
    errors = [float((one.bind(model, 0).rotate(at_zero.float(), steps) - moved).norm()) for one in layouts]
    if min(errors) <= 0.1 * float(moved.float().norm()):
        return layouts[errors.index(min(errors))]
    absolute = not rotaries and not any("rot" in name for name in vars(model.config))
    return RopeLayout(known=absolute)


@dataclass(frozen=True)
class RopeLengths:
    """Longrope and dynamic RoPE choose their frequencies by the largest position in a call.

    A sequence must not feel its batch mates, nor a chunk the way the text was cut, so we choose them ourselves. A *RoPE
    length* is the shortest length that has the wanted frequencies, or 0 for the model's base frequencies.
    """

    long_above: int | None = None
    dynamic_above: int | None = None

    @classmethod
    def of(cls, config: Any) -> RopeLengths:
        kinds = {one.get("rope_type"): one for one in rope_settings(config)}
        long_above = kinds["longrope"]["original_max_position_embeddings"] if "longrope" in kinds else None
        return cls(long_above, config.max_position_embeddings if "dynamic" in kinds else None)

    def __bool__(self) -> bool:
        return self.long_above is not None or self.dynamic_above is not None

    def at(self, length: int) -> int:
        if self.dynamic_above is not None and length > self.dynamic_above:
            return length
        return self.long_above + 1 if self.long_above is not None and length > self.long_above else 0


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The config's RoPE parameters: one set, or one for each layer type."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [one for one in settings.values() if isinstance(one, dict)] or [settings]


def position_limit(config: Any) -> int | None:
    """How many positions the model has, those that RoPE scaling adds included."""
    limit: Any = getattr(config, "max_position_embeddings", None)
    for rope in rope_settings(config) if limit else ():
        if rope.get("rope_type") == "dynamic":
            limit = max(limit, int(config.max_position_embeddings * rope["factor"]))
        elif rope.get("rope_type") == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            limit = max(limit, int(original * rope["factor"]))
    return limit


def follow_rope_lengths(shadow: nn.Module) -> None:
    """Make the shadow's rotary modules give each run of tokens the RoPE length that the pass names."""
    for module in shadow.modules():
        if _frequency_buffers(module) and follows_length(module):
            module.forward = _by_length(shadow_of(module))


def _by_length(rotary: nn.Module) -> Any:
    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        counts, rope_lengths = zip(*current_pass().rope_lengths, strict=True)
        runs = zip(rope_lengths, position_ids.split(counts, -1), strict=True)
        parts = [_at_length(rotary, rope_length, x, run, *args, **kwargs)[1] for rope_length, run in runs]
        if isinstance(parts[0], Tensor):  # complex, in place of (cos, sin)
            return torch.cat(parts, 1)
        return tuple(torch.cat(part, 1) for part in zip(*parts, strict=True))

    return forward


def _at_length(rotary: Any, rope_length: int, x: Tensor, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A private copy of the module, set to the RoPE length, and its (cos, sin) for the positions."""
    rotary = shadow_of(rotary)
    first = positions.new_zeros(*positions.shape[:-1], 1)
    rotary(x, first, *args, **kwargs)  # forgets any longer sequence
    rotary(x, first + max(0, rope_length - 1), *args, **kwargs)
    # Naming a fixed type stops the module from choosing again.
    kind = rotary.rope_type
    vars(rotary)["rope_type"] = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
    return rotary, rotary(x, positions, *args, **kwargs)


def _frequency_buffers(module: nn.Module) -> list[str]:
    return [
        name
        for name in dict(module.named_buffers(recurse=False, remove_duplicate=False))
        if name.endswith("inv_freq") and "original" not in name
    ]
