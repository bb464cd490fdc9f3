"""Many queries against ragged heads, by varlen FlashAttention: each KV head is a sequence with one KV head."""

import torch
from torch import Tensor

from ..attention.partial import Form
from ..entries import Entries


def supports(queries: Tensor, entries: Entries, form: Form) -> bool:
    plain = entries.bias is None and form.softcap is None and form.sinks is None and form.window is None
    size = queries.shape[-1]
    shaped = size == entries.values.shape[-1] and size % 8 == 0 and size <= 256 and queries.element_size() == 2
    return queries.is_cuda and plain and shaped and not queries.requires_grad


def attend(queries: Tensor, entries: Entries, form: Form) -> Tensor:
    """As `attention.causal.attend_causally`."""
    heads, _, count, _ = queries.shape
    starts = torch.tensor(
        [range(0, (heads + 1) * count, count), entries.offsets], dtype=torch.int32, device=queries.device
    )
    flat = queries.transpose(1, 2).flatten(0, 1)
    keys, values = entries.keys[:, None], entries.values[:, None]
    output = torch.ops.aten._flash_attention_forward(
        flat, keys, values, *starts, count, max(entries.lengths), 0.0, True, False, scale=form.scaling
    )[0]
    return output.unflatten(0, (heads, count)).transpose(1, 2)
