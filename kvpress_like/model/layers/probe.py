"""Finding out what a model's attention layers do, by running one token through them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...kv.quantized import StoredEntries
from ...support.errors import attempt
from ..attention import Call, Pass, route, running
from ..shadow import body_of, shadow_of
from .latent import has_latents, latent_sizes, watch_latents
from .rope import RopeLayout, find_layout, position_limit

PROBE = "kvpress_like_probe"
SHIFT = 7
MODEL_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RuntimeError, AssertionError)


@dataclass(frozen=True)
class LayerSpec:
    index: int
    """The model's own layer number."""
    name: str
    """The attention block's path in the model."""
    n_heads: int
    group: int
    key_size: int
    value_size: int
    scaling: float
    window: int | None
    softcap: float | None
    sinks: str | None
    """The attribute of the block that holds its sink logits."""
    rope: RopeLayout
    device: torch.device
    dtype: torch.dtype
    source: int | None = None
    """The earlier layer whose keys and values this one reads, if it has none of its own."""
    foreign: str | None = None
    """An input of its attention that ours would ignore."""
    chunked: bool = False
    """See `AttentionParams`."""
    latent: tuple[int, int] | None = None
    """The sizes of the RoPE key and of the latent that it makes its keys and values from, if it does."""
    holds_latents: bool = False
    """Whether the heads and sizes above are those of the latents: see `as_latents`."""

    @property
    def query_size(self) -> int:
        """The channels of a query beyond `key_size` multiply the values."""
        return self.key_size + self.holds_latents * self.value_size

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values."""
        return self.n_heads * (self.key_size + self.value_size) * self.dtype.itemsize

    def as_latents(self) -> "LayerSpec":
        """The layer as it is stored: one head, with the RoPE keys for keys and the latents for values."""
        assert self.latent is not None
        keys, values = self.latent
        latents = replace(self, n_heads=1, group=self.n_heads, key_size=keys, value_size=values, holds_latents=True)
        return replace(latents, rope=self.rope.without(self.key_size - keys))

    def fits(self, entries: StoredEntries) -> bool:
        found = len(entries.lengths), entries.keys.shape[1], entries.values.shape[1]
        return found == (self.n_heads, self.key_size, self.value_size)


def holders_of(specs: Sequence[LayerSpec]) -> list[int]:
    """For each layer, the place in `specs` of the layer that holds its entries: its source's, or else its own.

    A layer keeps a copy if its source has another window.
    """

    def holder(i: int, spec: LayerSpec) -> int:
        wanted = spec.source, spec.window
        return next((j for j, one in enumerate(specs) if (one.index, one.window) == wanted), i)

    return [i if spec.source is None else holder(i, spec) for i, spec in enumerate(specs)]


def _labelled_mask(local_size: int | None = None, device: Any = None, **kwargs: Any) -> Tensor:
    """Some models state a layer's window only in the mask they give it, so the probe's mask is the window."""
    return torch.full((1, 1, 1, 1), local_size or 0, device=device)


AttentionInterface.register(PROBE, route)
AttentionMaskInterface.register(PROBE, _labelled_mask)


@torch.no_grad()
def probe_layers(model: Any, device: torch.device) -> list[LayerSpec]:
    """The layers that call `AttentionInterface`, in the order they run."""
    shadow = shadow_of(model, PROBE)
    names = {module: name for name, module in shadow.named_modules()}
    for block in filter(has_latents, names):
        watch_latents(block)
    token = model.config.get_text_config().vocab_size // 2

    def calls_at(position: int) -> list[Call]:
        calls = []

        def attend(call: Call) -> Tensor:
            # A lone token attends to itself, so its keys depend on its position through RoPE alone.
            calls.append(call)
            return call.value.repeat_interleave(call.query.shape[1] // call.key.shape[1], 1).transpose(1, 2)

        ids, positions = torch.tensor([[[token]], [[position]]], device=device)
        with running(Pass(attend)):
            body_of(shadow)(input_ids=ids, position_ids=positions, use_cache=False)
        return calls

    for _ in range(2):  # an error counts against the model only if it comes again
        with attempt(*MODEL_ERRORS):
            calls, moved = calls_at(0), calls_at(SHIFT)
            specs = [_spec(model, i, names[call.module], call, moved[i]) for i, call in enumerate(calls)]
            return [replace(spec, source=_source(specs, calls, i)) for i, spec in enumerate(specs)]
    return []  # it computes attention in a way of its own, which the probe's name or mask has upset


def _source(specs: list[LayerSpec], calls: list[Call], i: int) -> int | None:
    keys, values = calls[i].key, calls[i].value
    if not values.any():  # a padding token's may be zero in every layer
        return None
    earlier = zip(specs[:i], calls, strict=False)
    same = (
        s for s, call in earlier if call.key.to(keys.device).equal(keys) and call.value.to(keys.device).equal(values)
    )
    return next((spec.index for spec in same), None)


def _foreign(call: Call, labelled: bool) -> str | None:
    if not labelled and call.mask is not None and not (isinstance(call.mask, Tensor) and not call.mask.any()):
        return "a bias in its mask"
    tensors = (name for name, value in call.kwargs.items() if isinstance(value, Tensor))
    return next((f"`{name}`" for name in tensors if name not in ("s_aux", "position_ids", "cache_position")), None)


def _spec(model: Any, order: int, name: str, call: Call, moved: Call) -> LayerSpec:
    queries, keys, values = call.tensors()
    labelled = isinstance(call.mask, Tensor) and call.mask.numel() == 1 and not call.mask.is_floating_point()
    params = call.params()
    index = getattr(call.module, "layer_idx", None)
    index, config = order if index is None else index, model.config.get_text_config()
    # A window as long as the model's positions, which Phi-3.5's config has, hides nothing.
    window = int(call.mask) if labelled else call.kwargs.get("sliding_window")
    limit = position_limit(config)
    window = window if window and (limit is None or window < limit) else None
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    return LayerSpec(
        index=index,
        name=name,
        n_heads=queries.shape[0],
        group=queries.shape[1],
        key_size=keys.shape[-1],
        value_size=values.shape[-1],
        scaling=params.scaling,
        window=window,
        softcap=params.softcap,
        sinks=None if params.sinks is None else "sinks",
        rope=find_layout(model, keys, moved.key[0], SHIFT),
        device=keys.device,
        dtype=keys.dtype,
        foreign=_foreign(call, labelled),
        chunked=window is not None and kinds.get(index) == "chunked_attention",
        latent=latent_sizes(call),
    )
