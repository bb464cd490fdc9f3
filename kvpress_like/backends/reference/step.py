"""A decode call's attention: to the shared contexts and to the private tails apart, merged by their log-sums."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ...kv.quantized import StoredEntries
from ...model.attention import AttentionParams
from ..tails import Span, TailPool
from .partial import Part, attend, attend_to_context, hide, join, merge, together
from .selecting import Selected

PADDING_LIMIT = 4  # sequences attend to their tails together unless padding the queries costs more than this factor


class ReferenceAttention:
    """The `StepAttention` of one model call over `spans`."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.contexts: list[tuple[Sequence[Sequence[StoredEntries | None]], int, int]] = []
        starts, at = {}, 0
        for _, rows in groupby(spans, lambda span: id(span.segments)):
            first = at
            for span in rows:
                starts[span], at = at, at + len(span.tokens)
            self.contexts.append((span.segments, first, at))
        self.depths = torch.tensor([span.start + i for span in spans for i in range(len(span.tokens))])
        self.tails = [
            _Tails(part, starts)
            for pool in dict.fromkeys(span.pool for span in spans)
            for part in _balanced([span for span in spans if span.pool is pool])
        ]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        heads, group, count, _ = queries.shape
        queries = queries.transpose(1, 2).contiguous()  # [H, T, G, d], so that a sequence's queries are one block
        own = [tails.attend(layer, queries, keys, values, params) for tails in self.tails]
        output, total = own[0]
        if len(own) > 1:
            order = torch.cat([tails.index["token"].to(keys.device) for tails in self.tails]).argsort()
            output, total = (part[:, order] for part in join(own, 1))
        flat = queries.view(1, heads, count * group, -1)
        shared = join(
            [self._context([s[layer] for s in one], flat, a, b, group, params) for one, a, b in self.contexts], 2
        )
        sinks = None if params.sinks is None else params.sinks.view(heads, 1, group)
        parts = [(output, total), (shared[0].reshape(output.shape), shared[1].reshape(total.shape))]
        return merge(parts, sinks).transpose(1, 2)

    def _context(
        self,
        parts: Sequence[StoredEntries | None],
        flat: Tensor,
        first: int,
        end: int,
        group: int,
        params: AttentionParams,
    ) -> Part:
        """All the sequences of one context in one pass over its entries."""
        queries = flat[:, :, first * group : end * group]

        def depths() -> Tensor:
            return self.depths[first:end].repeat_interleave(group)

        def attend_to(part: StoredEntries | Selected) -> Part:
            if isinstance(part, Selected):
                return part.attend(queries, group, params, depths)
            return attend_to_context(queries, part, params, depths)

        return together([attend_to(part) for part in parts if part is not None])


class _Tails:
    """Sequences of one pool that attend to their own tails in one call, their queries padded to the longest feed."""

    def __init__(self, spans: Sequence[Span], starts: dict[Span, int]) -> None:
        self.pool: TailPool = spans[0].pool
        low = min(span.slot for span in spans)
        self.slots = slice(low, max(span.slot for span in spans) + 1)
        self.length = max(span.start + len(span.tokens) for span in spans)
        cells = [
            (starts[s] + i, s.slot - low, i, s.start + i, s.position + i) for s in spans for i in range(len(s.tokens))
        ]
        token, row, column, depth, position = torch.tensor(cells).T
        source = torch.zeros(self.slots.stop - low, max(len(span.tokens) for span in spans), dtype=torch.long)
        depths, self.positions = torch.zeros_like(source), torch.zeros_like(source)
        source[row, column], depths[row, column], self.positions[row, column] = token, depth, position
        self.index = {"token": token, "row": row, "column": column, "depth": depth, "source": source}
        self.distance = depths[..., None] - torch.arange(self.length)
        self.masks: dict[tuple[int | None, bool, int, torch.device], Tensor | None] = {}
        self.lone = slice(starts[spans[0]], starts[spans[0]] + len(cells)) if len(spans) == 1 else None

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Part:
        """Queries [H, T, G, d] of the whole step give [H, t, G, dv] and [H, t, G] for these sequences' t tokens."""
        group = queries.shape[2]
        own_keys, own_values = (
            store[layer][self.slots, :, : self.length] for store in (self.pool.keys, self.pool.values)
        )
        mask, keys, values = self._mask(params, group, keys.device), keys.to(own_keys), values.to(own_values)

        def attend_to_own(rows: Tensor) -> Part:
            """The model may compute in a wider dtype than it stores."""
            return attend(rows, own_keys.to(rows.dtype), own_values.to(rows.dtype), params, mask)

        if self.lone is not None:  # slices do, at a third of the cost of indexing
            new = slice(self.length - (self.lone.stop - self.lone.start), None)
            own_keys[0, :, new], own_values[0, :, new] = keys[:, self.lone], values[:, self.lone]
            output, total = attend_to_own(queries[None, :, self.lone].flatten(2, 3))
            return output[0].unflatten(1, (-1, group)), total[0].unflatten(1, (-1, group))
        if self.index["token"].device != keys.device:
            self.index = {name: index.to(keys.device) for name, index in self.index.items()}
        token, row, column, depth, source = self.index.values()
        own_keys[row, :, depth] = keys.transpose(0, 1)[token]
        own_values[row, :, depth] = values.transpose(0, 1)[token]
        padded = queries[:, source].transpose(0, 1).flatten(2, 3)
        output, total = (
            part.unflatten(2, (-1, group)).transpose(0, 1)[:, row, column] for part in attend_to_own(padded)
        )
        return output, total

    def _mask(self, params: AttentionParams, group: int, device: torch.device) -> Tensor | None:
        key = params.window, params.chunked, group, device
        if key not in self.masks:
            reach = self.length if params.window is None else params.reach(self.positions[..., None])
            unseen = (self.distance < 0) | (self.distance >= reach)
            self.masks[key] = hide(unseen.to(device)).repeat_interleave(group, 1)[:, None] if unseen.any() else None
        return self.masks[key]


def _balanced(spans: list[Span]) -> list[list[Span]]:
    sizes, slots = [len(span.tokens) for span in spans], [span.slot for span in spans]
    padded = (max(slots) - min(slots) + 1) * max(sizes)
    return [spans] if padded <= PADDING_LIMIT * sum(sizes) + 256 else [[span] for span in spans]
