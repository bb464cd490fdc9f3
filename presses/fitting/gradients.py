"""The logits of rows that follow a context, with gradients to its entries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvpress_like.backends.reference.partial import attend, attend_to_context, hide, merge
from kvpress_like.model.attention import Call, MixerState
from kvpress_like.prefill import Prefill


def row_logits(prefill: Prefill, rows: Sequence[tuple[Sequence[int], int]]) -> Sequence[Tensor]:
    """For each row of tokens, the logits after so many of its last ones. The rows share one pass, end to end."""
    runner, first = prefill.runner, prefill.next_position
    ids, steps, wanted = list[int](), list[int](), list[int]()
    for tokens, count in rows:
        ids += tokens
        steps += range(len(tokens))
        wanted += range(len(ids) - count, len(ids))

    def attention(index: int, call: Call) -> Tensor:
        (queries, keys, values), params = call.tensors(), runner.params(index, call)
        heads, group, count, _ = queries.shape
        # The fused kernels give their log-sums no gradient. They stand aside for queries that need one.
        flat = queries.flatten(1, 2)[None].clone().requires_grad_()
        depths, order = torch.tensor(steps, device=keys.device)[:, None], torch.arange(count, device=keys.device)
        distance = order[:, None] - order
        reach = depths + 1 if params.window is None else (depths + 1).clamp(max=params.reach(depths + first))
        mask = hide((distance < 0) | (distance >= reach)).repeat(1, 1, group, 1)
        own = attend(flat, keys[None], values[None], params, mask)
        past = attend_to_context(flat, prefill.layers[index], params, lambda: depths[:, 0].repeat(group))
        sinks = None if params.sinks is None else params.sinks.view(heads, group).repeat_interleave(count, 1)
        return merge([own, past], sinks)[0].unflatten(1, (group, count))

    states = [MixerState(len(tokens), prefill.state) for tokens, _ in rows]
    positions, lengths = [first + step for step in steps], [(len(ids), prefill.rope_length)]
    return runner.logits(ids, positions, wanted, lengths, attention, states).split([count for _, count in rows])
