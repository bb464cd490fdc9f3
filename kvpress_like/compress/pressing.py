"""The three moments at which a press is called, whoever has read the tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..backends.base import Backend
from ..kv.config import CompressionConfig
from ..kv.needs import Needs
from ..layer import Layer
from ..model.runner import own_settings
from ..model.vision.images import images_in
from ..prefill import Prefill
from ..support.namesakes import is_users
from .method import Method
from .pinning import beside_pins, with_pins, without_pins

PER_LAYER = Needs.LAYERS | Needs.STEPS  # a press that acts while decoding may need marks from the prefill


@contextmanager
def for_presses(device: torch.device) -> Iterator[None]:
    """Not inference mode, whose tensors a press could not take gradients through."""
    with torch.inference_mode(False), torch.no_grad(), own_settings(device):
        yield


def backend_for(backend: Backend, press: Method | None) -> Backend:
    """The one whose runner holds and presses the layers as this press needs them."""
    if press is None:
        return backend
    backend = backend.expanded() if press.needs_heads else backend
    return backend.with_windows() if press.needs & Needs.WINDOWS else backend


def after_layer(config: CompressionConfig, layer: Layer, n_pinned: int = 0) -> Layer:
    """Once a layer of a prefill has attended."""
    config = config.in_windows([window := layer.site.params.window])
    if n_pinned and window is not None and layer.n_seen - n_pinned >= window - 1:
        n_pinned = 0  # they have left the window
    press = config.at(layer.length)
    layer = press.noted(layer)
    if (others := beside_pins(config, n_pinned)) is None:
        return press.apply(layer)
    rest = without_pins(layer, n_pinned)
    kept = others.at(rest.length).apply(rest)
    return layer if kept is rest else with_pins(kept, layer, n_pinned)


def after_prefill(config: CompressionConfig, prefill: Prefill) -> Prefill:
    """The press's look at all layers, and then one next position for all of them."""
    pressed, seen = prefill.runner.pressed, True
    if not pressed:
        return prefill
    if config.needs & Needs.CONTEXT:
        if config.budget is not None and images_in(prefill.token_ids[prefill.start :]):
            # An image can be replayed only now, and the press scores it only if it has something to remove.
            config = replace(config, budget=max(1, min(config.budget, int(mean_length(prefill)) - 1)))
        config = config.in_windows(prefill.runner.pressed_windows)
        seen = config.budget is None or mean_length(prefill) > config.budget  # at a ratio of 0 it scores nothing
        prefill = prefill if config.bits == prefill.bits else prefill.with_bits(config.bits)
        prefill = _press_context(config, prefill, prefill.n_pinned if seen else 0)
    if config.needs & Needs.NEW_POSITIONS or any(map(is_users, config.family)):
        end = max(prefill.layers[i].next_position for i in pressed)
        astray = {i: prefill.layer(i) for i, entries in enumerate(prefill.layers) if entries.next_position != end}
        shifted = {i: layer.moved(layer.places + end - layer.next_position, end).pack() for i, layer in astray.items()}
        prefill = prefill.with_layers(shifted)
    return replace(prefill, start=len(prefill.token_ids)) if seen else prefill


def _press_context(config: CompressionConfig, prefill: Prefill, n_pinned: int) -> Prefill:
    if (others := beside_pins(config, n_pinned)) is None:
        return config.at(mean_length(prefill)).press_context(prefill)
    pressed, stored = prefill.runner.pressed, prefill.runner.stored
    rest = prefill.with_layers({i: stored(i, without_pins(prefill.layer(i), n_pinned).pack()) for i in pressed})
    kept = _press_context(others, replace(rest, n_opening=max(rest.n_opening, n_pinned)), 0)
    kept = kept.with_layers({i: with_pins(kept.layer(i), prefill.layer(i), n_pinned).pack() for i in pressed})
    return replace(kept, n_opening=prefill.n_opening)


def after_step(press: Method, layer: Layer, state: dict[str, Any]) -> Layer:
    """Once a layer of a decode call has attended."""
    return press.press_step(press.noted(layer), state)


def mean_length(prefill: Prefill) -> float:
    """Of the heads that a press may change."""
    lengths = [length for i in prefill.runner.pressed for length in prefill.layers[i].lengths]
    return sum(lengths) / max(1, len(lengths))


def n_queries(press: Method) -> int | None:
    """How many of the latest tokens a press must be shown; None for all that are new.

    A user's press may read more than it or its base class says.
    """
    counts = [None if is_users(one) else one.query_window for one in press.family()]
    return None if None in counts else max(filter(None, counts), default=0)


def may_sleep(press: Method) -> bool:
    """Whether its `wakes` can be trusted: a user's `press_step` is called after each model call."""
    return not any(is_users(one) and one.needs & Needs.STEPS for one in press.family())
