"""A context's entries as a list of immutable segments, which other contexts can share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary, WeakValueDictionary

from .quantized import StoredEntries, concatenated, sliced

LEAST_SHARED = 256  # entries per head. A smaller context is copied, and its codes may get better means as it grows
SMALL = 32  # a segment with fewer entries per head is merged with the next
MOST_SEGMENTS = 8
CUT_MARGIN = 16  # tokens by which a later cut may fall short of an earlier one, and still share its copy


@dataclass(frozen=True, eq=False)
class Segment:
    """The entries of a run of tokens, by the model's layer number. A layer with a sliding window is in none."""

    layers: Mapping[int, StoredEntries]

    @cached_property
    def nbytes(self) -> int:
        return sum(entries.nbytes for entries in self.layers.values())

    @cached_property
    def length(self) -> float:
        """The mean length of its heads."""
        lengths = [length for entries in self.layers.values() for length in entries.lengths]
        return sum(lengths) / max(1, len(lengths))

    @property
    def next_position(self) -> int:
        return max(entries.next_position for entries in self.layers.values())

    def between(self, start: int, stop: int) -> Segment:
        return Segment({number: sliced(entries, start, stop) for number, entries in self.layers.items()})


@dataclass(frozen=True, eq=False)
class Layers(Mapping[int, StoredEntries]):
    """`layers[i]` is a whole layer, and so a copy if it lies in several segments. The other methods copy nothing."""

    own: Mapping[int, StoredEntries | None]
    """Every layer, in the order they run, with None for those that lie in the segments."""
    segments: tuple[Segment, ...] = ()

    @classmethod
    def of(
        cls, layers: Mapping[int, StoredEntries], growing: Collection[int], shared: Sequence[Segment] = ()
    ) -> Layers:
        """The `growing` layers become a segment, which follows the `shared` ones."""
        added = Segment({number: layers[number] for number in growing})
        if not shared and added.length < LEAST_SHARED:
            return cls(layers)
        own = {number: None if number in growing else entries for number, entries in layers.items()}
        return cls(own, _merged([*shared, added] if added.length else shared))

    def __getitem__(self, number: int) -> StoredEntries:
        return concatenated(self.parts(number))

    def __contains__(self, number: object) -> bool:
        return number in self.own

    def __iter__(self) -> Iterator[int]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def parts(self, number: int) -> list[StoredEntries]:
        """A layer's entries, the earliest first."""
        own = self.own[number]
        return [segment.layers[number] for segment in self.segments] if own is None else [own]

    def lengths(self, number: int) -> list[int]:
        """Of a layer's heads."""
        return list(map(sum, zip(*(part.lengths for part in self.parts(number)), strict=True)))

    def mean_length(self, numbers: Iterable[int]) -> float:
        """Of the heads of these layers."""
        lengths = [length for number in numbers for length in self.lengths(number)]
        return sum(lengths) / max(1, len(lengths))

    @cached_property
    def first(self) -> dict[int, StoredEntries]:
        """The first part of each layer, which has the shapes and the bits of all."""
        return {number: self.parts(number)[0] for number in self.own}

    @cached_property
    def own_bytes(self) -> int:
        return sum(entries.nbytes for entries in self.own.values() if entries is not None)

    def added(self) -> dict[int, StoredEntries]:
        """What later tokens are read onto: the start of a new segment, and the layers that lie in none."""
        return {number: entries or self.parts(number)[-1].blank() for number, entries in self.own.items()}

    def map(self, change: Callable[[int, StoredEntries], StoredEntries]) -> Layers:
        """Apply `change` to every part, given its layer's number. A segment that it leaves alone stays shared."""

        def changed(segment: Segment) -> Segment:
            layers = {number: change(number, entries) for number, entries in segment.layers.items()}
            return segment if layers == segment.layers else Segment(layers)

        own = {number: entries and change(number, entries) for number, entries in self.own.items()}
        return Layers(own, tuple(map(changed, self.segments)))

    def before(self, position: int) -> list[Segment]:
        """The segments, cut short at an original position. No key may have been moved."""
        whole = [segment for segment in self.segments if segment.next_position <= position]
        if len(whole) == len(self.segments) or (whole and whole[-1].next_position == position):
            return whole
        segment = self.segments[len(whole)]
        if whole or position < LEAST_SHARED + CUT_MARGIN:
            return [*whole, segment.between(0, position)]
        # Questions about a document part from each other near its end. They share one copy of what comes before.
        copies = _copies.setdefault(segment, WeakValueDictionary())
        near = (copy for end, copy in list(copies.items()) if 0 <= position - end < LEAST_SHARED)
        start = next(near, None) or segment.between(0, position - CUT_MARGIN)
        copies[end := start.next_position] = start
        return [start, segment.between(end, position)] if end < position else [start]


_copies: WeakKeyDictionary[Segment, WeakValueDictionary[int, Segment]] = WeakKeyDictionary()


def _merged(segments: Sequence[Segment]) -> tuple[Segment, ...]:
    """Each but the first is left longer than all later ones together, so an entry is copied a few times in its life.

    The first is the document, which many contexts share. It is never copied.
    """
    lengths, last = [segment.length for segment in segments], len(segments) - 1
    short = (at for at in range(1, last) if lengths[at] <= max(SMALL, sum(lengths[at + 1 :])))
    if (at := min(next(short, last), MOST_SEGMENTS - 1)) == last:
        return tuple(segments)
    layers = {number: concatenated([one.layers[number] for one in segments[at:]]) for number in segments[0].layers}
    return (*segments[:at], Segment(layers))
