"""One attention block's call on a `Cache`: its entries as our layers, and writing a press's result back."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...backends.reference import ReferenceBackend
from ...compress.limits import check_grid
from ...compress.method import Method
from ...compress.pressing import PER_LAYER, after_layer, after_prefill, after_step
from ...internals.transformers import STORED_TENSORS, attention_name, is_quantized
from ...kv.config import CompressionConfig
from ...kv.entries import PLACE, Entries, owned
from ...kv.needs import Needs
from ...layer import Layer, Tokens
from ...model.attention import Call, without_cudnn
from ...model.layers.mixers import state_in
from ...model.layers.temperature import reads_cache_length
from ...model.runner import own_settings
from ...prefill import Prefill
from ...support.namesakes import theirs
from ...utils import extract_keys_and_values
from ..matching import ordered, traced, unmasked
from .layers import Held, Kept, RaggedLayer, attend_rows, columns, kept_of, note, refill, store
from .model_call import ModelCall, PressScope


class LayerCall:
    def __init__(self, model_call: ModelCall, i: int, cache: Any, call: Call | None = None) -> None:
        """`i` is the layer's place in the runner's specs. Without a `call`, it looks at the cache between calls."""
        self.model_call, self.i, self.cache, self.call = model_call, i, cache, call
        self.spec, self.site = model_call.runner.specs[i], model_call.runner.site(i, model_call.rope_length, call)
        self.index = self.spec.index if self.spec.source is None else self.spec.source
        self._entries: list[Entries] | None = None
        self._stamp = self._tensors()

    @property
    def stored(self) -> Any:
        return self.cache.layers[self.index]

    @property
    def pressable(self) -> bool:
        return self.spec.window is None and self.spec.source is None

    def attend(self, own: Callable[..., Any]) -> tuple[Tensor, Tensor | None]:
        """The block's attention: the model's own wherever its mask still fits the layer."""
        call, model_call = self.call, self.model_call
        assert call is not None
        rows = None
        if self.spec.source is not None:
            rows = model_call.shared.get(self.spec.source)
        elif isinstance(self.stored, RaggedLayer):
            rows = self._entries = self.stored.extend(call.key, call.value, model_call.real.to(call.key.device))
        elif model_call.pressed and not self._fits(call):
            rows = [self.layer(b).pack() for b in range(len(call.query))]
        if rows is None:
            with nullcontext() if model_call.prefilling else without_cudnn:
                return call.run(own)
        if any(spec.source == self.spec.index for spec in model_call.runner.specs):
            model_call.shared[self.spec.index] = rows
        return attend_rows(call.query, rows, model_call.real, self.site.params), None

    def _fits(self, call: Call) -> bool:
        if self.spec.window is not None:
            return bool(getattr(self.stored, "is_sliding", False))  # its mask is then sized by layers of its own kind
        if self.model_call.padded:
            return False
        if call.mask is None:
            return call.query.shape[2] == 1 or "flash" in attention_name(call.module.config)
        return call.mask.shape[-1] == call.key.shape[2] != call.query.shape[2]

    def _tensors(self) -> list[Any]:
        return [vars(self.stored).get(name) for name in STORED_TENSORS]

    @cached_property
    def rows(self) -> list[Layer]:
        """Each batch row as the cache holds it: perhaps out of order, and with padding at position −1."""
        if isinstance(self.stored, RaggedLayer):
            return [Layer.of(self.site, entries) for entries in self._entries or self.stored.rows()]
        call = self.call
        keys, values = (call.key, call.value) if call else extract_keys_and_values(self.cache, self.index)
        keys, values = keys.to(self.spec.dtype), values.to(self.spec.dtype)  # under autocast they may be of two others
        return [self._dense_row(b, keys[b].detach(), values[b].detach()) for b in range(len(keys))]

    def _dense_row(self, b: int, keys: Tensor, values: Tensor) -> Layer:
        """The entries that the layer's note describes, if it has one, and then the tokens read since."""
        kept, n_read, (heads, length, _) = kept_of(self.stored), self.model_call.n_read[b], keys.shape
        count = length - (kept.rows[b].entries.lengths[0] if kept else 0)
        real = self.model_call.real_since(count)[b].to(keys.device)
        steps = real.cumsum(0) - 1 - real.sum()  # the latest token's is −1
        positions = (steps + n_read).where(real, -1)
        if kept is None:
            given = self.model_call.places[b, -count:].to(keys.device)
            latest = given[real[-len(given) :]]
            end = int(latest[-1]) + 1 if len(latest) else n_read
            places = torch.cat([(steps + end)[: -len(given)], given])
            marks = {} if places[real].equal(positions[real]) else {PLACE: places.int().expand(heads, -1)}
            return Layer(self.site, keys, values, positions.expand(heads, -1), (length,) * heads, end, None, marks)

        def grown(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old, new.to(old.dtype).expand(heads, -1)], 1)

        old = Layer.of(self.site, kept.rows[b].entries)
        end = old.next_position + int(real.sum())
        marks = {name: grown(mark, (steps + end) * (name == PLACE)) for name, mark in old.marks.items()}
        return Layer(self.site, keys, values, grown(old.positions, positions), (length,) * heads, end, None, marks)

    def layer(self, b: int) -> Layer:
        """Row b as a press sees it."""
        row = self.rows[b]
        return ordered(row.keep(row.positions >= 0) if self.model_call.padded else row)

    def with_tokens(self, b: int) -> Layer:
        model_call, call = self.model_call, self.call
        assert call is not None
        own = model_call.real[b].to(call.query.device) if model_call.padded else slice(None)
        queries = call.query[b].detach().to(self.spec.dtype)[:, own].unflatten(0, (self.spec.n_heads, -1))
        hidden = call.block_kwargs["hidden_states"][b].detach().to(self.spec.dtype)[own]
        places = model_call.places[b].to(queries.device)[own]
        positions = torch.arange(model_call.n_read[b] - len(places), model_call.n_read[b], device=places.device)
        kwargs = call.block_kwargs if len(call.query) == 1 and not model_call.padded else {}
        tokens = Tokens(queries, hidden, positions, places, kwargs)
        return replace(self.layer(b), new=tokens, seed=model_call.scope.seed)

    def holds_what_it_attends_to(self) -> bool:
        """Not so where the cache holds latents, from which the block makes its keys."""
        shape = extract_keys_and_values(self.cache, self.index)[0].shape
        return (shape[1], shape[3]) == (self.spec.n_heads, self.spec.key_size)

    @property
    def needs_ragged(self) -> bool:
        """Whether even an untouched layer cannot stay dense beside pressed ones."""
        dense = not isinstance(self.stored, RaggedLayer)
        return dense and (reads_cache_length(self.model_call.runner.config) or not self.holds_what_it_attends_to())

    def write(self, layers: Sequence[Layer], ragged: bool = False) -> None:
        ragged = ragged or self.needs_ragged or self.model_call.padded
        store(self.cache, self.model_call.runner, self.spec, self._kept(layers), ragged)
        self.rows, self._stamp = list(layers), self._tensors()

    def _kept(self, rows: Sequence[Layer]) -> Kept:
        before, model_call = kept_of(self.stored), self.model_call
        astray = any(new.next_position != old.next_position for new, old in zip(rows, self.rows, strict=True))
        held = [Held(row.pack(), n) for row, n in zip(rows, model_call.n_read, strict=True)]
        return Kept(held, model_call.columns, astray or model_call.moved or (before is not None and before.moved))

    def press(self, press: Method) -> None:
        call = self.model_call
        if call.prefilling and press.needs & (Needs.CONTEXT | Needs.NEW_POSITIONS):
            call.finishers[id(theirs(press))] = press
        before = [self.with_tokens(b) for b in range(call.batch)]
        after = list(before)
        for b, layer in enumerate(before):
            if len(layer.tokens) and not call.prefilling:
                after[b] = after_step(press, layer, call.states.setdefault((id(theirs(press)), self.i, b), {}))
            elif len(layer.tokens) and (own := call.prepared(press, b)).needs & PER_LAYER:
                after[b] = after_layer(CompressionConfig(theirs(own)), layer)
        if after != before or (call.prefilling and call.moved) or self.needs_ragged:
            self.write([replace(layer, new=None) for layer in after])

    def reconcile(self, module: Any) -> None:
        """Catch up with a user's hook, which may have replaced the layer's tensors or listed entries to mask."""
        masked = vars(module).pop("masked_key_indices", None)
        replaced = any(now is not then for now, then in zip(self._tensors(), self._stamp, strict=True))
        if replaced:
            if not self.holds_what_it_attends_to():
                raise ValueError(f"{type(module).__name__} caches latents, which a forward_hook cannot press")
            keys, values = extract_keys_and_values(self.cache, self.index)
            if not is_quantized(self.stored):
                keys, values = owned(keys), owned(values)  # a slice would keep all the rest alive
                refill(self.stored, keys, values)
            self.rows = [traced(*row) for row in zip(self.rows, keys, values, strict=True)]
            self._stamp = self._tensors()
        if masked is not None and len(masked[0]):
            self.rows = [self._unmasked(b, row, masked) for b, row in enumerate(self.rows)]
        elif not replaced:
            return
        elif not self.model_call.padded and not reads_cache_length(self.model_call.runner.config):
            # The tensors keep the hook's order, which whatever it remembers about them may rely on.
            note(self.stored, self._kept(self.rows))
            return
        self.write([self.layer(b) for b in range(len(self.rows))])

    def _unmasked(self, b: int, row: Layer, masked: Any) -> Layer:
        if not isinstance(self.stored, RaggedLayer):
            return row.keep(unmasked(masked, b, row.positions.shape, row.keys.device))
        # kvpress would still hold every entry, so the indices count all the tokens read.
        kept = unmasked(masked, b, (len(row.lengths), self.model_call.columns), row.keys.device)
        return row.keep(kept.gather(1, row.positions + self.model_call.columns - self.model_call.n_read[b]))


def finish(call: ModelCall, press: Method) -> Mapping[str, Any]:
    """Let the press see all layers of each row of a finished prefill. Gives the first row's report."""
    runner, scope, whole = call.runner, call.scope, bool(press.needs & Needs.CONTEXT)
    prompts: Any = scope.prompts() if whole else None
    layers = [LayerCall(call, i, call.cache) for i in range(len(runner.specs))]
    before, after = [], []
    with torch.inference_mode(False), torch.no_grad(), own_settings(call.device):
        for b in range(call.batch):
            ids = [0] * call.n_read[b] if call.ids is None else call.ids[b][call.real[b]].tolist()
            check_grid(runner, CompressionConfig(press), ids)
            has_ids = call.ids is not None and not runner.after_images(ids)
            before.append([_plain(one.layer(b).pack().windowed(one.spec.window)) for one in layers])
            opening = _n_opening(prompts, ids) if scope.n_opening is None else scope.n_opening
            state = state_in(call.cache, b)
            prefill = Prefill(runner, ReferenceBackend(runner), prompts, ids, before[b], 0, opening, call.rope_length)
            prefill = replace(prefill, seed=scope.seed, progress=scope.progress, state=state, has_ids=has_ids)
            after.append(after_prefill(CompressionConfig(call.prepared(press, b)), prefill))
        for i, one in enumerate(layers):
            changed = any(new.layers[i] is not old[i] for old, new in zip(before, after, strict=True))
            if changed and one.spec.source is None:
                if one.spec.chunked:
                    name = type(runner.model).__name__
                    raise ValueError(
                        f"{type(press).__name__} moves positions, which {name}'s attention chunks forbid on a "
                        f"Transformers Cache: use the pipeline, without cache="
                    )
                one.write([Layer.of(one.site, prefill.layers[i]) for prefill in after])
    return after[0].report


def settle(scope: PressScope) -> None:
    """The model builds one mask for all its layers, so without our hooks they must be all alike or all ragged."""
    for cache, call in list(scope.calls.items()):
        specs = call.runner.specs
        own = [i for i in call.runner.pressed if specs[i].source is None]
        layers = [cache.layers[specs[i].index] for i in own if specs[i].index < len(cache.layers)]
        current = len(layers) == len(own) and all(columns(layer) == call.columns for layer in layers)
        dense = [i for i, layer in zip(own, layers, strict=False) if not isinstance(layer, RaggedLayer)]
        alike = dense == own and not call.padded and len({layer.get_seq_length() for layer in layers}) == 1
        for i in dense if current and any(map(kept_of, layers)) and not alike else ():
            one = LayerCall(call, i, cache)
            one.write([one.layer(b) for b in range(call.batch)], ragged=True)


def _plain(entries: Entries) -> Entries:
    """A press may take gradients through them, which tensors made in inference mode forbid."""
    return entries.map(lambda part: part.clone() if part.is_inference() else part.detach())


def _n_opening(prompts: Any, ids: Sequence[int]) -> int:
    """How many of the first tokens are the chat template's; its last may have merged with the text."""
    opening = list(prompts.context("").token_ids) if prompts else []
    return min(len(ids), len(opening)) if opening[: max(1, len(opening) - 1)] == ids[: max(1, len(opening) - 1)] else 0
