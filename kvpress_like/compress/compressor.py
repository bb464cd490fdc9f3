"""Planning the prefills that a set of variants needs, and making contexts of their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..backends.base import Backend
from ..inputs.prompts import ContextPrompt, Prompts
from ..kv.context import CompressedContext
from ..kv.identity import ModelIdentity
from ..prefill import Prefill
from ..press import Needs
from ..support.memo import Clock
from ..support.namesakes import ours
from .ceiling import Ceiling, sized
from .contexts import holding
from .options import PrefillOptions, Timing, Variant, check_variant, final_budget, snapshot
from .peaks import peaks
from .pressing import backend_for
from .reading import read_chunk, read_in_chunks


@dataclass(frozen=True)
class Compressor:
    backend: Backend
    prompts: Prompts
    identity: ModelIdentity

    def check(
        self, variant: Variant, options: PrefillOptions, n_tokens: int, base: CompressedContext | None = None
    ) -> int:
        """Refuse what cannot be compressed. Gives the position that the question will start from, at the latest.

        `n_tokens` counts those of the `base`, if there is a context that the others are read onto.
        """
        check_variant(variant, options)
        if variant.max_cache_bytes is not None:
            Ceiling(backend_for(self.backend, variant.press).runner, variant).check(n_tokens)
        variant, options = self.sized(variant, options, n_tokens)
        target, start = final_budget(variant, n_tokens), 0 if base is None else base.next_position
        reach = start + n_tokens - (0 if base is None else base.n_tokens)
        end = min(reach, target) if target is not None and variant.needs & Needs.NEW_POSITIONS else reach
        limit, needed = self.backend.runner.position_limit, min(reach, max(start, end) + (options.chunk_size or reach))
        if limit is not None and needed > limit:
            raise ValueError(
                f"the context has {n_tokens} tokens and needs {needed} positions, but the model has {limit}: "
                f"truncate it with max_context_length, or read it in chunks with KeyRerotationPress, "
                f"a budget and prefill_chunk_size"
            )
        return end

    def sized(
        self, variant: Variant, options: PrefillOptions, n_tokens: int, budgeted: bool = False
    ) -> tuple[Variant, PrefillOptions]:
        return sized(backend_for(self.backend, variant.press).runner, variant, options, n_tokens, budgeted)

    def compress(
        self, prompt: ContextPrompt, variants: Sequence[Variant], options: PrefillOptions, clock: Clock
    ) -> list[tuple[CompressedContext, Timing]]:
        """Whole-context variants share one prefill, unless a press changes the ids or how the layers are held."""
        groups: dict[tuple[tuple[int, ...], int | None, bool, Needs], dict[int, Variant]] = {}
        for i, variant in enumerate(variants):
            press, ids = ours(variant.press).prepare(prompt.token_ids) if variant.press else (None, prompt.token_ids)
            fixed, own = self.sized(replace(variant, press=press), options, len(ids), bool(options.n_pinned))
            size = own.chunk_size if own.chunk_size is not None and own.chunk_size < len(ids) else None
            latents = backend_for(self.backend, press).runner.holds_latents
            groups.setdefault((tuple(ids), size, latents, variant.needs & Needs.WINDOWS), {})[i] = fixed
        results = {}
        for (ids, size, *_), group in groups.items():
            read = replace(prompt, token_ids=ids), list(group.values()), replace(options, chunk_size=size)
            for i, (prefill, timing) in zip(group, self._read(*read, clock), strict=True):
                bits = prefill.bits or group[i].bits  # a press that looks at all layers may have asked for more
                context = context_of(prefill, prompt, self.identity, replace(variants[i], bits=bits))
                results[i] = replace(context, peaks=peaks(prefill.runner, group[i], len(ids), len(ids), size)), timing
        return [results[i] for i in range(len(variants))]

    def _read(
        self, prompt: ContextPrompt, variants: Sequence[Variant], options: PrefillOptions, clock: Clock
    ) -> list[tuple[Prefill, Timing]]:
        backend = backend_for(self.backend, variants[0].press)
        runner, ids, size = backend.runner, prompt.token_ids, options.chunk_size

        def empty(length: int) -> Prefill:
            settings = prompt.n_opening, runner.rope_lengths.at(max(length, options.rope_length)), options.seed
            prefill = Prefill(runner, backend, self.prompts, [], runner.empty(), 0, *settings)
            return replace(prefill, progress=options.tell, n_pinned=options.n_pinned)

        if not ids:
            return [(empty(0), Timing()) for _ in variants]
        for variant in variants:
            if variant.needs & Needs.CONTEXT and (size is None or not variant.needs & Needs.NEW_POSITIONS):
                press = ours(variant.at(len(ids)))
                if not press.has_ratio or press.target_ratio:
                    press.check_room(replace(empty(0), token_ids=ids, layers=[]))
        if size is None:
            return read_chunk(empty(len(ids)), ids, variants, clock, len(ids))
        outcomes = []
        for variant in variants:
            # A ratio becomes the final budget at once: the peak is the same, and early chunks lose less.
            budgeted = replace(variant, budget=final_budget(variant, len(ids)))
            moved = budgeted.budget is not None and variant.needs & Needs.NEW_POSITIONS
            reach = min(len(ids), (budgeted.budget or 0) + size) if moved else len(ids)
            outcomes.append(read_in_chunks(empty(reach), ids, budgeted, size, clock))
        return outcomes


def context_of(
    prefill: Prefill, prompt: ContextPrompt, identity: ModelIdentity, variant: Variant | None = None
) -> CompressedContext:
    """The press's marks stay only on a context that is likely to be pressed again, or that cannot be read again."""
    variant = variant or Variant()
    steps = variant.needs & Needs.STEPS
    marked = bool(steps or variant.chosen or variant.max_cache_bytes or prefill.runner.after_images(prefill.token_ids))
    forgetful = not marked and any(one.entry_bytes for one in variant.family)
    recipe = replace(variant.recipe, n_pressed=0 if forgetful else prefill.start, n_pinned=prefill.n_pinned)
    blank = CompressedContext((), {}, (), 0, identity, prompt.closing, prompt.enable_thinking, prefill.rope_length)
    changes = {"state": prefill.state, "report": prefill.report, "template": prompt.template, "recipe": recipe}
    layers = [entries.settled(marked) for entries in prefill.layers]
    press = snapshot(variant.press) if steps else None
    return holding(
        prefill.runner, blank, prefill.token_ids, layers, variant.bits, prefill.codes, decode_press=press, **changes
    )
