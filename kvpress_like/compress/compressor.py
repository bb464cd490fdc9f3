"""The one way to read: open a context, read tokens onto it, and close it. Compressing starts from an empty one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..backends.base import Backend
from ..inputs.prompts import ContextPrompt, Prompts
from ..kv.bits import Bits
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.identity import ModelIdentity
from ..kv.needs import Needs
from ..kv.segments import Layers
from ..kv.stored import snapshot
from ..model.runner import Runner
from ..prefill import Prefill
from ..support.memo import Clock
from .ceiling import Ceiling, sized
from .contexts import entries_of, holding
from .options import PrefillOptions, Timing, check_config
from .peaks import peaks
from .pressing import backend_for
from .reading import read

TOO_LONG = (
    "give max_cache_bytes and no press, truncate it with max_context_length, or read it in chunks with "
    "KeyRerotationPress, a budget and prefill_chunk_size"
)


@dataclass(frozen=True)
class Compressor:
    backend: Backend
    prompts: Prompts
    identity: ModelIdentity

    def check(
        self, config: CompressionConfig, options: PrefillOptions, n_tokens: int, base: CompressedContext | None = None
    ) -> int:
        """Refuse what cannot be compressed. Gives the position that the question will start from, at the latest.

        `n_tokens` counts those of the `base`, if there is a context that the others are read onto.
        """
        check_config(config, options)
        if config.max_cache_bytes is not None:
            Ceiling(backend_for(self.backend, config.method).runner, config).check(n_tokens)
        config, options = self.sized(config, options, n_tokens)
        target, start = config.final_budget(n_tokens), 0 if base is None else base.next_position
        reach = start + n_tokens - (0 if base is None else base.n_tokens)
        end = min(reach, target) if target is not None and config.needs & Needs.NEW_POSITIONS else reach
        limit, needed = self.backend.runner.position_limit, min(reach, max(start, end) + (options.chunk_size or reach))
        if limit is not None and needed > limit:
            raise ValueError(
                f"the context has {n_tokens} tokens and needs {needed} positions, but the model has {limit}: {TOO_LONG}"
            )
        return end

    def sized(
        self, config: CompressionConfig, options: PrefillOptions, n_tokens: int, budgeted: bool = False
    ) -> tuple[CompressionConfig, PrefillOptions]:
        return sized(backend_for(self.backend, config.method).runner, config, options, n_tokens, budgeted)

    def compress(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, clock: Clock
    ) -> list[tuple[CompressedContext, Timing]]:
        """Whole-context configs share one prefill, unless a press changes the ids or how the layers are held."""
        groups: dict[tuple[tuple[int, ...], int | None, int | None, bool, Needs], dict[int, CompressionConfig]] = {}
        for i, config in enumerate(configs):
            press, ids = config.method.prepare(prompt.token_ids) if config.press else (None, prompt.token_ids)
            fixed, reading = self.sized(replace(config, press=press), options, len(ids), bool(options.n_pinned))
            size = reading.chunk_size if reading.chunk_size is not None and reading.chunk_size < len(ids) else None
            latents = backend_for(self.backend, fixed.method).runner.holds_latents
            groups.setdefault((tuple(ids), size, size and i, latents, config.needs & Needs.WINDOWS), {})[i] = fixed
        results = {}
        for (ids, size, *_), group in groups.items():
            # In chunks, a ratio becomes the final budget at once: the peak is the same, and early chunks lose less.
            ways = [replace(one, budget=one.final_budget(len(ids))) if size else one for one in group.values()]
            backend, budget = backend_for(self.backend, ways[0].method), ways[0].budget
            moved = size and budget is not None and ways[0].needs & Needs.NEW_POSITIONS
            reach = min(len(ids), (budget or 0) + (size or 0)) if moved else len(ids)
            rope_length = backend.runner.rope_lengths.at(max(reach, options.rope_length))
            start = empty(backend.runner, prompt, self.identity, n_pinned=options.n_pinned, rope_length=rope_length)
            before = self.opened(backend, start, options, prompt.n_opening)
            for config in group.values():
                if ids and config.needs & Needs.CONTEXT and (size is None or not config.needs & Needs.NEW_POSITIONS):
                    press = config.at(len(ids))
                    if not press.has_ratio or press.target_ratio:
                        press.check_room(replace(before, token_ids=ids, layers=[]))
            for i, (prefill, timing) in zip(group, read(before, ids, ways, size, clock), strict=True):
                bits = prefill.bits or group[i].bits  # a press that looks at all layers may have asked for more
                own = prompt if len(ids) == len(prompt.token_ids) else replace(prompt, texts=None)
                context = context_of(prefill, own, self.identity, replace(configs[i], bits=bits))
                results[i] = replace(context, peaks=peaks(prefill.runner, group[i], len(ids), len(ids), size)), timing
        return [results[i] for i in range(len(configs))]

    def opened(
        self,
        backend: Backend,
        context: CompressedContext,
        options: PrefillOptions,
        n_opening: int,
        as_stored: bool = True,
        added: bool = False,
    ) -> Prefill:
        """`as_stored` leaves codes for a pass to widen as it reads each layer. `added` leaves the segments shared."""
        runner = backend.runner
        layers: Any
        if as_stored and context.next_position >= context.n_tokens:
            layers = runner.entries_in(context.layers.added() if added else context.layers)
        else:
            layers = list(entries_of(runner, context, added=added))
        return Prefill(
            runner,
            backend,
            self.prompts,
            context.token_ids,
            layers,
            start=context.n_pressed,
            n_opening=n_opening,
            rope_length=context.rope_length,
            seed=options.seed,
            progress=options.tell,
            state=context.state,
            n_pinned=context.n_pinned,
            codes=context.layers if context.bits else {},
            shared=context.layers.segments if added else (),
        )


def empty(runner: Runner, prompt: ContextPrompt, identity: ModelIdentity, **fields: Any) -> CompressedContext:
    layers = Layers({spec.index: entries for spec, entries in zip(runner.specs, runner.empty(), strict=True)})
    settings, fields = (prompt.closing, prompt.enable_thinking), fields | {"template": prompt.template}
    fields["texts"] = prompt.texts or ()
    return CompressedContext((), layers, (), 0, identity, *settings, **fields)


def closed(
    context: CompressedContext, prefill: Prefill, bits: Bits | None = None, keep_marks: bool = True
) -> CompressedContext:
    """The context that `prefill` was opened from, with what has been read and pressed since."""
    layers = prefill.layers if prefill.shared else [entries.settled(keep_marks) for entries in prefill.layers]
    changes = {name: getattr(prefill, name) for name in ("n_pinned", "rope_length", "report", "state")}
    changes["n_pressed"] = prefill.start
    return holding(prefill.runner, context, prefill.token_ids, layers, bits, prefill.codes, prefill.shared, **changes)


def context_of(
    prefill: Prefill, prompt: ContextPrompt, identity: ModelIdentity, config: CompressionConfig | None = None
) -> CompressedContext:
    """The press's marks stay only on a context that is likely to be pressed again, or that cannot be read again."""
    config = config or CompressionConfig()
    steps = config.needs & Needs.STEPS
    marked = bool(steps or config.chosen or config.max_cache_bytes or prefill.runner.after_images(prefill.token_ids))
    forgetful = not marked and any(one.entry_bytes for one in config.family)
    decode_press = snapshot(config.press) if steps else None
    start = empty(prefill.runner, prompt, identity, config=config.remembered(), decode_press=decode_press)
    return closed(start, replace(prefill, start=0) if forgetful else prefill, config.bits, marked)
