"""The prefill: one pass over a text for any number of presses, or a pass for each chunk."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..kv.config import CompressionConfig
from ..kv.entries import Entries
from ..kv.needs import Needs
from ..kv.quantized import StoredEntries, following, quantize
from ..layer import Layer
from ..model.attention import Call
from ..model.runner import Runner
from ..model.vision.images import chunk_end, images_in
from ..prefill import Prefill, Reader
from ..support.memo import Clock
from .options import Timing
from .pressing import PER_LAYER, after_layer, after_prefill


def read(
    before: Prefill, ids: Sequence[int], configs: Sequence[CompressionConfig], size: int | None, clock: Clock
) -> list[tuple[Prefill, Timing]]:
    """Read `ids` after `before`, and press the result in each way. Several configs need a single chunk.

    With a `size`, it presses after each chunk, so that the whole context is never held. Later chunks see what was kept.
    """
    outcomes, total = [(before, Timing()) for _ in configs], len(before.token_ids) + len(ids)
    while (first := len(outcomes[0][0].token_ids) - len(before.token_ids)) < len(ids):
        chunk = ids[first : chunk_end(ids, first + (size or len(ids)))]
        parts = zip(outcomes, read_chunk(outcomes[0][0], chunk, configs, clock, total), strict=True)
        outcomes = [(prefill, earlier + timing) for (_, earlier), (prefill, timing) in parts]
    return outcomes


def read_chunk(
    before: Prefill, ids: Sequence[int], configs: Sequence[CompressionConfig], clock: Clock, total: int
) -> list[tuple[Prefill, Timing]]:
    """One pass of `read`. `total` is the whole context's length.

    A layer is pressed after its own attention has run, so the pass is the same for all configs. `before` gives up
    each layer as it is passed, so that two generations of the cache are never held.
    """
    runner, seen, past, began = before.runner, len(before.token_ids), before.layers, clock.now()
    assert isinstance(past, list)
    reader = Reader(runner, before.backend, seen, before.next_position, before.rope_length, before.seed)
    results: list[list[Entries]] = [[] for _ in configs]
    timings, per_layer = [Timing() for _ in configs], [config.needs & PER_LAYER for config in configs]

    def timed(timing: Timing, work: Callable[..., Any], *args: Any) -> Any:
        clock.turn += 1
        start, computed, used = clock.now(), clock.computed, clock.used
        result = work(*args)
        timing.scoring += clock.used - used
        timing.selection += clock.now() - start - (clock.computed - computed)
        return result

    def press(config: CompressionConfig, layer: Layer, entries: Entries) -> Entries:
        return entries if (pressed := after_layer(config, layer, before.n_pinned)) is layer else pressed.pack()

    def attend(index: int, call: Call) -> Tensor:
        number = runner.specs[runner.holders[index]].index
        parts = [segment.layers[number] for segment in before.shared if number in segment.layers]
        output, entries = reader.read(index, call, past[index], index >= runner.holding[-1], parts)
        earlier, past[index], layer, narrow = past[index] if past[index].bits else None, None, None, None
        entries = entries.windowed(runner.specs[index].window)
        if index in runner.pressed and any(per_layer):
            layer = reader.layer(index, call, entries)
            layer.memo.clock = clock
        for config, wanted, result, timing in zip(configs, per_layer, results, timings, strict=True):
            kept = timed(timing, press, config, layer, entries) if layer is not None and wanted else entries
            if (holder := runner.holders[index]) != index:
                result.append(result[holder])
                continue
            if config.needs & Needs.CONTEXT and kept is entries:  # all layers wait for the press
                kept = narrow = runner.stored(index, entries if narrow is None else narrow)
            if parts:
                kept = following(parts[0], runner.stored(index, kept))
            done = not parts and config.layerwise and (config.bits or seen + len(ids) == total)
            result.append(timed(timing, stored_layer, runner, index, kept, config, earlier) if done else kept)
        before.progress("prefill", seen + len(ids) * (index + 1) // len(past), total)
        return output

    for done, image in enumerate(images := images_in(ids)):
        before.progress("images", done, len(images))
        runner.vision_tower.features(image)
        before.progress("images", done + 1, len(images))
    computed, state = clock.computed, dict[int, Any]()
    runner.read(ids, reader.place, before.rope_length, attend, before.state, state)
    own = clock.now() - began - (clock.computed - computed) - sum(timing.selection for timing in timings)

    token_ids = [*before.token_ids, *ids]
    shared: dict[tuple[Entries, ...], Prefill] = {}
    outcomes = []
    for config, layers, timing in zip(configs, results, timings, strict=True):
        timing.prefill = own
        prefill = shared.setdefault(tuple(layers), replace(before, token_ids=token_ids, layers=layers, state=state))
        prefill.memo.clock, prefill.memo.shared = clock, sum(Needs.CONTEXT in one.needs for one in configs) > 1
        outcomes.append((timed(timing, after_prefill, config, prefill), timing))
    return outcomes


def stored_layer(
    runner: Runner, index: int, entries: Entries, config: CompressionConfig, earlier: StoredEntries | None
) -> Any:
    """A pressed layer, rounded at once unless the press is still to see it: so only one layer is ever held wide."""
    entries = runner.stored(index, entries)
    return quantize(entries.settled(True), config.bits, earlier) if config.bits and config.layerwise else entries
