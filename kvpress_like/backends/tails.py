"""The sequences' private entries: those of their questions and answers."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..kv.quantized import StoredEntries
from ..kv.state import State
from ..model.layers.probe import LayerSpec, holders_of

SMALLEST = 64


class TailPool:
    """Tails of one capacity: for each layer, keys and values [slots, H, capacity, d].

    Layers that share their keys and their device have the very same tensors, and write the same entries to them.
    """

    def __init__(self, specs: Sequence[LayerSpec], capacity: int) -> None:
        self.capacity, self.holders = capacity, holders_of(specs)
        self.owners: list[Hashable | None] = []
        self.keys = [torch.empty(0, s.n_heads, capacity, s.key_size, dtype=s.dtype, device=s.device) for s in specs]
        self.values = [torch.empty(0, s.n_heads, capacity, s.value_size, dtype=s.dtype, device=s.device) for s in specs]

    def make_room(self, count: int) -> None:
        """Have `count` free slots. This may move the tensors."""
        missing = count - self.owners.count(None)
        if missing <= 0:
            return
        slots = len(self.owners) + max(missing, len(self.owners) // 2)
        for store in (self.keys, self.values):
            for layer, (old, holder) in enumerate(zip(store, self.holders, strict=True)):
                if holder != layer and store[holder].device == old.device:
                    store[layer] = store[holder]
                    continue
                # Zeros, because masked entries still enter the products.
                store[layer] = old.new_zeros(slots, *old.shape[1:])
                store[layer][: len(self.owners)] = old[: len(self.owners)]
        self.owners += [None] * (slots - len(self.owners))

    def tensors(self) -> list[Tensor]:
        return self.keys + self.values


@dataclass(frozen=True, eq=False)
class Span:
    """One sequence's tokens in one forward call, and where its entries are."""

    segments: Sequence[Sequence[StoredEntries | None]]
    """The shared context, by segment and then by layer; one and the same object for all its sequences.

    A layer with a sliding window lies whole in the first, and is None in the others.
    """
    pool: TailPool
    slot: int
    start: int
    """The tail's length before this call, and so where these tokens' entries go."""
    tokens: Sequence[int]
    position: int
    """The first token's position."""
    n_logits: int
    rope_length: int = 0
    state: State = field(default_factory=dict)
    """The sequence's, on a hybrid model."""
    new_state: dict[int, Mapping[str, Tensor]] = field(default_factory=dict)
    """The call puts here the state that these tokens leave."""


class Tails:
    """Pools by powers of two, so that a tail takes at most twice its length whatever the other sequences hold."""

    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        self.specs = specs
        self.pools: dict[int, TailPool] = {}
        self.places: dict[Hashable, tuple[TailPool, int]] = {}

    def reserve(self, lengths: Mapping[Hashable, int], limits: Mapping[Hashable, int] | None = None) -> None:
        """Give each sequence a tail of at least this length, keeping what it holds. Its limit bounds the spare room."""
        moving = defaultdict(list)
        for sequence, length in lengths.items():
            if sequence not in self.places or self.places[sequence][0].capacity < length:
                capacity = max(SMALLEST, 1 << (length - 1).bit_length())
                moving[max(length, min(capacity, (limits or {}).get(sequence, capacity)))].append(sequence)
        for capacity, sequences in moving.items():
            pool = self.pools.get(capacity) or TailPool(self.specs, capacity)
            pool.make_room(len(sequences))
            self.pools[capacity] = pool
            for sequence in sequences:
                slot = pool.owners.index(None)
                if sequence in self.places:
                    old, old_slot = self.places[sequence]
                    for source, target in zip(old.tensors(), pool.tensors(), strict=True):
                        target[slot, :, : old.capacity] = source[old_slot]
                    self.release(sequence)
                pool.owners[slot], self.places[sequence] = sequence, (pool, slot)

    def entries(self, sequence: Hashable, length: int) -> list[tuple[Tensor, Tensor]]:
        """For each layer, views of the keys and values [H, length, d] at the start of a sequence's tail."""
        pool, slot = self.places[sequence]
        at = slot, slice(None), slice(length)
        return [(keys[at], values[at]) for keys, values in zip(pool.keys, pool.values, strict=True)]

    def release(self, sequence: Hashable) -> None:
        if sequence in self.places:
            pool, slot = self.places.pop(sequence)
            pool.owners[slot] = None
            if all(owner is None for owner in pool.owners):
                del self.pools[pool.capacity]
