"""What the full cache's attention gives on reference queries: the target of the fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvpress_like.attention.partial import HIDDEN, Form, Part, attend, hide, merge
from kvpress_like.entries import Entries
from kvpress_like.model.shadow import Call
from kvpress_like.prefill import Prefill, Replayed

from .quiz import references, room_after

BATCH_TOKENS = 1024  # reference tokens held at once, which bounds the fit's memory
SHARED_BYTES = 2**30  # targets up to this size are kept for the other ratios of a sweep


@dataclass(frozen=True, eq=False)
class Target:
    """One layer's attention for Q queries a KV head. All but the queries are float32."""

    queries: Tensor
    """[H, Q, d]."""
    output: Tensor
    """[H, Q, dv]."""
    total: Tensor
    """[H, Q], the log of the softmax denominator."""
    rest: Tensor
    """[H, Q], the share of attention that does not go to the context, but to the query's own row or to a sink."""
    rest_output: Tensor
    """[H, Q, dv], that share's part of the output."""

    def head(self, h: int) -> Target:
        return Target(*(part[h] for part in vars(self).values()))

    @staticmethod
    def join(targets: Sequence[Target]) -> Target:
        return Target(*(torch.cat(parts, 1) for parts in zip(*(vars(one).values() for one in targets), strict=True)))


def targets(prefill: Prefill, start: int) -> Iterator[dict[int, Target]]:
    """Batches of targets by pressed layer, which together cover the context from token `start` on."""
    rows = [(one.question + one.answer)[: room_after(prefill)] for one in references(prefill, start)]
    size = sum(map(len, rows))
    count = -(-size // BATCH_TOKENS)
    specs = [prefill.runner.specs[i] for i in prefill.runner.pressed]
    shared = 4 * size * sum(s.n_heads * s.group * (s.key_size + 2 * s.value_size) for s in specs) <= SHARED_BYTES
    for n in range(count):
        prefill.progress("fit", n, count)
        run = partial(observe, prefill, rows[n::count])  # each batch spans the text, since the first has most say
        yield prefill.memo.get((Target, start, n), run) if shared else run()
    prefill.progress("fit", count, count)


def observe(prefill: Prefill, rows: Sequence[Sequence[int]]) -> dict[int, Target]:
    """Run each row straight after the context, all in one pass if the model allows."""
    runner, first, lengths = prefill.runner, prefill.next_position, [len(row) for row in rows]
    found: dict[int, list[Target]] = {i: [] for i in runner.pressed}

    def note(seen: Replayed) -> None:
        if (i := seen.layer) in found:
            tensors = seen.tokens.queries, seen.keys, seen.values
            found[i].append(_target(*tensors, [len(seen.tokens)], prefill.layers[i], runner.form(i)))

    def attend_rows(i: int, call: Call) -> Tensor:
        target = _target(*call.tensors(), lengths, prefill.layers[i], runner.form(i, call))
        if i in found:
            found[i].append(target)
        output = target.output.unflatten(1, (runner.specs[i].group, -1)).to(call.value.dtype)
        return runner.skip_rest(call) if i + 1 == len(runner.specs) else output

    if runner.on_cache:  # state outside attention would leak from row to row
        for row in rows:
            prefill.replay(row, note)
        return {i: Target.join(parts) for i, parts in found.items()}
    ids = [token for row in rows for token in row]
    positions = [first + depth for length in lengths for depth in range(length)]
    runner.logits(ids, positions, [0], [(len(ids), prefill.regime)], attend_rows)
    return {i: parts[0] for i, parts in found.items()}


def _target(queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int], past: Entries, form: Form) -> Target:
    """Queries [H, G, T, d], keys and values [H, T, d] of rows of these lengths, end to end."""
    real = torch.arange(max(lengths), device=keys.device) < torch.tensor(lengths, device=keys.device)[:, None]
    sinks = None if form.sinks is None else form.sinks.float().view(len(queries), -1, 1)
    # In float32, since the fit explains small differences between these results and its own.
    with torch.autocast(keys.device.type, enabled=False):
        own = _own_part(queries.float(), keys.float(), values.float(), real, form)
        context = _context_part(queries.float(), past, real.nonzero()[:, 1], form)
    outside = own[1] if sinks is None else own[1].logaddexp(sinks)
    total = outside.logaddexp(context[1])
    rest = (outside - total).exp(), own[0] * (own[1] - total).exp()[..., None]
    return Target(*(part.flatten(1, 2) for part in (queries, merge([own, context], sinks), total, *rest)))


def _own_part(queries: Tensor, keys: Tensor, values: Tensor, real: Tensor, form: Form) -> Part:
    """Each row's attention to itself. The T tokens lie end to end, and `real` [rows, longest] says where."""
    group = queries.shape[1]
    index = real.flatten().cumsum(0).view_as(real) - 1
    steps = torch.arange(real.shape[1], device=real.device)
    distance = steps[:, None] - steps
    mask = hide((distance < 0) | (distance >= (form.window or len(steps)))).repeat(group, 1)[None, None]
    padded = queries[:, :, index].transpose(1, 2).flatten(2, 3)  # [H, rows, G·longest, d]
    output, total = (
        part.unflatten(2, (group, -1)).transpose(1, 2)[:, :, real]
        for part in attend(padded, keys[:, index], values[:, index], form, mask)
    )
    return output, total


def _context_part(queries: Tensor, entries: Entries, depths: Tensor, form: Form) -> Part:
    """Attention to the context, of queries [H, G, T, d] that stand `depths` [T] tokens after it."""
    group, flat = queries.shape[1], queries.flatten(1, 2)[None]
    output = flat.new_zeros(*flat.shape[:3], entries.values.shape[1])
    total = flat.new_full(flat.shape[:3], HIDDEN)
    for heads, keys, values, mask in entries.blocks:
        if length := keys.shape[2]:
            if form.window is not None:
                behind = torch.arange(length, 0, -1, device=keys.device)
                mask = hide(depths.repeat(group)[:, None] + behind >= form.window)[None, None]
            output[:, heads], total[:, heads] = attend(flat[:, heads], keys.float(), values.float(), form, mask)
    return output[0].unflatten(1, (group, -1)), total[0].unflatten(1, (group, -1))
