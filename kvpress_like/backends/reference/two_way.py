"""The attention of an image's tokens on a model, such as Gemma 3, where they all see one another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kv.entries import Entries
from ...model.attention import AttentionParams
from .partial import attend, hide


def attend_both_ways(
    causal: Tensor, queries: Tensor, entries: Entries, params: AttentionParams, first: int, images: Sequence[slice]
) -> Tensor:
    """The `causal` output [H, G, T, dv] of the tokens from position `first` on, with that of `images` done again."""
    output, positions = causal.clone(), entries.original_positions()
    heads = zip(*(part.split(entries.lengths) for part in (entries.keys, entries.values, positions)), strict=True)
    biases = None if entries.bias is None else entries.bias.split(entries.lengths)
    for head, (keys, values, held) in enumerate(heads):
        for span in images:
            own = torch.arange(first + span.start, first + span.stop, device=held.device)[:, None]
            end = len(held) - queries.shape[2] + span.stop
            mask = hide(own - held[:end] >= (params.window or first + span.stop))
            mask = mask if biases is None else mask + biases[head][:end]
            k, v = (part[:end].expand(1, queries.shape[1], -1, -1) for part in (keys, values))
            output[head, :, span] = attend(queries[None, head, :, span], k, v, params, mask[None, None])[0][0]
    return output
