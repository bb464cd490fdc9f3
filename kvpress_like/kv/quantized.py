"""One layer's cache in fewer bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from .bits import HALF, Bits
from .codes import Codes, Earlier, encode, head_numbers
from .entries import PLACE, Entries, Layout

SHORT = 2**15  # positions below this are stored in two bytes


@dataclass(frozen=True, eq=False)
class QuantizedEntries(Layout[Codes]):
    """Its biases are float16, and its positions int16 where they fit."""

    @property
    def bits(self) -> Bits:
        return self.keys.bits, self.values.bits

    def check(self) -> None:
        super().check()
        if self.bias is not None and self.bias.dtype != torch.float16:
            raise ValueError(f"the bias beside codes must be float16, not {self.bias.dtype}")

    def decoded(self) -> Entries:
        positions = None if self.positions is None else self.positions.int()
        bias = None if self.bias is None else self.bias.float()
        keys, values = self.keys.decoded(self.lengths), self.values.decoded(self.lengths)
        return Entries(keys, values, self.lengths, self.next_position, positions, bias, self.marks)

    def settled(self, keep_marks: bool) -> QuantizedEntries:
        """See `Entries.settled`, which they have been through."""
        return replace(self, marks={name: mark for name, mark in self.marks.items() if keep_marks or name == PLACE})

    def pieces(self, head: int, size: int) -> Iterator[tuple[Entries, int]]:
        """A head in float32, at most `size` entries at a time. Each piece comes with the count of entries after it."""
        first, end = self.offsets[head : head + 2]
        for start in range(first, end, size) or [first]:
            stop = min(end, start + size)
            keys, values = (codes.centred(start, stop) + codes.anchors[head, 0] for codes in (self.keys, self.values))
            if start == first:
                keys[:1], values[:1] = self.keys.anchors[head, 1], self.values.anchors[head, 1]
            bias = None if self.bias is None else self.bias[start:stop].float()
            marks = {name: mark[start:stop] for name, mark in self.marks.items()}
            piece = Entries(keys, values, (stop - start,), self.next_position - (end - stop), None, bias, marks)
            yield piece, end - stop

    def to(self, device: torch.device, dtype: torch.dtype) -> QuantizedEntries:
        if self.keys.device == device and self.keys.dtype == dtype:
            return self
        return replace(
            self,
            keys=self.keys.to(device, dtype),
            values=self.values.to(device, dtype),
            positions=None if self.positions is None else self.positions.to(device),
            bias=None if self.bias is None else self.bias.to(device),
            marks={name: mark.to(device) for name, mark in self.marks.items()},
        )


StoredEntries = Entries | QuantizedEntries
"""A layer of a context."""


def quantize(stored: StoredEntries, bits: Bits | None, earlier: StoredEntries | None = None) -> StoredEntries:
    """The entries in these widths. Those that come unchanged from `earlier` keep the codes that they have there."""
    if bits is None or bits == stored.bits or not rounds(bits, stored.keys.dtype):
        return stored
    entries = stored.decoded()
    sides: list[Earlier | None] = [None, None]
    if isinstance(earlier, QuantizedEntries) and len(earlier.keys):
        index = torch.searchsorted(_order(earlier), _order(entries)).clamp_(max=len(earlier.keys) - 1)
        sides = [Earlier(codes, earlier.lengths, index) for codes in (earlier.keys, earlier.values)]
    keys, values = (
        encode(part, entries.lengths, width, side)
        for part, width, side in zip((entries.keys, entries.values), bits, sides, strict=True)
    )
    positions, bias, largest = entries.positions, entries.bias, torch.finfo(torch.float16).max
    if positions is not None and not (positions >= SHORT).any():
        positions = positions.short()
    bias = None if bias is None else bias.clamp(-largest, largest).half()
    return QuantizedEntries(keys, values, entries.lengths, entries.next_position, positions, bias, entries.marks)


def rounds(bits: Bits | None, dtype: torch.dtype) -> bool:
    """Whether entries of this dtype are stored as codes at these widths."""
    return bits is not None and (bits != (HALF, HALF) or dtype.itemsize > 2)


def _order(entries: StoredEntries) -> torch.Tensor:
    """[E], rising: each entry's head and position as one number."""
    return head_numbers(entries.lengths, entries.keys.device) * 2**32 + entries.original_positions()
