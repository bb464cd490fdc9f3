"""Attention to the entries that a selector picks. The others are masked: it counts the bytes, and saves no time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...kv.codec import Head
from ...kv.context import CompressedContext
from ...kv.entries import Entries, told
from ...kv.quantized import StoredEntries
from ...kv.selector import Selector
from ...model.attention import AttentionParams
from .partial import Part, attend_to_context, hide, join


class Selection:
    """One sequence's use of a selector on its context, whose segments are joined, so that each head is whole."""

    def __init__(self, selector: Selector, context: CompressedContext) -> None:
        self.context = context
        self.layers: dict[int, Any] = {n: Selected(selector, entries, n) for n, entries in context.layers.items()}

    @property
    def summary_bytes(self) -> int:
        return sum(one.nbytes for layer in self.layers.values() for one in layer.summaries.values() if one is not None)

    @property
    def skipped_bytes(self) -> float:
        """Those of the entries that the latest token has not read."""
        return sum(layer.skipped_bytes for layer in self.layers.values())


class Selected:
    """Stands for one layer's entries."""

    def __init__(self, selector: Selector, stored: StoredEntries, layer: int) -> None:
        self.selector, self.stored, self.layer = selector, stored, layer
        self.summaries: dict[int, Tensor | None] = {}
        self.skipped_bytes = 0.0

    def attend(self, queries: Tensor, group: int, params: AttentionParams, depths: Callable[[], Tensor]) -> Part:
        """As `attend_to_context`. The `group` queries of each token lie together."""
        stored, parts, n_skipped = self.stored.to(queries.device, self.stored.keys.dtype), [], 0
        positions = stored.original_positions().long()
        for index, (first, end) in enumerate(pairwise(stored.offsets)):
            own, hidden = queries[:, index : index + 1].float(), None
            if isinstance(stored, Entries):
                entries = replace(stored.map(lambda part: part[first:end]), lengths=(end - first,))  # noqa: B023
            else:
                [(entries, _)] = stored.pieces(index, max(1, end - first))
            if end > first:
                scaled = own[0, 0].unflatten(0, (-1, group)).transpose(0, 1) * params.scaling
                unread = ~self._mask(index, scaled, entries, positions[first:end])
                hidden = hide(unread).repeat_interleave(group, 0)[None, None]
                n_skipped += int(unread[-1].sum())
            parts.append(attend_to_context(own, entries, params, depths, hidden))
        self.skipped_bytes = stored.nbytes * n_skipped / max(1, len(stored.keys))
        output, total = join(parts, 1)
        return output.to(queries.dtype), total

    def _mask(self, index: int, queries: Tensor, entries: Entries, positions: Tensor) -> Tensor:
        keys = entries.keys.to(self.stored.keys.dtype)
        if queries.shape[2] > keys.shape[1]:  # on latents, the queries' other channels multiply the values
            keys = torch.cat([keys, entries.values.to(keys.dtype)], 1)
        if index not in self.summaries:
            if not isinstance(summary := self.selector.summarize(keys), Tensor | None):
                raise self._fault(f"summarize must give a tensor or None, and gave {told(summary)}")
            self.summaries[index] = summary
        head = Head(keys, entries.values, positions, entries.bias, self.layer, self.summaries[index])
        mask, shape = self.selector.select(queries, head), [queries.shape[1], len(keys)]
        if not isinstance(mask, Tensor) or (mask.dtype, list(mask.shape)) != (torch.bool, shape):
            raise self._fault(f"select must give a mask of bool and of shape {shape}, and gave {told(mask)}")
        return mask.to(queries.device)

    def _fault(self, problem: str) -> ValueError:
        return ValueError(f"{type(self.selector).__name__}, in layer {self.layer}: {problem}")
