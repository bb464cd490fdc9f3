"""One layer's cache in fewer bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from .bits import HALF, Bits
from .codes import Codes, Earlier, encode, head_numbers
from .entries import PLACE, Entries, Layout

SHORT = 2**15  # positions below this are stored in two bytes
SCALES = ("key scales", "value scales")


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
    return _coded(entries, keys, values)


def following(first: StoredEntries, stored: StoredEntries) -> StoredEntries:
    """A later segment in the form of the first. Its codes have the same means, so that merging them loses nothing."""
    if not isinstance(stored, Entries):
        return stored
    entries = stored.unnumbered() if first.positions is None else stored
    if isinstance(first, Entries):
        return entries
    keys, values = first.keys.followed(entries.keys, entries.lengths), first.values
    return _coded(entries, keys, values.followed(entries.values, entries.lengths))


def concatenated(parts: Sequence[StoredEntries]) -> StoredEntries:
    """One layer's parts of consecutive segments, as one."""
    if len(parts) == 1:
        return parts[0]
    return _packed(Entries.joined(list(map(_unpacked, parts))), parts[0], exact=True)


def sliced(stored: StoredEntries, start: int, stop: int) -> StoredEntries:
    """The entries whose original positions are in this range, with the codes that they have."""
    entries = replace(_unpacked(stored).between(start, stop), next_position=stop)
    return _packed(entries.unnumbered() if stored.positions is None else entries, stored, exact=not start)


def _unpacked(stored: StoredEntries) -> Entries:
    """With levels for keys and values, and the scales as marks, so that codes can be moved as any entries are."""
    if isinstance(stored, Entries):
        return stored
    sides = stored.keys, stored.values
    keys, values = (side.levels(0, len(side)) for side in sides)
    marks = {**stored.marks, **{name: side.scales for name, side in zip(SCALES, sides, strict=True)}}
    return Entries(keys, values, stored.lengths, stored.next_position, stored.positions, stored.bias, marks)


def _packed(entries: Entries, like: StoredEntries, exact: bool) -> StoredEntries:
    if isinstance(like, Entries):
        return entries
    marks, kept = dict(entries.marks), [exact and length > 0 for length in like.lengths]
    keys, values = (
        side.holding(levels, marks.pop(name), entries.lengths, kept)
        for side, levels, name in zip((like.keys, like.values), (entries.keys, entries.values), SCALES, strict=True)
    )
    return _coded(replace(entries, marks=marks), keys, values)


def _coded(entries: Entries, keys: Codes, values: Codes) -> QuantizedEntries:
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
