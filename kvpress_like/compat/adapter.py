"""Between kvpress's six-argument methods and our `Layer`, in both directions.

`through_score` and `through_compress` run a user's method on a layer. `as_score` and `as_compress` run a press of ours
for a caller of the six-argument form. When the second happens inside the first with the very same tensors, the layer
itself is used, so nothing is computed again and nothing is lost.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ..compress.method import Method
from ..internals.transformers import attention_name
from ..kv.entries import PLACE, Entries
from ..kv.needs import Needs
from ..layer import Layer, Tokens
from ..model.blocks import project, rotary_of
from ..model.cache import cache_in
from ..support.namesakes import is_users
from .matching import exact, ordered, traced, unmasked
from .modules import module_of, site_of

GIVEN = "kvpress_like_given"


@dataclass
class Given:
    """The arguments of a user's method, which travel with its `module`."""

    layer: Layer
    hidden: Tensor
    keys: Tensor
    values: Tensor
    results: list[tuple[Tensor, Tensor, Any, Layer]] = field(default_factory=list)
    """What our presses returned to it: keys, values, masked indices, and the layer that these stand for."""


def through_score(press: Any, layer: Layer) -> Tensor:
    whole = _all_heads(layer)
    scores = press.score(*_arguments(whole))
    if not isinstance(scores, Tensor) or scores.shape != (1, *whole.positions.shape):
        found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        expected = (1, *whole.positions.shape)
        raise ValueError(f"{type(press).__name__}.score must return [batch, heads, entries] = {expected}, not {found}")
    return scores[0, layer.heads].detach()


def through_compress(press: Any, layer: Layer) -> Layer:
    if not layer.even:
        return _joined(layer, [through_compress(press, head) for head in layer.split_heads()])
    if not layer.width:
        return layer
    whole = _all_heads(layer)
    module, hidden, _, _, attentions, kwargs = _arguments(whole)
    given: Given = vars(module)[GIVEN]
    # The method may write into its arguments, and other presses share this layer.
    given.keys, given.values = given.keys.clone(), given.values.clone()
    given.layer = replace(whole, keys=given.keys[0], values=given.values[0])
    keys, values = _checked(press, whole, press.compress(module, hidden, given.keys, given.values, attentions, kwargs))
    masked = module.masked_key_indices
    known = (one for k, v, m, one in given.results if m is masked and k.equal(keys) and v.equal(values))
    if (result := next(known, None)) is None:
        result = traced(whole, keys[0], values[0])
        if press.own_needs & Needs.NEW_POSITIONS:  # a subclass of a rerotating press: its keys stand at 0..n−1
            places = torch.arange(result.width, dtype=torch.int32, device=keys.device).expand_as(result.positions)
            result = replace(result.marked(**{PLACE: places}), next_position=result.width)
        if masked is not None:
            result = result.keep(unmasked(masked, 0, result.positions.shape, keys.device))
        result = ordered(result)
    return result if whole is layer else list(result.split_heads())[layer.first_head]


def as_score(press: Any, module: Any, hidden: Any, keys: Tensor, values: Tensor, _: Any, kwargs: Any) -> Tensor:
    return torch.stack([press.score_layer(layer) for layer in layers_of(press, module, hidden, keys, values, kwargs)])


def as_compress(
    press: Method, module: Any, hidden: Any, keys: Tensor, values: Tensor, _: Any, kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Even heads come back shortened. Uneven ones come back whole, with `module.masked_key_indices` set."""
    if not press.own_needs & Needs.LAYERS and press.needs & (Needs.CONTEXT | Needs.STEPS):
        raise ValueError(f"{type(press).__name__} does not act on one layer of a prefill, so it has no compress")
    layers = list(layers_of(press, module, hidden, keys, values, kwargs))
    pressed = [press.press_layer(layer) if press.own_needs & Needs.LAYERS else layer for layer in layers]
    masked = None
    if len({length for layer in pressed for length in layer.lengths}) == 1:
        keys, values = torch.stack([layer.keys for layer in pressed]), torch.stack([one.values for one in pressed])
    else:
        pairs = zip(layers, pressed, strict=True)
        kept = torch.stack([_held(before.positions, after) for before, after in pairs])
        keys = keys.masked_scatter(kept[..., None], torch.cat([layer.keys[layer.present] for layer in pressed]))
        values = values.masked_scatter(kept[..., None], torch.cat([layer.values[layer.present] for layer in pressed]))
        masked = module.masked_key_indices = (~kept).nonzero(as_tuple=True)
    if (given := vars(module).get(GIVEN)) is not None and layers[0] is given.layer:
        given.results.append((keys.clone(), values.clone(), masked, pressed[0]))
    return keys, values


def layers_of(press: Method, module: Any, hidden: Any, keys: Tensor, values: Tensor, kwargs: Any) -> Iterator[Layer]:
    """A layer for each batch row. A slice is a context of its own, whose keys keep their rotation."""
    given: Given | None = vars(module).get(GIVEN)
    if given is not None and keys is given.keys and values is given.values and hidden is given.hidden:
        yield given.layer
        return
    (batch, heads, length, _), kwargs = keys.shape, kwargs or {}
    count = 0 if hidden is None else min(length, hidden.shape[1])
    steps = torch.arange(length, device=keys.device)
    places, embeddings = None if given is None else _places(given.layer, keys), None
    if places is None:
        ids = kwargs.get("position_ids")
        end = steps.new_full((1, 1), length) if ids is None else ids[(0,) * (ids.dim() - 2)][:, -1:] + 1
        places, embeddings = (steps - length + end).expand(batch, -1), kwargs.get("position_embeddings")
    site = site_of(module, int(places.max()) + 1)
    queries = None
    if count and (press.needs & Needs.QUERIES or any(map(is_users, press.family()))):
        hidden = hidden[:, -count:]
        if isinstance(embeddings, tuple | list) and embeddings[0].shape[-2] >= count:
            embeddings = tuple(part[..., -count:, :] for part in embeddings)
        else:
            embeddings = _embeddings(module, hidden, places[:, -count:])
        queries = project(module, hidden, embeddings).query.unflatten(1, (heads, -1))
    for row in range(batch):
        new = None if queries is None else Tokens(queries[row], hidden[row], steps[-count:], places[row, -count:])
        marks = {} if torch.equal(places[row], steps) else {PLACE: places[row].expand(heads, -1).int()}
        positions, end = steps.expand(heads, -1), int(places[row, -1]) + 1
        seed = None if given is None else given.layer.seed
        yield Layer(site, keys[row], values[row], positions, (length,) * heads, end, None, marks, new, 0, seed)


def _arguments(layer: Layer) -> tuple[Any, Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]]:
    module, tokens = module_of(layer.site), layer.tokens
    hidden, keys, values = tokens.hidden[None], layer.keys[None], layer.values[None]
    vars(module)[GIVEN] = Given(layer, hidden, keys, values)
    kwargs = {"attention_mask": None, **tokens.kwargs, "use_cache": True}
    kwargs |= {"hidden_states": hidden, "position_ids": tokens.places[None], "cache_position": tokens.positions}
    if kwargs.get("position_embeddings") is None:
        kwargs["position_embeddings"] = _embeddings(module, hidden, tokens.places[None])
    if (cache := cache_in(kwargs)) is None:
        cache = DynamicCache()
        cache.layers += [DynamicLayer() for _ in range(layer.site.index + 1)]
        vars(cache.layers[-1]).update(keys=keys, values=values, is_initialized=True, device=keys.device)
    kwargs["past_key_values"] = kwargs["cache"] = cache
    attentions = None
    if attention_name(module.config) == "eager":
        attentions = torch.cat([block.to(keys.dtype) for block in layer.attention(tokens)], 2).flatten(0, 1)[None]
    return module, hidden, keys, values, attentions, kwargs


def _embeddings(module: Any, hidden: Tensor, places: Tensor) -> Any:
    rotary = rotary_of(module)
    return None if rotary is None else rotary(hidden, places)


def _places(layer: Layer, keys: Tensor) -> Tensor | None:
    """[1, n], where keys [1, H, n, d] stand, if they are the same tokens of this layer in every head, in order."""
    if keys.shape[:2] != (1, len(layer.lengths)) or keys.shape[3] != layer.keys.shape[2]:
        return None
    index = torch.stack([exact(old, new) for old, new in zip(layer.keys, keys[0], strict=True)])
    places = layer.places.gather(1, index.clamp(min=0)).long()
    sound = (index >= 0).all() and (places == places[0]).all() and (places[0].diff() > 0).all()
    return places[:1] if sound else None


def _checked(press: Method, layer: Layer, result: Any) -> tuple[Tensor, Tensor]:
    parts = result if isinstance(result, tuple | list) else [result]
    found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    n = found[0][2] if found and isinstance(found[0], tuple) and len(found[0]) == 4 else "n"
    expected = [(1, len(layer.lengths), n, part.shape[2]) for part in (layer.keys, layer.values)]
    if found != expected:
        raise ValueError(f"{type(press).__name__}.compress must return keys and values {expected}, not {found}")
    return parts[0].to(layer.keys.dtype), parts[1].to(layer.values.dtype)


def _held(positions: Tensor, pressed: Layer) -> Tensor:
    """[H, N]: which of the positions [H, N] the pressed layer still holds."""
    heads = zip(positions, pressed.positions, pressed.lengths, strict=True)
    return torch.stack([torch.isin(before, after[:n]) for before, after, n in heads])


def _all_heads(layer: Layer) -> Layer:
    """A user's method takes all the model's heads, so a lone head stands in for each of them."""
    heads = layer.site.n_heads
    if len(layer.lengths) == heads:
        return layer
    first = [0] * heads
    new = replace(layer.tokens, queries=layer.tokens.queries[first])
    return replace(layer.indexed((first, slice(None)), layer.lengths * heads), new=new, first_head=0)


def _joined(layer: Layer, heads: list[Layer]) -> Layer:
    def join(parts: list[Any]) -> Tensor:
        return torch.cat([part[0] for part in parts])

    entries = Entries(
        join([head.keys for head in heads]),
        join([head.values for head in heads]),
        tuple(head.width for head in heads),
        max(head.next_position for head in heads),
        join([head.positions for head in heads]),
        None if layer.bias is None else join([head.bias for head in heads]),
        {name: join([head.marks[name] for head in heads]) for name in heads[0].marks},
    )
    return Layer.of(layer.site, entries, layer.new, layer.seed)
