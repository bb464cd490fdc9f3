"""Attention by the kernels: that of a decode call, and that of a prefill."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ...kv.entries import Entries
from ...model.attention import AttentionParams
from ..sources import Sources
from ..tails import Span
from .bulk import FAST_PANELS, PANEL
from .jobs import ATTENTION, BLOCK, CAUSAL, TOKEN, scratch_size
from .native import Kernels, in_parallel, run

BLOCK_TOKENS = 64  # so many tokens read their context together
PARTS_A_THREAD = 6  # threads claim parts one by one, which evens out uneven heads
LEAST_SPLIT = 128  # entries


class CpuAttention:
    """The `StepAttention` of one model call. It is valid for as long as the spans' pools do not grow."""

    def __init__(self, kernels: Kernels, sources: Sources, spans: Sequence[Span]) -> None:
        self.kernels, self.sources, self.spans = kernels, sources, spans
        if not all(0 <= span.start <= span.pool.capacity - len(span.tokens) and span.position >= 0 for span in spans):
            raise ValueError("a sequence's tokens lie outside its tail, or before the first position")
        pools = {pool: sources.pool(pool).table.data_ptr() for pool in {span.pool for span in spans}}
        blocks, tokens, longest = [], list[tuple[int, ...]](), 0
        self.tables: list[np.ndarray] = []
        for _, group in groupby(spans, lambda span: id(span.segments)):
            together, first = list(group), len(tokens)
            segments = list(map(sources.segment, together[0].segments))
            self.tables.append(tables := np.array([one.table.data_ptr() for one in segments], np.int64))
            tokens += (
                (pools[s.pool], s.slot, s.pool.capacity, s.start + i, s.position + i)
                for s in together
                for i in range(len(s.tokens))
            )
            starts = range(first, len(tokens), BLOCK_TOKENS)
            blocks += [(tables.ctypes.data, len(tables), at, min(BLOCK_TOKENS, len(tokens) - at)) for at in starts]
            longest = max(longest, sum(one.entries for one in segments) + sum(span.start for span in together[1:]))
        self.blocks, self.tokens = np.array(blocks, BLOCK), np.array(tokens, TOKEN)
        specs, threads = sources.specs, torch.get_num_threads()
        heads = min(spec.n_heads for spec in specs)
        splits = max(1, min(-(-PARTS_A_THREAD * threads // (len(blocks) * heads)), longest // (heads * LEAST_SPLIT)))
        sizes = {(len(tokens) * spec.n_heads * spec.group, spec.query_size, spec.value_size) for spec in specs}
        self.scratch = np.empty(max(scratch_size(*size, splits) for size in sizes), np.float32)
        self.job = np.zeros(1, ATTENTION)
        self.set(threads=threads, parallel=kernels.parallel, worker=kernels.attend_parts.address, splits=splits)
        self.set(blocks=self.blocks.ctypes.data, n_blocks=len(blocks), scratch=self.scratch.ctypes.data)
        self.set(tokens=self.tokens.ctypes.data, n_tokens=len(tokens))

    def set(self, **fields: float) -> None:
        for name, value in fields.items():
            self.job[name] = value

    def set_layer(self, layer: int, params: AttentionParams) -> None:
        spec = self.sources.specs[layer]
        self.set(heads=spec.n_heads, group=spec.group, key_size=spec.key_size, value_size=spec.value_size)
        self.set(query_size=spec.query_size, table_row=layer * self.sources.width, scaling=params.scaling)
        self.set(window=params.window or 0, chunked=params.chunked, softcap=params.softcap or 0)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        spec, count = self.sources.specs[layer], len(self.tokens)
        q, k, v = (part.transpose(0, 1).float().contiguous() for part in (queries.flatten(0, 1), keys, values))
        sizes = (
            (spec.n_heads * spec.group, spec.query_size),
            (spec.n_heads, spec.key_size),
            (spec.n_heads, spec.value_size),
        )
        if [part.shape for part in (q, k, v)] != [(count, *size) for size in sizes]:
            raise RuntimeError(f"{spec.name} attends with other shapes than it did when the model was probed")
        out = q.new_empty(count, spec.n_heads, spec.group, spec.value_size)
        sinks = None if params.sinks is None else params.sinks.float().reshape(spec.n_heads * spec.group).contiguous()
        self.set_layer(layer, params)
        self.set(queries=q.data_ptr(), keys=k.data_ptr(), values=v.data_ptr(), out=out.data_ptr())
        self.set(query_stride=q[0].numel(), key_stride=k[0].numel(), value_stride=v[0].numel())
        self.set(sinks=0 if sinks is None else sinks.data_ptr())
        run(self.kernels.attend, self.job)
        return out.permute(1, 2, 0, 3).to(queries.dtype)


def suits_panels(queries: Tensor, entries: Entries, params: AttentionParams) -> bool:
    plain = all(one is None for one in (params.window, params.softcap, params.sinks, entries.bias))
    parts = queries, entries.keys, entries.values
    wide = all(part.dtype == torch.float32 and part.is_cpu and not part.requires_grad for part in parts)
    if not (FAST_PANELS and plain and wide and queries.shape[2] > BLOCK_TOKENS):
        return False
    entries.check()
    heads, _, count, size = queries.shape
    fits = (len(entries.lengths), entries.keys.shape[1]) == (heads, size) and min(entries.lengths) >= count
    return fits and not entries.values.shape[-1] % PANEL


def attend_in_panels(kernels: Kernels, queries: Tensor, entries: Entries, scaling: float) -> Tensor:
    """Queries [H, G, T, d], whose own T entries end each head, give [H, G, T, dv]."""
    heads, group, count, size = queries.shape
    scaled = torch.mul(queries.transpose(1, 2), scaling, out=queries.new_empty(heads, count, group, size))
    out = queries.new_zeros(heads, count, group, entries.values.shape[-1])
    for own, [keys], [values], _ in entries.blocks:
        length = keys.shape[1]
        keys = torch.nn.functional.pad(keys, (0, 0, 0, -length % PANEL)).unflatten(1, (-1, PANEL)).mT.contiguous()
        values = values.unflatten(2, (-1, PANEL)).transpose(1, 2).contiguous()
        addresses = (part.data_ptr() for part in (scaled[own], keys, values, out[own]))
        job = 0, *addresses, len(keys), group, count, length, size, out.shape[3]
        in_parallel(kernels.attend_causally, np.array([job], CAUSAL))
    return out.transpose(1, 2)
