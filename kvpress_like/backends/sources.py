"""Tables of addresses, through which a kernel finds the entries of any segment or tail."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..kv.codes import rotation
from ..kv.entries import PLACE
from ..kv.quantized import QuantizedEntries, StoredEntries
from ..model.layers.probe import LayerSpec
from ..model.runner import checked
from .tails import TailPool


class SourceTable(NamedTuple):
    """One layer's row in the table of a source, which is a segment of a context or a pool of tails."""

    keys: int
    values: int
    bias: int
    """0 where there is none. It is float32, or float16 beside codes."""
    ages: int = 0
    """`Entries.ages` in float32, where a sliding window needs them; else 0."""
    key_scales: int = 0
    """From here on, the other parts of `Codes`. All are 0 where the entries are in the model's dtype."""
    value_scales: int = 0
    key_anchors: int = 0
    value_anchors: int = 0
    key_rotation: int = 0
    value_rotation: int = 0
    key_bits: int = 0
    value_bits: int = 0
    offsets: Sequence[int] = (0,)


COLUMNS = [SourceTable._fields.index(name) for name in ("key_scales", "key_anchors", "key_rotation", "key_bits")]
"""Where each pair starts. A kernel adds 0 for keys and 1 for values."""


@dataclass(frozen=True)
class TabledSource:
    table: Tensor
    entries: int
    """The mean over layers."""
    held: list[object]
    """What the table points to, the weak references that end this record, and the record that it has replaced."""
    watched: list[Tensor]
    """Each tensor that the table was made from."""
    addresses: list[int]

    @property
    def has_moved(self) -> bool:
        """A tensor gets other memory when it is shared with a process, or is given other `.data`."""
        return list(map(Tensor.data_ptr, self.watched)) != self.addresses


class Sources:
    """A source's table lasts until one of its tensors moves or is freed. It keeps none of them beyond their owner."""

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device) -> None:
        self.specs, self.device = specs, device
        self.width = len(SourceTable._fields) + max(spec.n_heads for spec in specs)
        """Of a row, in int64s."""
        self.known: dict[tuple[int, ...], TabledSource] = {}
        self._lock = threading.Lock()

    def segment(self, layers: Sequence[StoredEntries | None]) -> TabledSource:
        def rows(held: list[object], watched: list[Tensor]) -> list[SourceTable]:
            def address(tensor: Tensor | None) -> int:
                if tensor is None:
                    return 0
                ready = tensor.contiguous()
                # The alias keeps the memory if the tensor gets other `.data`, so that none can take its address.
                held.append((ready := ready.clone() if ready.data_ptr() % 16 else ready).detach())
                watched.append(tensor)
                return ready.data_ptr()

            found = []
            for given, spec in zip(layers, self.specs, strict=True):
                if given is None:
                    found.append(SourceTable(0, 0, 0))
                    continue
                entries = checked(spec, given).to(spec.device, spec.dtype)
                watched.extend(part for part in (given.bias, given.marks.get(PLACE)) if part is not None)
                if isinstance(entries, QuantizedEntries):
                    sides = entries.keys, entries.values
                    parts = [*(one.data for one in sides), entries.bias]
                    parts += [*(one.scales for one in sides), *(one.anchors for one in sides)]
                    parts += [rotation(one.shape[1], one.bits, spec.device) for one in sides]
                else:
                    parts = [entries.keys, entries.values, None if entries.bias is None else entries.bias.float()]
                ages = None if spec.window is None else entries.ages()
                parts.insert(SourceTable._fields.index("ages"), None if ages is None else ages.float())
                found.append(SourceTable._make([*map(address, parts), *(entries.bits or [0] * 8), entries.offsets]))
            return found

        return self._source(layers, rows)

    def pool(self, pool: TailPool) -> TabledSource:
        def rows(held: list[object], watched: list[Tensor]) -> list[SourceTable]:
            pairs = ((keys.data_ptr(), values.data_ptr()) for keys, values in zip(pool.keys, pool.values, strict=True))
            return [SourceTable(keys, values, 0) for keys, values in pairs]

        return self._source(pool.tensors(), rows, tuple(map(Tensor.data_ptr, pool.tensors())))

    def _source(
        self,
        owners: Sequence[object],
        rows: Callable[[list[object], list[Tensor]], list[SourceTable]],
        addresses: tuple[int, ...] = (),
    ) -> TabledSource:
        key, known = (*map(id, owners), *addresses), self.known
        if (old := known.get(key)) is not None and not old.has_moved:
            return old
        held: list[object] = [
            weakref.ref(owner, lambda _: known.pop(key, None)) for owner in owners if owner is not None
        ]
        layers = rows(held, tensors := list[Tensor]())
        padded = ([*row[:-1], *row.offsets, *[0] * self.width][: self.width] for row in layers)
        table = torch.tensor(list(chain.from_iterable(padded)), dtype=torch.int64, device=self.device)
        entries = sum(row.offsets[-1] for row in layers) // len(layers)
        # A plan holds only a table's address. So an old one stays, and of two threads both get the first one's.
        watched = list(dict.fromkeys(tensors))
        source = TabledSource(table, entries, [*held, old], watched, list(map(Tensor.data_ptr, watched)))
        with self._lock:
            if known.get(key) is old:
                known[key] = source
            return known[key]
