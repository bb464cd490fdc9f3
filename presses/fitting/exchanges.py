"""Running synthetic exchanges against the full cache, and noting what each layer's attention gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

import torch
from torch import Tensor

from kvpress_like.backends.attention import attend_part
from kvpress_like.backends.reference.partial import HIDDEN, Part, attend_to_context, hide, join
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams, Call, MixerState
from kvpress_like.prefill import Prefill, Replayed
from kvpress_like.support.transfer import sent

from .stacks import padded_rows
from .synthetic_queries import room_after

GAP = 512  # every second exchange stands up to this far after the context, where the end of a long answer will


@dataclass(frozen=True, eq=False)
class Attended:
    """One layer's attention for T tokens."""

    queries: Tensor
    """[H, G, T, d]."""
    output: Tensor
    """[H, G, T, dv]. This and the rest are in float32."""
    total: Tensor
    """[H, G, T], the log of the softmax denominator."""
    rest: Tensor
    """[H, G, T], the share of attention that goes elsewhere: to the query's own row, a sink, or later segments."""
    rest_output: Tensor
    """[H, G, T, dv], that share's part of the output."""


def observe(
    prefill: Prefill,
    rows: Sequence[Sequence[int]],
    ends: Mapping[int, Sequence[int]],
    note: Callable[[int, Attended], None],
) -> None:
    """Run each row after the context, all in one pass if the model allows, and `note` each layer of `ends`.

    `ends` says how many entries of each head are being fitted. Those after them count as the rest. A layer whose
    entries later layers share is noted with their queries too.
    """
    runner, lengths = prefill.runner, [len(row) for row in rows]
    found: dict[int, list[Attended]] = {i: [] for i in ends}

    def attention(i: int, tensors: Sequence[Tensor], layout: _Layout, params: AttentionParams) -> Tensor:
        holder = runner.holders[i]
        attended = _attention(tensors, layout, prefill.layers[i], ends.get(holder), params)
        if holder in ends:
            found[holder].append(attended)
            if len(found[holder]) == runner.holders.count(holder) * (1 if runner.batched else len(rows)):
                note(holder, _joined(found.pop(holder)))
        return attended.output

    def replayed(seen: Replayed) -> None:
        if runner.holders[seen.layer] in ends:
            layout = _Layout([len(seen.tokens)], range(len(seen.tokens)), seen.keys.device)
            attention(seen.layer, (seen.tokens.queries, seen.keys, seen.values), layout, runner.params(seen.layer))

    if not runner.batched:  # its rows cannot lie end to end
        for row in rows:
            prefill.replay(row, replayed)
        return

    depths = [
        gap + depth for gap, count in zip(_gaps(prefill, lengths), lengths, strict=True) for depth in range(count)
    ]
    layout_on = cache(partial(_Layout, lengths, depths))

    def attend(i: int, call: Call) -> Tensor:
        device = prefill.layers[i].keys.device  # another card's, if the layer shares its entries
        output = attention(i, [part.to(device) for part in call.tensors()], layout_on(device), runner.params(i, call))
        return runner.skip_rest(call) if i + 1 == len(runner.specs) else output.to(call.value)

    ids, positions = [token for row in rows for token in row], [prefill.next_position + depth for depth in depths]
    states = [MixerState(length, prefill.state) for length in lengths]
    runner.logits(ids, positions, [0], [(len(ids), prefill.rope_length)], attend, states)


def _joined(parts: Sequence[Attended]) -> Attended:
    if len(parts) == 1:
        return parts[0]
    return Attended(*(torch.cat(part, 2) for part in zip(*(vars(one).values() for one in parts), strict=True)))


def _gaps(prefill: Prefill, lengths: Sequence[int]) -> list[int]:
    """The positions to leave empty before each row."""
    room = room_after(prefill)
    widest = GAP if room is None else min(GAP, room - max(lengths))
    return [n % 2 * (n * 7 % 11) * widest // 10 for n in range(len(lengths))]  # tenths, in a scattered order


class _Layout:
    """Rows that lie end to end, as a padded batch and back. `depths` is how far after the context each token stands."""

    def __init__(self, lengths: Sequence[int], depths: Sequence[int], device: torch.device) -> None:
        index, present = padded_rows(lengths, torch.device("cpu"))
        self.index, self.depths = sent(index, device), sent(depths, device)
        self.real = sent(present.flatten().nonzero()[:, 0], device)


def _attention(
    tensors: Sequence[Tensor], layout: _Layout, entries: Entries, ends: Sequence[int] | None, params: AttentionParams
) -> Attended:
    """The tensors are the queries [H, G, T, d], and the rows' own keys and values [H, T, d]."""
    queries = tensors[0]
    heads, group, count, _ = queries.shape
    own = _own_part(tensors, layout, entries.next_position, params)
    flat = queries.flatten(1, 2)[None]
    if ends is None:
        context = [attend_to_context(flat, entries, params, lambda: layout.depths.repeat(group))]
    else:
        runs = (ends, entries.lengths), ([0] * heads, ends)
        context = [_run_part(flat, entries, starts, stops, params) for starts, stops in runs]
    parts = [own, *([one[0].unflatten(1, (group, count)) for one in part] for part in context)]
    sinks = [] if params.sinks is None else [params.sinks.view(heads, group, 1).expand(-1, -1, count)]
    totals = torch.stack([*sinks, *(total for _, total in parts)]).float()
    total = totals.logsumexp(0)
    shares = (totals - total).exp_()
    weights = shares[len(sinks) :, ..., None]
    rest_output = own[0].float().mul_(weights[0])
    for (output, _), weight in zip(parts[1:-1], weights[1:-1], strict=True):
        rest_output.addcmul_(output, weight)
    output = parts[-1][0].float().mul_(weights[-1]).add_(rest_output)
    return Attended(flat.view_as(queries), output, total, shares[:-1].sum(0), rest_output)


def _own_part(tensors: Sequence[Tensor], layout: _Layout, first: int, params: AttentionParams) -> Part:
    """Each row's attention to itself. A token of depth 0 stands at position `first`."""
    queries, keys, values = tensors
    shape, mask = queries.shape[:2], None
    if params.window is not None:
        steps = torch.arange(layout.index.shape[1], device=keys.device)
        distance, reach = steps[:, None] - steps, params.reach(layout.depths[layout.index] + first)
        mask = hide((distance < 0) | (distance >= reach[..., None]))[None]
    q, k, v = (
        part.expand(*shape, -1, -1).index_select(2, layout.index.flatten()).view(-1, *layout.index.shape, part.shape[3])
        for part in (queries, keys[:, None], values[:, None])
    )
    output, total = (
        part.flatten(1, 2).index_select(1, layout.real).unflatten(0, shape)
        for part in attend_part(q, k, v, params, mask, causal=mask is None)
    )
    return output, total


def _run_part(
    queries: Tensor, entries: Entries, starts: Sequence[int], stops: Sequence[int], params: AttentionParams
) -> Part:
    """Attention of queries [1, H, Q, d] to each head's entries from `starts` to `stops`, which are not copied."""
    parts = []
    for heads, span in _equal_runs(entries, starts, stops):
        own, count = queries[:, heads], heads.stop - heads.start
        if span.start == span.stop:
            nothing = own.new_full(own.shape[:3], HIDDEN, dtype=torch.float32)
            parts.append((own.new_zeros(*own.shape[:3], entries.values.shape[1]), nothing))
            continue
        rows = slice(entries.offsets[heads.start], entries.offsets[heads.stop])
        keys, values = (
            part[rows].unflatten(0, (1, count, -1))[:, :, span].to(own.dtype) for part in (entries.keys, entries.values)
        )
        bias = None if entries.bias is None else entries.bias[rows].view(1, count, 1, -1)[..., span]
        parts.append(attend_part(own, keys, values, params, bias))
    return join(parts, 1)


def _equal_runs(entries: Entries, starts: Sequence[int], stops: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Neighbouring heads that have the same length and the same run, and that run."""
    first = 0
    for (_, start, stop), heads in groupby(zip(entries.lengths, starts, stops, strict=True)):
        last = first + len(list(heads))
        yield slice(first, last), slice(start, stop)
        first = last
