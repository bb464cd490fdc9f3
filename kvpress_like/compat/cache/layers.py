"""What a pressed layer of a Transformers cache holds, and the one way of writing it: `store`.

Each has a note, `Kept`, of its entries. If its heads and rows are all alike it stays Transformers' own layer, which
holds the keys and values. Otherwise a `RaggedLayer` takes its place, and they are in the note.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.cache_utils import (
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
    StaticLayer,
)

from ...backends import attention
from ...internals.transformers import dequantized, empty_layer, is_quantized
from ...kv.entries import Entries
from ...model.attention import AttentionParams, Call
from ...model.layers.probe import LayerSpec
from ...model.runner import Runner, own_settings
from .intercept import intercept, this_thread

KEPT = "kvpress_like_kept"


@dataclass(frozen=True, eq=False)
class Held:
    """One batch row of a pressed layer."""

    entries: Entries
    """Its keys and values have no channels if they are held elsewhere: by a dense layer, or in `packed`."""
    n_read: int
    """The tokens that the row has read, `tail` included and padding not."""
    packed: Any = None
    """A quantised layer that holds the entries end to end."""
    tail: tuple[Tensor, Tensor] | None = None
    """Keys and values [H, t, d] of the tokens read since. A dense layer holds its own."""

    @property
    def n_tail(self) -> int:
        return 0 if self.tail is None else self.tail[0].shape[1]

    @property
    def next_position(self) -> int:
        return self.entries.next_position + self.n_tail

    def whole(self) -> Entries:
        entries = self.entries
        if self.packed is not None:
            keys, values = (part[0, 0, : len(entries.keys)] for part in dequantized(self.packed))
            entries = replace(entries, keys=keys, values=values)
        return entries if self.tail is None else entries.extended(*self.tail, self.n_read - self.n_tail)

    def extended(self, keys: Tensor, values: Tensor) -> "Held":
        n_read = self.n_read + keys.shape[1]
        if self.tail is not None:
            keys, values = torch.cat([self.tail[0], keys], 1), torch.cat([self.tail[1], values], 1)
        return replace(self, n_read=n_read, tail=(keys, values))

    def cropped(self, count: int) -> "Held":
        assert self.tail is not None
        return replace(self, n_read=self.n_read - count, tail=(self.tail[0][:, :-count], self.tail[1][:, :-count]))

    def stripped(self) -> "Held":
        nothing = self.entries.keys.new_empty(len(self.entries.keys), 0)
        return Held(replace(self.entries, keys=nothing, values=nothing), self.n_read)


@dataclass(frozen=True, eq=False)
class Kept:
    """What a press left in a cache layer."""

    rows: Sequence[Held] = ()
    columns: int = 0
    """The tokens that the batch had read, padding included."""
    moved: bool = False
    """Whether the text goes on from another position than its caller has counted to."""


def kept_of(layer: Any) -> Kept | None:
    kept = vars(layer).get(KEPT)
    return kept if kept is not None and kept.rows else None


def columns(layer: Any) -> int:
    """The tokens that a cache layer has read, evicted ones and padding included."""
    kept = kept_of(layer)
    if kept is None or isinstance(layer, RaggedLayer):
        return int(layer.get_seq_length()) if kept is None else kept.columns
    return kept.columns + int(layer.get_seq_length()) - kept.rows[0].entries.lengths[0]


def store(cache: Any, runner: Runner, spec: LayerSpec, kept: Kept, ragged: bool) -> None:
    """Densely if the heads and rows are all alike, as the model's own attention can then read them."""
    layer, rows = cache.layers[spec.index], [held.entries for held in kept.rows]
    offloading = getattr(cache, "offloading", False)
    if not (ragged or isinstance(layer, RaggedLayer) or spec.window is not None) and alike(rows):
        refill(layer, *stacked(rows))
        note(layer, kept)
        if offloading:
            layer.offload()
        return
    if offloading:
        raise ValueError("an offloaded cache holds only heads and rows of one length: use DynamicCache()")
    if not isinstance(layer, RaggedLayer):
        kind = RaggedHybridLayer if isinstance(layer, LinearAttentionLayer) else RaggedLayer
        readers = [one.index for one in runner.specs if spec.index in (one.index, one.source)]
        layer = cache.layers[spec.index] = kind(layer, readers, spec.window)
    layer.hold(kept)


def alike(rows: Sequence[Entries]) -> bool:
    """Whether they fit one tensor, and plain attention."""
    lengths = {length for one in rows for length in one.lengths}
    return len(lengths) <= 1 and 0 not in lengths and all(one.bias is None for one in rows)


def stacked(rows: Sequence[Entries]) -> tuple[Tensor, Tensor]:
    """The keys and values [B, H, n, d] of rows that are alike. One row is not copied."""
    _, keys, values, _ = zip(*(one.blocks[0] for one in rows), strict=True)
    return (keys[0], values[0]) if len(rows) == 1 else (torch.cat(keys), torch.cat(values))


def note(layer: Any, kept: Kept) -> None:
    """Say which entries a dense layer holds."""
    setattr(layer, KEPT, replace(kept, rows=[held.stripped() for held in kept.rows]))


def refill(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Make a dense layer hold just these keys and values [B, H, n, d], quantised if it quantises."""
    if is_quantized(layer):
        empty_layer(layer)
        layer.update(keys, values)
        return
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if hasattr(layer, "cumulative_length"):  # a sliding layer whose window is too long to matter
        layer.cumulative_length = keys.shape[2]


def lay_out(cache: Any, config: Any) -> None:
    """Ready an empty cache for a prefill. A bare `DynamicCache()` gets the kinds of layer that the model has."""
    if any(isinstance(layer, StaticLayer) for layer in cache.layers):
        raise ValueError(f"a {type(cache).__name__} has a fixed size: use a DynamicCache or a QuantizedCache")
    cache.layers = [layer.blank() if isinstance(layer, RaggedLayer) else layer for layer in cache.layers]
    if cache.layer_class_to_replicate is DynamicLayer:
        layers = DynamicCache(config=config).layers
        if any(type(layer) is not DynamicLayer for layer in layers):
            cache.layers, cache.layer_class_to_replicate = layers, None


class RaggedLayer(DynamicLayer):
    """A layer whose heads, or batch rows, have different lengths. It takes over the settings of the one it replaces.

    The model's own attention cannot read it. So its `update` hands the new keys straight back, and intercepts the
    attention call that follows. It therefore works outside `with press(model)` too, with any copy of the model.
    """

    def __init__(self, layer: Any, readers: Sequence[int], window: int | None) -> None:
        """`readers` are the numbers of its model layer and of the later ones that share its keys."""
        empty_layer(layer)
        self.__dict__.update(vars(layer))
        self.kind: Any = type(layer)
        self.settings = [name for name in vars(layer) if name != KEPT]
        self.readers, self.window, self.is_sliding, self.is_initialized = readers, window, layer.is_sliding, True
        self.hold(Kept())

    def blank(self) -> Any:
        """An empty layer of the kind that it replaced."""
        layer = object.__new__(self.kind)
        vars(layer).update({name: vars(self)[name] for name in self.settings})
        layer.is_initialized = False
        return layer

    def hold(self, kept: Kept) -> None:
        self.kvpress_like_kept = replace(kept, rows=[self._compact(held) for held in kept.rows])
        self.n_croppable, self.awaited = 0, False

    def _compact(self, held: Held) -> Held:
        held = replace(held, entries=held.entries.settled(keep_marks=True))
        if not is_quantized(self.kind) or not (count := len(held.entries.keys)):
            return held
        packed = self.blank()
        # A whole number of groups, whichever way the backend cuts them.
        index = torch.arange(count + -count % getattr(packed, "q_group_size", 1)).clamp(max=count - 1)
        packed.update(held.entries.keys[index][None, None], held.entries.values[index][None, None])
        return replace(held.stripped(), packed=packed)

    def rows(self) -> list[Entries]:
        return [held.whole() for held in self.kvpress_like_kept.rows]

    @property
    def lengths(self) -> list[tuple[int, ...]]:
        """For each batch row, the entries of each head."""
        return [tuple(n + held.n_tail for n in held.entries.lengths) for held in self.kvpress_like_kept.rows]

    def extend(self, keys: Tensor, values: Tensor, real: Tensor) -> list[Entries]:
        """Add keys and values [B, H, T, d] where `real` [B, T], and give what their queries attend to."""
        kept = self.kvpress_like_kept
        before = kept.rows or [Held(Entries.whole(keys[0, :, :0], values[0, :, :0], 0), 0)] * len(keys)
        if len(keys) != len(before):
            raise ValueError(f"the cache holds a batch of {len(before)}, and the model was given {len(keys)}")
        rows = [held.extended(keys[b][:, real[b]], values[b][:, real[b]]) for b, held in enumerate(before)]
        kept = self.kvpress_like_kept = Kept(rows, kept.columns + keys.shape[2], kept.moved)
        self.awaited, self.n_croppable = False, self.n_croppable + keys.shape[2] if real.all() else 0
        seen = self.rows()
        # The tail joins the rest once it fills the window, or is due to be quantised.
        limit = self.window or getattr(self, "residual_length", None)
        if limit is not None and max(held.n_tail for held in rows) >= limit:
            whole = (entries.windowed(self.window) for entries in seen)
            self.hold(replace(kept, rows=[Held(one, held.n_read) for one, held in zip(whole, rows, strict=True)]))
        return seen

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if this_thread.call is None:  # otherwise our hooks have intercepted the call already
            if self.awaited:
                raise ValueError("this cache was left half updated by a call that failed: compress the context again")
            self.awaited = True
            intercept(self.readers[0], self._attend)
        return keys, values

    def _attend(self, first: Call, own: Callable[..., Any]) -> tuple[Tensor, Tensor | None]:
        kept, (batch, _, count, _) = self.kvpress_like_kept, first.query.shape
        if kept.moved and len({held.next_position for held in kept.rows}) > 1:
            self.awaited = False
            raise ValueError("the press has moved each row's keys by another amount: go on inside `with press(model)`")
        # Once positions have moved, the caller's mask no longer lines up with them.
        real = real_tokens(None if kept.moved else first.mask, batch, count, first.query.device)
        rows = self.extend(first.key, first.value, real)

        def attend(call: Call, own: Callable[..., Any]) -> tuple[Tensor, Tensor | None]:
            if call.key is not first.key and not call.key.to(first.key.device).equal(first.key):
                return call.run(own)  # left over from a call that was interrupted
            return attend_rows(call.query, rows, real, call.params(self.window)), None

        for number in self.readers[1:]:
            intercept(number, attend)
        return attend(first, own)

    def _padded(self, name: str) -> Tensor | None:
        rows = self.rows()
        heads = [head for entries in rows for head in getattr(entries, name).split(entries.lengths)]
        return pad_sequence(heads, True, padding_side="left").unflatten(0, (len(rows), -1)) if rows else None

    def _refuse(self, value: Any) -> None:
        raise ValueError("this cache layer has heads or rows of different lengths, so its tensors cannot be replaced")

    keys = property(lambda self: self._padded("keys"), _refuse, doc="A copy [B, H, N, d]; shorter heads start with 0.")
    values = property(lambda self: self._padded("values"), _refuse)

    def get_seq_length(self) -> int:
        """Where the text goes on: the tokens read, evicted or not."""
        kept = self.kvpress_like_kept
        return max(held.next_position for held in kept.rows) if kept.moved else kept.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, self.get_seq_length()

    def batch_select_indices(self, indices: Any) -> None:
        if (kept := self.kvpress_like_kept).rows:
            chosen = torch.arange(len(kept.rows))[torch.as_tensor(indices).cpu()].tolist()
            self.kvpress_like_kept = replace(kept, rows=[kept.rows[i] for i in chosen])

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.kvpress_like_kept.rows)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        kept = self.kvpress_like_kept
        count = -tokens_to_remove if tokens_to_remove <= 0 else max(0, self.get_seq_length() - tokens_to_remove)
        if count > self.n_croppable or (count and isinstance(self, RaggedHybridLayer)):
            raise ValueError(f"the cache cannot take back {count} tokens: they have been compressed")
        if count:
            self.kvpress_like_kept = Kept([held.cropped(count) for held in kept.rows], kept.columns - count, kept.moved)
            self.n_croppable -= count

    def reset(self) -> None:
        """The next press turns it back into the kind of layer that it replaced."""
        self.hold(Kept())


class RaggedHybridLayer(RaggedLayer, LinearAttentionAndFullAttentionLayer):
    """For a layer that also holds a recurrent state."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        LinearAttentionLayer.reorder_cache(self, beam_idx)

    def reset(self) -> None:
        super().reset()
        LinearAttentionLayer.reset(self)


def attend_rows(queries: Tensor, rows: Sequence[Entries], real: Tensor, params: AttentionParams) -> Tensor:
    """Queries [B, H·G, T, d], whose entries end each row where `real` [B, T], give [B, T, H·G, dv]; 0 on padding."""
    batch, heads, count, _ = queries.shape
    output = queries.new_zeros(batch, count, heads, rows[0].values.shape[1])
    real = real[:, -count:].to(queries.device)  # layers that share keys may run on the last tokens alone
    for b, (entries, own) in enumerate(zip(rows, real, strict=True)):
        if own.any():
            grouped = queries[b][:, own].unflatten(0, (len(entries.lengths), -1))
            with own_settings(queries.device):
                result = attention.attend(grouped.to(entries.keys.dtype), entries, params)
            output[b, own] = result.flatten(0, 1).transpose(0, 1).to(output.dtype)
    return output


def real_tokens(mask: Any, batch: int, count: int, device: torch.device) -> Tensor:
    """[B, T]: which of the last T tokens are not padding, from a mask in any of Transformers' forms."""
    if isinstance(mask, dict):
        mask = mask.get("full_attention")
    if mask is None:
        return torch.ones(batch, count, dtype=torch.bool, device=device)
    if not isinstance(mask, Tensor):  # flex attention's
        steps, rows = torch.arange(count, device=device), torch.arange(batch, device=device)[:, None]
        return mask.mask_mod(rows, rows * 0, steps, steps + mask.shape[-1] - count).expand(batch, -1)
    if mask.dim() == 2:
        return mask[:, -count:].to(device, torch.bool)
    own = mask[:, 0, :, -count:].diagonal(dim1=1, dim2=2)
    return (own > torch.finfo(own.dtype).min if own.is_floating_point() else own).to(device).expand(batch, -1)
