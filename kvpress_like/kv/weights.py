"""Checksums of all of a model's weights, and their comparison across dtypes. `model/identity/` takes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROUNDING = 2**-8 + 2**-10, 2**-23  # relative and absolute: from float32 to bfloat16 on one side, float16 on the other


class Checksum(NamedTuple):
    """Of one tensor."""

    dtype: str
    exact: str
    """Empty for a tensor that each device works out for itself, and so rounds in its own way."""
    rounded: str
    """Of its values in bfloat16, to which every dtype but float16 rounds alike."""
    sample: str
    """A few values from all over it: their bytes in float32, as hex."""

    def agrees(self, later: "Checksum") -> bool:
        """Whether `later` is of the same tensor, perhaps in another dtype, or cast to 16 bits and back."""
        if self.exact and self.exact == later.exact:
            return True
        ours, theirs = self.values(), later.values()
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, *ROUNDING, equal_nan=True):
            return False
        if not self.exact:
            return True
        if self.dtype != later.dtype:
            return self.rounded == later.rounded or "float16" in (self.dtype, later.dtype)
        through_bfloat16 = self.rounded == later.rounded and ours.bfloat16().float().equal(theirs)
        return not ours.equal(theirs) and (through_bfloat16 or ours.half().float().equal(theirs))

    def values(self) -> Tensor:
        return torch.tensor(memoryview(bytes.fromhex(self.sample)).cast("f").tolist(), device="cpu")


Checksums = Mapping[str, Sequence[str]]
"""A `Checksum` for each tensor, by its module's name, a colon and its own name."""


@dataclass(frozen=True)
class Weights:
    """It is stored as JSON, so how it is computed is part of the file formats."""

    tensors: Checksums
    adapters: Checksums
    """Of the adapters that are on and not merged, with their scales."""
    quantised: Mapping[str, Sequence[Any]]
    """For each quantised module, a digest of its tensors' names, shapes and dtypes, and its bits for each weight."""
    config: Mapping[str, Any]
    """The settings of the config and of the modules that bear on what the model computes."""

    def __post_init__(self) -> None:
        """Refuse what a file holds in its place."""
        for one in (*self.tensors.values(), *self.adapters.values()):
            memoryview(bytes.fromhex(Checksum(*one).sample)).cast("f")
        if not isinstance(self.config, dict) or not all(float(bits) > 0 for _, bits in self.quantised.values()):
            raise ValueError("these are not a model's checksums")

    def requantised(self, other: "Weights") -> dict[str, float]:
        """The modules that are quantised in only one, or in two ways, each with the fewer of their bits."""
        pairs = {
            name: (self.quantised.get(name), other.quantised.get(name)) for name in {*self.quantised, *other.quantised}
        }
        return {
            name: min(one[1] for one in (a, b) if one)
            for name, (a, b) in pairs.items()
            if not a or not b or a[0] != b[0]
        }

    def difference(self, later: "Weights") -> str | None:
        """Whatever their adapters, and leaving out the weights that are `requantised`."""
        for name in sorted(self.config.keys() & later.config.keys()):  # Transformers adds settings between releases
            if self.config[name] != later.config[name]:
                return f"its {name} is {self.config[name]}, not {later.config[name]}"
        return "its weights differ" if differ(self.tensors, later.tensors, self.requantised(later)) else None


def differ(earlier: Checksums, later: Checksums, requantised: Collection[str] = ()) -> bool:
    shared = earlier.keys() & later.keys()

    def counts(name: str) -> bool:
        module, _, own = name.partition(":")
        if module in requantised:
            return name in shared and own == "bias"
        return name in shared or not own.endswith("]")  # the row of a token that only one of them has

    if not all(Checksum(*earlier[name]).agrees(Checksum(*later[name])) for name in filter(counts, shared)):
        return True
    # A wrapper, or another release of Transformers, may give a tensor another name.
    old, new = (
        sorted(Checksum(*one[n]).rounded for n in filter(counts, one.keys() - shared)) for one in (earlier, later)
    )
    return old != new
