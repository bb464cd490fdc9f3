"""The pipeline's side of a Transformers `Cache`: filling the caller's, or prefilling on one where it has to."""

from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ...compress.compressor import Compressor
from ...compress.method import Method
from ...compress.options import PrefillOptions
from ...inputs.prompts import ContextPrompt
from ...internals.pytorch import write_count
from ...internals.transformers import empty_layer, is_quantized
from ...kv.config import CompressionConfig
from ...kv.context import CompressedContext
from ...kv.entries import Entries, owned
from ...kv.needs import Needs
from ...kv.segments import Layers
from ...kv.stored import snapshot
from ...model.attention import Pass, running
from ...model.cache import cache_in, fork, nbytes
from ...model.runner import Runner
from ...model.shadow import body_of, shadow_of
from ...prefill import no_progress
from ...support.checks import check_type
from ...support.namesakes import ours, theirs
from .context import CacheContext, SharedContext
from .hooks import opened
from .layer_call import settle
from .layers import KEPT, Held, Kept, RaggedLayer, alike, kept_of, lay_out, refill, stacked, store
from .model_call import PressScope


def reason(runner: Runner, config: CompressionConfig, options: PrefillOptions) -> str | None:
    """Why the context has to be read on a cache and stay there; None if the engine can hold it."""
    if config.needs & Needs.HOOK:
        return f"{type(config.press).__name__} overrides forward_hook"
    if not runner.batched:
        return f"{type(runner.model).__name__} runs on a Transformers Cache, since {runner.info.unsupported_reason}"
    if (cache := options.cache) is None:
        return None
    plain = type(cache) is DynamicCache and not cache.offloading and runner.info.plain_cache
    return None if plain else "cache= was given, and stores the entries in a form of its own"


def check(runner: Runner, config: CompressionConfig, options: PrefillOptions) -> None:
    """Refuse, before any work, what cannot run on a cache."""
    if (cache := options.cache) is not None:
        check_type("cache", cache, Cache, "a Transformers Cache, such as DynamicCache()")
        if any(hasattr(layer, "keys") and layer.is_initialized and _length(layer) for layer in cache.layers):
            raise ValueError("cache must be empty, and this one holds an earlier context: pass a new one")
        lay_out(cache, runner.model.config)
        if config.bits is not None:
            raise ValueError("bits cannot be used with cache=, which cannot hold quantized entries")
    sizes = {"max_cache_bytes": config.max_cache_bytes, "bits": config.bits, "prefill_chunk_size": options.chunk_size}
    for name, value in (sizes | {"codec": config.codec}).items():
        if value is not None and (why := reason(runner, config, options)):
            raise ValueError(f"{name} cannot be used here: {why}")
    if config.needs & Needs.WINDOWS and (why := reason(runner, config, options)):
        raise ValueError(f"{type(config.press).__name__} cannot be used here: {why}")
    if config.press is not None:
        runner.info.check_pressable(runner.model, on_shadow=True)


def check_context(runner: Runner, context: CompressedContext) -> None:
    if isinstance(context, SharedContext):
        context.check_intact()
    if isinstance(context, CacheContext) and context.placement != (runner.model.device, runner.model.dtype):
        raise ValueError("this context is held in a Cache made on another device or in another dtype")
    if not runner.batched and not isinstance(context, CacheContext):
        raise ValueError(f"compress the text again: {reason(runner, CompressionConfig(), PrefillOptions())}")


def fill(runner: Runner, context: CompressedContext, cache: Any) -> CompressedContext:
    """Make the caller's `DynamicCache`, if there is one, hold the very tensors of a context that the engine made."""
    if cache is None or not (count := context.n_tokens):
        return context
    cache.layers += [DynamicLayer() for _ in range(len(runner.specs) - len(cache.layers))]
    layers, moved = [one.decoded() for one in context.layers.values()], context.next_position != count
    ragged = not alike([layers[i] for i in runner.pressed])
    for spec, entries in zip(runner.specs, layers, strict=True):
        if moved or entries.positions is not None or (spec.window is None and ragged):
            store(cache, runner, spec, Kept([Held(entries, count)], count, moved), ragged)
        else:
            refill(cache.layers[spec.index], *stacked([entries]))
            if spec.window is not None:
                cache.layers[spec.index].cumulative_length = count
    own = {field.name: getattr(context, field.name) for field in fields(context)}
    own["layers"] = Layers(dict(context.layers))  # in no segment, since the caller may overwrite them
    return SharedContext(**own, shared=[(one.keys, write_count(one.keys)) for one in layers])


def compress(compressor: Compressor, prompt: ContextPrompt) -> CacheContext:
    """As `with press(model)` does it, on a shadow."""
    config, options = compressor.config, compressor.options
    runner, cache = compressor.backend.expanded().runner, options.cache
    ids = prompt.token_ids if config.press is None else config.method.prepare(prompt.token_ids)[1]
    press = None if config.press is None else theirs(config.at(len(ids)))
    rope_length = runner.rope_lengths.at(max(len(ids), options.rope_length))
    progress = options.tell
    scope = PressScope(press, lambda: compressor.prompts, prompt.n_opening, options.seed, progress, rope_length)
    shadow = runner.cache_shadow
    if config.needs & Needs.HOOK:
        runner.tune(shadow := shadow_of(runner.model))
    if ids:
        try:
            with running(Pass(rope_lengths=[(len(ids), rope_length)])):
                cache = _prefill(runner, shadow, scope, torch.tensor([prompt.token_ids], device=runner.device), cache)
        except BaseException:
            _empty(cache)
            raise
    own, shared = fork(cache), []
    if options.cache is not None:
        settle(scope)
        shared = [keys for layer in own.layers if (keys := vars(layer).get("keys")) is not None]
    layers, full_lengths, full_bytes = _describe(runner, own, len(ids))
    notes = filter(None, map(kept_of, getattr(own, "layers", ())))
    decode_press = _decode_press(press)
    return CacheContext(
        token_ids=tuple(ids),
        layers=Layers(layers),
        full_lengths=full_lengths,
        next_position=max((kept.rows[0].entries.next_position for kept in notes), default=len(ids)),
        model=compressor.identity,
        closing=prompt.closing,
        enable_thinking=prompt.enable_thinking,
        rope_length=rope_length,
        decode_press=decode_press,
        report=scope.report,
        template=prompt.template,
        texts=(prompt.texts or ()) if len(ids) == len(prompt.token_ids) else (),
        shared=[(keys, write_count(keys)) for keys in shared],
        cache=own,
        full_bytes=full_bytes,
        placement=(runner.model.device, runner.model.dtype),
        shadow=None if decode_press is None or shadow is runner.cache_shadow else shadow,
        spare=snapshot(decode_press, with_state=True),
    )


def _prefill(runner: Runner, shadow: Any, scope: PressScope, ids: torch.Tensor, cache: Any) -> Any:
    press: Any = scope.press
    managed = nullcontext[None]()
    if press is not None and ours(press).overrides("__call__"):  # it puts hooks on the model itself, or has us do so
        scope.press, scope.layer_calls, managed = None, [], press(shadow)
    watched = press is not None or (scope.progress is not no_progress and runner.info.unpressable_reason is None)
    with opened(runner, shadow, scope) if watched else nullcontext():
        with managed:
            output = body_of(shadow)(input_ids=ids, use_cache=True, **{runner.cache_keyword: cache})
        for block, layer_call in (scope.layer_calls or ())[: len(runner.pressed)]:
            layer_call.reconcile(block)
    cache = cache_in(output) if cache is None else cache
    for layer in cache.layers:
        if getattr(layer, "is_sliding", False) and not isinstance(layer, RaggedLayer):
            layer.keys, layer.values = owned(layer.keys), owned(layer.values)  # views that keep the whole text alive
    return cache


def _decode_press(press: Method | None) -> Method | None:
    """A `forward_hook` runs while answering too, unless the press's own `__call__` put it on for the prefill."""
    if (method := ours(press)) is None:
        return None
    if not method.needs & (Needs.STEPS if method.overrides("__call__") else Needs.STEPS | Needs.HOOK):
        return None
    return press if method.needs & Needs.HOOK else snapshot(press, with_state=True)


def _length(layer: Any) -> int:
    return int(layer.get_seq_length()) if hasattr(layer, "get_mask_sizes") else 0


def _empty(cache: Any) -> None:
    """Give the caller's cache back as it came."""
    for layer in () if cache is None else cache.layers:
        layer.reset()
        if hasattr(layer, "get_mask_sizes") and not isinstance(layer, RaggedLayer):
            empty_layer(layer)
            vars(layer).pop(KEPT, None)


def _describe(runner: Runner, cache: Any, n_tokens: int) -> tuple[dict[int, Entries], list[int], int]:
    """Each attention layer's positions; their lengths with no press; and the bytes with no press or quantisation."""
    specs = {spec.index: spec for spec in runner.specs if spec.source is None}
    if cache is None or not n_tokens:
        empty = zip(runner.specs, runner.empty(), strict=True)
        return {spec.index: entries for spec, entries in empty if spec.source is None}, [0] * len(specs), 0
    layers, full_lengths, full_bytes = {}, [], nbytes(cache)
    for index, layer in enumerate(cache.layers):
        kept, spec = kept_of(layer), specs.get(index)
        if not _length(layer) and kept is None:
            continue
        window = getattr(layer, "sliding_window", None)
        length = min(n_tokens, window - 1) if window else n_tokens
        if kept is None:
            heads = layer.keys.shape[1] if spec is None else spec.n_heads
            nothing = torch.empty(heads * length, 0)
            layers[index] = Entries(nothing, nothing, (length,) * heads, n_tokens)
        else:
            entries = kept.rows[0].stripped().entries
            positions = torch.cat([head.sort().values for head in entries.original_positions().split(entries.lengths)])
            layers[index] = replace(entries, positions=positions, marks={}, bias=None)
        full_lengths.append(length)
        if spec is not None and (kept is not None or is_quantized(layer)):
            held = {name: value for name, value in vars(layer).items() if not name.endswith("_states")}
            full_bytes += length * spec.token_bytes - nbytes(held)
    return layers, full_lengths, full_bytes
