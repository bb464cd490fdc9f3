"""Reading passages again at their own positions, after the entries that stand before them."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...backends import attention
from ...backends.reference.partial import attend, hide, merge
from ...kv.context import CompressedContext
from ...kv.entries import PLACE, Entries
from ...kv.segments import Layers, Segment
from ...model.attention import AttentionParams, Call
from ...model.runner import Runner, own_settings
from ...support.pausing import pause
from ..contexts import changed

OPENING = 32  # of the template's first tokens are read with them, since a fit has changed the attention sinks
SPARSE = 0.04  # fitted entries that are fewer than this share stand in for little of any one passage
LEAST_WEIGHT = 0.25  # of a weak match, against the best


def has_places(runner: Runner, context: CompressedContext) -> bool:
    """Whether each token still stands where it was read, and attention alone carries it to the question."""
    plain = not runner.mixers and not any(spec.window or spec.latent for spec in runner.specs)
    moved = context.next_position != context.n_tokens or any(PLACE in e.marks for e in context.layers.first.values())
    return plain and not moved and context.holds_entries and context.decode_press is None


def is_fitted(context: CompressedContext) -> bool:
    return any(entries.bias is not None for entries in context.layers.first.values())


def with_passages(runner: Runner, context: CompressedContext, spans: Sequence[range], start: int) -> CompressedContext:
    """For decoding only: the context and a segment more, with the entries that each head lacks of these tokens.

    `start` is where the template's opening ends.
    """
    opening = range(min(start, OPENING))
    ranks = dict(sorted((at, rank) for rank, span in (*enumerate(spans), (0, opening)) for at in span))
    positions, held, layers = [*ranks], context.layers, dict[int, Entries]()
    bias = _bias(torch.tensor([*ranks.values()]), context.kept) if is_fitted(context) else None

    def each_layer(layer: int, call: Call) -> Tensor:
        pause()
        (queries, keys, values), spec = call.tensors(), runner.specs[layer]
        stored = held[spec.index if spec.index in held or spec.source is None else spec.source]
        past, places = (
            runner.computed(stored.to(keys.device, stored.keys.dtype)),
            torch.tensor(positions).to(keys.device),
        )
        if spec.index in held:
            lacking = _lacking(keys, values, past, places, len(opening), bias)
            layers[spec.index] = runner.stored(layer, lacking)
        if layer == len(runner.specs) - 1:
            return runner.skip_rest(call)
        return _attend(queries, keys, values, past, places, runner.params(layer, call))

    ids = [context.token_ids[at] for at in positions]
    with own_settings(runner.device):
        runner.logits(ids, positions, [len(ids) - 1], [(len(ids), context.rope_length)], each_layer)
    shared = held.segments or (Segment(held.first),)
    return changed(context, layers=Layers(dict.fromkeys(held), (*shared, Segment(layers))))


def _bias(ranks: Tensor, kept: float) -> Tensor:
    """Fitted entries stand in for the evicted ones already, and the better the more there are. So a passage would count
    twice at its full weight, which is worth the error only for the best match."""
    return (LEAST_WEIGHT + (1 - LEAST_WEIGHT) / (1 + ranks) ** 2).log() + math.log(SPARSE / max(SPARSE, kept)) / 2


def _lacking(keys: Tensor, values: Tensor, past: Entries, places: Tensor, first: int, bias: Tensor | None) -> Entries:
    lacks = torch.stack([~torch.isin(places, head) for head in past.original_positions().split(past.lengths)])
    lacks[:, :first] = False
    positions, lengths = places.int().expand_as(lacks)[lacks], tuple(lacks.sum(1).tolist())
    bias = None if bias is None else bias.to(keys.device, torch.float32).expand_as(lacks)[lacks]
    return Entries(keys[lacks], values[lacks], lengths, past.next_position, positions, bias)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, past: Entries, places: Tensor, params: AttentionParams
) -> Tensor:
    """To each other, and to the earlier entries of other tokens. A head at a time, which bounds the mask."""
    heads, group = queries.shape[:2]
    keys, values = (one[:, None].expand(-1, group, -1, -1) for one in (keys, values))
    output, total = attention.attend_part(queries, keys, values, params, causal=True)
    outputs, positions = [], past.original_positions()
    for head, (first, end) in enumerate(pairwise(past.offsets)):
        parts = [(output[head : head + 1], total[head : head + 1])]
        if end > first:
            own = positions[first:end]
            mask = hide((own >= places[:, None]) | torch.isin(own, places))
            mask = mask if past.bias is None else mask + past.bias[first:end]
            keys, values = (one[first:end].expand(1, group, -1, -1) for one in (past.keys, past.values))
            parts.append(attend(queries[head : head + 1], keys, values, params, mask[None, None]))
        outputs.append(merge(parts, None if params.sinks is None else params.sinks.view(heads, -1, 1)[head]))
    return torch.cat(outputs)
