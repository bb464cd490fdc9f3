"""The codec: a layer's keys, or its values, in 2 to 8 bits a number. docs/memory.md describes it.

An entry stands for  mean + scale · levels @ rotation.  The mean is its head's, and the rotation spreads a large channel
over all the others. A level is an int8 of which only the top `bits` are stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .bits import HALF, WIDTHS

GROUP = 8  # entries whose bits share bytes
BLOCK = 4096  # entries that are rounded at a time
STALE = 2.0  # an earlier mean is given up once the entries' squared distance from it is this many times too large


@dataclass(frozen=True, eq=False)
class Codes:
    """Stands for a tensor [E, d], the entries of H heads end to end."""

    bits: int
    data: Tensor
    """The packed levels, uint8 [⌈E / 8⌉, bits, d]. At 16 bits, the entries themselves, with no mean or rotation."""
    scales: Tensor
    """[E], bfloat16."""
    anchors: Tensor
    """[H, 2, d] in the model's dtype: each head's mean, and its first entry, which is read from here and is exact."""

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.anchors.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        return self.anchors.dtype

    @property
    def device(self) -> torch.device:
        return self.anchors.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.anchors.nbytes

    def to(self, device: torch.device, dtype: torch.dtype) -> Codes:
        data = self.data.to(device, half_of(dtype) if self.bits == HALF else torch.uint8)
        return Codes(self.bits, data, self.scales.to(device), self.anchors.to(device, dtype))

    def levels(self, start: int, stop: int) -> Tensor:
        """[n, d], of the entries `start` to `stop`."""
        if self.bits == HALF:
            return self.data[start:stop]
        return _unpack(self.data[start // GROUP : -(-stop // GROUP)])[start % GROUP :][: stop - start]

    def centred(self, start: int, stop: int) -> Tensor:
        """[n, d] in float32: the entries `start` to `stop` less their means."""
        scaled = self.levels(start, stop).float() * self.scales[start:stop, None]
        return scaled @ rotation(self.shape[1], self.bits, self.device)

    def decoded(self, lengths: Sequence[int]) -> Tensor:
        """[E, d] in the model's dtype."""
        entries = self.centred(0, len(self))
        for head, (mean, first) in zip(entries.split(list(lengths)), self.anchors, strict=True):
            head += mean
            head[:1] = first
        return entries.to(self.dtype)

    def holding(self, levels: Tensor, scales: Tensor, lengths: Sequence[int], exact: Sequence[bool] = ()) -> Codes:
        """Other entries that are rounded about these means. The heads that are `exact` begin as these do."""
        codes = Codes(
            self.bits, levels if self.bits == HALF else _pack(levels, self.bits), scales, self.anchors.clone()
        )
        for head, (start, end) in enumerate(pairwise(accumulate(lengths, initial=0))):
            if start < end and not (exact and exact[head]):
                codes.anchors[head, 1] = codes.anchors[head, 0] + codes.centred(start, start + 1)[0]
        return codes

    def followed(self, entries: Tensor, lengths: Sequence[int]) -> Codes:
        """Round later entries [E, d] so that they can be put behind these without being rounded again."""
        scales = entries.new_ones(len(entries), dtype=torch.bfloat16)
        if self.bits == HALF:
            return self.holding(entries.to(half_of(entries.dtype), copy=True), scales, lengths)
        levels, index = torch.empty_like(entries, dtype=torch.int8), torch.arange(len(entries), device=entries.device)
        _fill(levels, scales, index, entries, lengths, self.anchors, self.bits)
        return self.holding(levels, scales, lengths)

    def fits(self, lengths: Sequence[int]) -> bool:
        """Whether its tensors are those of heads of these lengths. The kernels read them without checks."""
        parts = self.data, self.scales, self.anchors
        if (
            not all(isinstance(part, Tensor) and part.device == self.device for part in parts)
            or self.anchors.dim() != 3
        ):
            return False
        count, size = sum(lengths), self.anchors.shape[-1]
        packed = (-(-count // GROUP), self.bits, size), torch.uint8
        return (
            self.bits in WIDTHS
            and self.anchors.is_floating_point()
            and self.anchors.shape == (len(lengths), 2, size)
            and (self.scales.shape, self.scales.dtype) == ((count,), torch.bfloat16)
            and (self.data.shape, self.data.dtype)
            == (((count, size), half_of(self.dtype)) if self.bits == HALF else packed)
        )


@dataclass(frozen=True, eq=False)
class Earlier:
    """Codes that some of the entries came from."""

    codes: Codes
    lengths: Sequence[int]
    index: Tensor
    """[E]: for each entry, the one of the same head that it may still be."""


def encode(entries: Tensor, lengths: Sequence[int], bits: int, earlier: Earlier | None = None) -> Codes:
    """Round entries [E, d]. Those that are what `earlier` decodes to keep their codes, and gain no further error."""
    heads = entries.split(list(lengths))
    anchors = torch.stack([_anchors(head, bits) for head in heads])
    scales = entries.new_ones(len(entries), dtype=torch.bfloat16)
    if bits == HALF:
        return Codes(bits, entries.to(half_of(entries.dtype), copy=True), scales, anchors)
    levels = entries.new_zeros(entries.shape, dtype=torch.int8)
    fresh = torch.arange(len(entries), device=entries.device)
    if earlier is not None and earlier.codes.bits == bits:
        old, index = earlier.codes, earlier.index
        same = (old.decoded(earlier.lengths)[index] == entries).all(1)
        # A head's first entry was never rounded, so there are no codes of it to keep.
        same &= ~torch.isin(index, torch.tensor([0, *accumulate(earlier.lengths)], device=index.device))
        for head, own, anchor, mean in zip(heads, same.split(list(lengths)), anchors, old.anchors[:, 0], strict=True):
            now, before = ((head[1:].float() - centre).square().sum() for centre in (anchor[0], mean))
            own &= before <= STALE * now
            anchor[0] = mean.where(own.any(), anchor[0])
        levels, scales, fresh = old.levels(0, len(old))[index], old.scales[index], fresh[~same]
    _fill(levels, scales, fresh, entries, lengths, anchors, bits)
    return Codes(bits, _pack(levels, bits), scales, anchors)


def _fill(
    levels: Tensor, scales: Tensor, index: Tensor, entries: Tensor, lengths: Sequence[int], anchors: Tensor, bits: int
) -> None:
    """Round the entries at `index` into `levels` and `scales`."""
    owners = head_numbers(lengths, entries.device)
    for block in index.split(BLOCK):
        centred = entries[block].float() - anchors[owners[block], 0].float()
        levels[block], scales[block] = _round(centred @ rotation(entries.shape[1], bits, entries.device), bits)


def row_bytes(size: int, bits: int) -> int:
    """What each entry adds to `Codes.nbytes`, with its scale."""
    return -(-size * bits // 8) + 2


def overhead(n_heads: int, size: int, bits: int, dtype: torch.dtype) -> int:
    """The most that `Codes.nbytes` has beyond that: the anchors, and the rest of the last group."""
    return 2 * n_heads * size * dtype.itemsize + (GROUP - 1) * row_bytes(size, bits)


def head_numbers(lengths: Sequence[int], device: torch.device) -> Tensor:
    """[E], the head of each entry."""
    return torch.repeat_interleave(torch.tensor(lengths, device=device), output_size=sum(lengths))


@cache
@torch.inference_mode(False)
def rotation(size: int, bits: int, device: torch.device) -> Tensor:
    """[d, d] in float32: the Hartley transform. Like Hadamard's it is its own inverse, but it exists in every size."""
    steps = torch.arange(size, device="cpu")
    angles = (steps[:, None] * steps % size).double() * (2 * math.pi / size)
    matrix = steps[:, None] == steps if bits == HALF else (angles.cos() + angles.sin()) / size**0.5
    return matrix.to(device, torch.float32)


def half_of(dtype: torch.dtype) -> torch.dtype:
    """The half precision of a model of this dtype. Unlike float16, bfloat16 holds any float32."""
    return dtype if dtype.itemsize == 2 else torch.bfloat16


def planes(bits: int) -> list[tuple[int, int]]:
    """A level's stored bits are cut, from the top, into fields of 8, 4, 2 or 1: (bits above the field, its width).

    In a group, each field fills as many rows of d bytes as it is wide: the first entry has the lowest bits of the
    first row. So a kernel gets a vector of levels by shifts and masks alone, whatever d is.
    """
    return [(bits - bits % (2 * width), width) for width in (8, 4, 2, 1) if bits & width]


def middle(bits: int) -> int:
    """What stands below a level's stored bits: half a step, which makes the levels symmetric about zero."""
    return 2**7 >> bits


def _anchors(head: Tensor, bits: int) -> Tensor:
    mean = head[1:].sum(0, dtype=torch.float32) / max(1, len(head) - 1)
    return torch.stack([(mean * (bits != HALF)).to(head.dtype), head[:1].sum(0)])


def _round(rotated: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The levels [n, d] and scales [n] of rows [n, d]."""
    step, offset = 2 ** (8 - bits), middle(bits)
    top = 2**7 - step + offset
    largest = rotated.abs().amax(1, keepdim=True)
    unit = rotated / largest.clamp(min=1e-30)
    # With few bits it pays to clip the largest channels, by as much as suits the entry.
    best, best_fit = unit, unit.new_full(largest.shape, -1)
    for reach in torch.linspace(1, 1 - 1.3 / 2 ** (0.9 * (bits - 1)), 9 - bits, device="cpu").tolist():
        levels = (unit * (top / reach / step)).sub_(offset / step).round_().mul_(step).add_(offset).clamp_(-top, top)
        fit = _dot(levels, unit).square() / _dot(levels, levels).clamp(min=1)
        best, best_fit = levels.where(fit > best_fit, best), fit.maximum(best_fit)
    # This scale keeps the entry's product with itself. The least-squares one would shrink the strongest logits.
    scales = largest * _dot(unit, unit) / _dot(best, unit).clamp(min=1)
    return best.to(torch.int8), scales[:, 0].bfloat16()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _pack(levels: Tensor, bits: int) -> Tensor:
    groups = torch.nn.functional.pad(levels.view(torch.uint8), (0, 0, 0, -len(levels) % GROUP)).unflatten(
        0, (-1, GROUP)
    )
    rows = []
    for above, width in planes(bits):
        fields = (groups >> (8 - above - width) & (2**width - 1)).unflatten(1, (width, -1))
        rows.append((fields << _shifts(width, levels.device)).sum(2, dtype=torch.uint8))
    return torch.cat(rows, 1)


def _unpack(data: Tensor) -> Tensor:
    count, bits, size = data.shape
    levels = data.new_full((count, GROUP, size), middle(bits))
    for above, width in planes(bits):
        fields = data[:, above : above + width, None] >> _shifts(width, data.device) & (2**width - 1)
        levels |= fields.flatten(1, 2) << (8 - above - width)
    return levels.flatten(0, 1).view(torch.int8)


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]
