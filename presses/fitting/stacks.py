"""The KV heads of many layers side by side, so that one operator serves them all.

A *stack* is a list of pressed layers of one shape on one device. A is the number of its heads, over all its layers.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpress_like.backends.reference.partial import BLOCK_ELEMENTS, HIDDEN
from kvpress_like.kv.entries import Entries
from kvpress_like.model.runner import Runner
from kvpress_like.support.transfer import sent

Columns = dict[str, Tensor]
"""Entries as "keys", "values", "positions" and "bias", with each mark under its own name."""
VECTORS = "keys", "values"
BATCH_ELEMENTS = {True: BLOCK_ELEMENTS[True] // 4, False: BLOCK_ELEMENTS[False]}  # on a CPU, and elsewhere


def stacks(runner: Runner) -> list[list[int]]:
    found: dict[tuple[object, ...], list[int]] = {}
    for i in runner.pressed:
        spec = runner.specs[i]
        shape = spec.n_heads, spec.group, spec.key_size, spec.value_size, spec.scaling, spec.softcap
        found.setdefault((spec.device, spec.dtype, runner.holders.count(i), *shape), []).append(i)
    return list(found.values())


class Sliced:
    """A stack's entries, cut at the positions `bounds`. Slice k lies before bound k, and from the one before it on."""

    def __init__(self, layers: Sequence[Entries], bounds: Sequence[int], marks: Sequence[str] = ()) -> None:
        """The layers' own marks come along, and these, which are 0 if the layers lack them."""
        self.device, self.n_heads = layers[0].keys.device, len(layers[0].lengths)
        common = [name for name in layers[0].marks if all(name in one.marks for one in layers)]
        biased = any(entries.bias is not None for entries in layers)
        self.names = list(dict.fromkeys(["keys", "values", "positions", "bias", *marks, *common]))
        self.layers: list[Columns] = []
        dtype = layers[0].keys.dtype
        limits, counts = sent([-1, *bounds], self.device).int(), []
        for entries in layers:
            positions = entries.original_positions()
            own = {"keys": entries.keys.to(dtype), "values": entries.values.to(dtype), "positions": positions}
            if biased:
                own["bias"] = torch.zeros_like(positions, dtype=torch.float32) if entries.bias is None else entries.bias
            self.layers.append(own | {name: entries.marks[name] for name in common})
            counts += [torch.searchsorted(head, limits) for head in positions.split(entries.lengths)]
        self.before = torch.stack(counts).cpu()
        """[A, K + 1], on the host: how many of each head's entries lie before each slice, and before the last bound."""
        self.offsets = torch.tensor([offset for entries in layers for offset in entries.offsets[:-1]])

    def lengths(self, k: int) -> list[int]:
        return (self.before[:, k + 1] - self.before[:, k]).tolist()

    def take(self, k: int, names: Sequence[str] = (), only: Tensor | None = None) -> Columns:
        """Slice k, with the heads end to end: these columns, or all. `only` is a mask [A, n] on the host."""
        index, present = self._rows(k, only)
        sizes = present.sum(1).view(len(self.layers), -1).sum(1).tolist()
        rows = sent(index[present], self.device).split(sizes)
        return {name: self._column(name, rows) for name in names or self.names}

    def padded(self, k: int, names: Sequence[str] = (), only: Tensor | None = None) -> tuple[Columns, Tensor]:
        """The same as [A, n, ...] with n > 0, and a mask that is false on the padding."""
        index, present = self._rows(k, only)
        rows = sent(index, self.device).view(len(self.layers), -1).unbind()
        columns = {name: self._column(name, rows).unflatten(0, index.shape) for name in names or self.names}
        return columns, sent(present, self.device)

    def by_layer(self, k: int) -> Callable[[int], Columns]:
        """Gives one layer's share of the `padded` keys, values and biases, so that they are never all held."""
        index, (columns, present) = sent(self._rows(k)[0], self.device), self.padded(k, ["bias"])
        rows, biases = index.split(self.n_heads), columns["bias"].where(present, HIDDEN).split(self.n_heads)
        return lambda n: (
            {"bias": biases[n]}
            | {name: self._column(name, [rows[n].flatten()], n).unflatten(0, rows[n].shape) for name in VECTORS}
        )

    def _rows(self, k: int, only: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """On the host, [A, n] each: the row of each entry in its layer, and false on the padding."""
        index, present = padded_rows(self.lengths(k), torch.device("cpu"), (self.offsets + self.before[:, k]).tolist())
        if only is not None:
            order = only.byte().argsort(dim=1, descending=True, stable=True)[:, : int(only.sum(1).max())]
            index, present = index.gather(1, order), only.gather(1, order)
        return (index, present) if index.shape[1] else (pad(index, (0, 1)), pad(present, (0, 1)))

    def _column(self, name: str, rows: Sequence[Tensor], first: int = 0) -> Tensor:
        """These rows of each layer from the `first` on, end to end."""
        sizes, like = [len(own) for own in rows], self.layers[0].get(name)
        if like is None:
            return torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        result = like.new_zeros(sum(sizes), *like.shape[1:])
        for layer, own, out in zip(self.layers[first:], rows, result.split(sizes), strict=False):
            if len(layer[name]):
                torch.index_select(layer[name], 0, own, out=out)
        return result


def rows_of(column: Tensor, index: Tensor) -> Tensor:
    """`column[index]`, which on a CPU takes several times as long."""
    return column.index_select(0, index.flatten()).unflatten(0, index.shape)


def picker(index: Tensor, width: int) -> Callable[[Tensor], Tensor]:
    """Takes each head's `index` [h, n] from parts [h, width, ...]."""
    rows = index.add(torch.arange(len(index), device=index.device)[:, None], alpha=width)
    return lambda part: rows_of(part.flatten(0, 1), rows)


def padded_rows(
    lengths: Sequence[int], device: torch.device, starts: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """For heads that lie end to end, each entry's row as [heads, longest], and a mask that is false on the padding."""
    table = sent([lengths, list(accumulate(lengths, initial=0))[:-1] if starts is None else starts], device)
    steps = torch.arange(max(lengths), device=device)
    present = steps < table[0, :, None]
    return (table[1, :, None] + steps) * present, present


def batches(
    widths: Sequence[int], device: torch.device, per_entry: int, per_head: int
) -> Iterator[tuple[Tensor, list[int]]]:
    """The heads that have entries, from the widest down, in batches of bounded memory. Gives their widths too.

    The work needs `per_entry` numbers for each entry, padding included, and `per_head` more for each head.
    """
    order = sorted((h for h, width in enumerate(widths) if width), key=lambda h: -widths[h])
    heads, first = sent(order, device), 0
    while first < len(order):
        last = first + max(1, BATCH_ELEMENTS[device.type == "cpu"] // (widths[order[first]] * per_entry + per_head))
        yield heads[first:last], [widths[h] for h in order[first:last]]
        first = last


def ranks(scores: Sequence[Tensor], groups: Sequence[Tensor]) -> list[Tensor]:
    """Each score's place in its group, from 0 for the highest. For each stack, scores are [A, n] and groups [A]."""
    device = scores[0].device
    flat = torch.cat([part.flatten().to(device) for part in scores])
    group = torch.cat(
        [own[:, None].expand_as(part).flatten().to(device) for own, part in zip(groups, scores, strict=True)]
    )
    order = flat.argsort(descending=True, stable=True)
    group, regrouped = group[order].sort(stable=True)
    places = torch.arange(len(flat), device=device) - torch.searchsorted(group, group)
    places = torch.empty_like(places).scatter_(0, order[regrouped], places).split([part.numel() for part in scores])
    return [own.view(part.shape).to(part.device) for own, part in zip(places, scores, strict=True)]
