"""Many queries of one sequence against ragged heads: a prefill chunk, a replay, or a step under a decode-time press."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...kv.entries import Entries
from ...model.attention import AttentionParams, sdpa_suits, without_cudnn
from .partial import Part, attend, hide, merge

MASKED_BLOCK = 512  # queries that share one explicit mask


def attend_causally(
    queries: Tensor, entries: Entries, params: AttentionParams, fused: Callable[..., Part] = attend
) -> Tensor:
    """Queries [H, G, T, d], whose own T entries end each head, give [H, G, T, dv].

    `fused` stands in for `partial.attend` where there is no mask.
    """
    outputs = []
    for heads, keys, values, bias in entries.blocks:
        sinks = None if params.sinks is None else params.sinks.view(len(queries), -1, 1)[heads]
        bias = None if bias is None else bias.transpose(0, 1)
        given = queries[heads], keys.transpose(0, 1), values.transpose(0, 1), bias, sinks, params
        plain = params.window is None and not queries.requires_grad
        outputs.append(
            _split(*given, fused) if plain else _masked(*given, entries.block_ages(heads), entries.next_position)
        )
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _split(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    params: AttentionParams,
    fused: Callable[..., Part],
) -> Tensor:
    """The past needs no mask and the new tokens a square causal one, which the fused kernel has."""
    _, group, count, _ = queries.shape
    past = keys.shape[2] - (count if count > 1 else 0)
    parts = []
    if past:
        given = queries.flatten(1, 2)[:, None], keys[:, :, :past], values[:, :, :past], params
        output, total = fused(*given) if bias is None else attend(*given, bias[..., :past])
        parts.append((output[:, 0].unflatten(1, (group, count)), total[:, 0].unflatten(1, (group, count))))
    if count > 1:
        new_keys, new_values = (part[:, :, past:].expand(-1, group, -1, -1) for part in (keys, values))
        parts.append(fused(queries, new_keys, new_values, params, causal=True))
    return merge(parts, sinks)


def _masked(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    params: AttentionParams,
    ages: Tensor,
    end: int,
) -> Tensor:
    """Blocks of queries under explicit masks: for windows, and for gradients, which the fused log-sums lack.

    `ages` [h or 1, N] says how far each entry stands before `end`, the position after the last query.
    """
    (_, group, count, _), length = queries.shape, keys.shape[2]
    window = params.window or length
    if params.window is None:
        ages = torch.arange(length, 0, -1, device=keys.device)[None]
    outputs = []
    for first in range(0, count, MASKED_BLOCK):
        block = queries[:, :, first : first + MASKED_BLOCK]
        begin = length - count + first
        seen = slice(max(0, begin - window + 1), begin + block.shape[2])
        own = ages[:, begin : seen.stop, None]
        distance, reach = ages[:, None, seen] - own, length if params.window is None else params.reach(end - own)
        mask = hide((distance < 0) | (distance >= reach))[:, None]
        if bias is not None:
            mask = mask + bias[..., seen]
        k, v = (part[:, :, seen].expand(-1, group, -1, -1) for part in (keys, values))
        plain = params.softcap is None and sinks is None and block.shape[-1] == k.shape[-1]
        if queries.requires_grad and plain and sdpa_suits(queries):
            with without_cudnn:
                outputs.append(scaled_dot_product_attention(block, k, v, mask.to(block.dtype), scale=params.scaling))
        else:
            outputs.append(merge([attend(block, k, v, params, mask)], sinks))
    return torch.cat(outputs, 2)
