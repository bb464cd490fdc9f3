"""A context that is still to be made, and the making of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..backends.cpu import release_freed_memory
from ..inputs.prompts import ContextPrompt
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..model.layers.mixers import adopt_state
from ..model.runner import Runner
from ..support.errors import not_finite
from ..support.memo import Clock
from .compaction import compacted, within
from .compressor import Compressor, Plan
from .contexts import framed
from .encoding import encoded
from .options import PrefillOptions, Timing
from .pressing import for_presses
from .reading import read


@dataclass(frozen=True, eq=False)
class Source:
    """The one checked input: tokens, how to compress them, and the context that they follow."""

    prompt: ContextPrompt
    config: CompressionConfig
    reading: PrefillOptions
    base: CompressedContext | None = None
    """With no tokens it is only pressed again."""
    ready: CompressedContext | None = None
    """The context itself, if there is nothing to do."""

    @classmethod
    def of(cls, context: CompressedContext) -> Source:
        prompt = ContextPrompt((), context.closing, 0, context.enable_thinking, context.template)
        return cls(prompt, CompressionConfig(), PrefillOptions(), context, context)

    @property
    def n_tokens(self) -> int:
        return len(self.prompt.token_ids) + (0 if self.base is None else self.base.n_tokens)

    @cached_property
    def key(self) -> Hashable:
        """Equal for sources that one prefill serves."""
        prompt, config, reading = self.prompt, self.config, self.reading
        text = self.base, tuple(prompt.token_ids), prompt.closing, repr(prompt.texts)
        size = config.budget, config.max_cache_bytes, config.bits, config.chosen, config.reserved
        how = reading.chunk_size, reading.seed, reading.rope_length, reading.room
        return self.ready or (text, size, how, *map(id, (config.press, config.codec, reading.cache, reading.progress)))


def make(compressor: Compressor, source: Source) -> CompressedContext:
    base, prompt = source.base, source.prompt
    with for_presses(compressor.runner.device):
        if base is not None and base.n_tokens and not prompt.token_ids:
            return framed(sound(compressor.runner, compacted(compressor, base, source.reading.room)), prompt)
        plan = compressor.plan(prompt, base)
        return _finished(compressor, plan, compressor.extended(plan))


def sweep(
    compressors: Sequence[Compressor], prompt: ContextPrompt, clock: Clock
) -> list[tuple[CompressedContext, Timing]]:
    """`make` for several configs of one text. Those that read the same tokens in one piece share the model's pass."""
    plans, groups, results = [one.plan(prompt) for one in compressors], defaultdict(list), {}
    for i, (compressor, plan) in enumerate(zip(compressors, plans, strict=True)):
        ids, layers = tuple(plan.prompt.token_ids), (compressor.runner.holds_latents, plan.sized.needs & Needs.WINDOWS)
        groups[i if len(ids) > (plan.chunk_size or len(ids)) else (ids, layers)].append(i)
    for group in groups.values():
        first, [before, *_] = plans[group[0]], [compressors[i].opened(plans[i]) for i in group]
        outcomes = read(before, first.prompt.token_ids, [plans[i].sized for i in group], first.chunk_size, clock)
        for i, (prefill, timing) in zip(group, outcomes, strict=True):
            context, began = compressors[i].closed(plans[i], prefill), clock.now()
            results[i] = _finished(compressors[i], plans[i], context), timing + Timing(selection=clock.now() - began)
    return [results[i] for i in range(len(plans))]


def _finished(compressor: Compressor, plan: Plan, context: CompressedContext) -> CompressedContext:
    context = sound(compressor.runner, within(compressor, context, compressor.options.room))
    return framed(encoded(compressor.runner, context, compressor.config.codec), plan.prompt)


def sound(runner: Runner, context: CompressedContext) -> CompressedContext:
    """An overflow in one layer spoils all the later ones, and the later tokens. So the last part of the last tells."""
    for number in list(context.layers)[-1:]:
        entries = context.layers.parts(number)[-1].decoded()
        if not (entries.keys.isfinite().all() and entries.values.isfinite().all()):
            raise not_finite("keys and values")
    if context.state and adopt_state(context.state, runner.mixers) is None:
        raise ValueError("the press has left a recurrent state of other shapes than the model's")
    if context.bits is not None:  # its small codes lie among the holes that the wide entries have left
        release_freed_memory()
    return context
