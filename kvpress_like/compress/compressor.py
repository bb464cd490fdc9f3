"""The one way to read: open a context, read tokens onto it, and close it. Compressing starts from an empty one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..backends.base import Backend
from ..inputs.prompts import ContextPrompt, Prompts
from ..kv.bits import Bits, fewer
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.identity import ModelIdentity
from ..kv.needs import Needs
from ..kv.quantized import rounds
from ..kv.stored import snapshot
from ..model.runner import Runner
from ..model.vision.images import images_in
from ..prefill import Prefill
from ..support.memo import Clock
from ..support.namesakes import is_users
from .ceiling import Ceiling, sized
from .contexts import changed, closed, empty, entries_of, held_by, unmarked
from .encoding import encoded
from .limits import check_first_replay, check_unseen_images, reach, same_press
from .options import PrefillOptions
from .peaks import peaks
from .pressing import backend_for, mean_length
from .reading import read, read_chunk
from .rereading import press_again
from .thinning import without_results


@dataclass(frozen=True)
class Plan:
    """One read, with its size as a count of entries."""

    context: CompressedContext
    """What the tokens are read onto. It has no codec, unless there are none."""
    prompt: ContextPrompt
    sized: CompressionConfig
    chunk_size: int | None

    @property
    def n_tokens(self) -> int:
        return self.context.n_tokens + len(self.prompt.token_ids)


@dataclass(frozen=True)
class Compressor:
    """Keeps the contexts of one model to one config: a press with its ratio, budget or ceiling."""

    backend: Backend
    """From `backend_for`."""
    prompts: Prompts
    identity: ModelIdentity
    config: CompressionConfig
    options: PrefillOptions

    @property
    def runner(self) -> Runner:
        return self.backend.runner

    @cached_property
    def ceiling(self) -> Ceiling | None:
        return None if self.config.max_cache_bytes is None else Ceiling(self.runner, self.config)

    def on(self, context: CompressedContext | None) -> "Compressor":
        """For this context. One that holds expanded latents stays so, whatever the press."""
        backend = self.backend if context is None else self.backend.for_context(context)
        return self if backend is self.backend else replace(self, backend=backend_for(backend, self.config.method))

    def plan(self, prompt: ContextPrompt, base: CompressedContext | None = None) -> Plan:
        config, options, ids = self.config, self.options, prompt.token_ids
        rope_length = self.runner.rope_lengths.at(options.rope_length)
        context = self.adopted(base or empty(self.runner, prompt, self.identity, rope_length))
        context = encoded(self.runner, context, None) if ids else context
        if config.press is not None and not context.n_tokens:
            press, ids = config.method.prepare(ids)
            texts = prompt.texts if len(ids) == len(prompt.token_ids) else ()
            config, prompt = replace(config, press=press), replace(prompt, token_ids=ids, texts=texts)
        # A text in one piece gets the press's own ratio, as in kvpress. Otherwise a ratio becomes the final budget at
        # once: the peak is the same, and early chunks lose less.
        in_one_piece = not (context.n_tokens or options.n_pinned) and len(ids) <= (options.chunk_size or len(ids))
        config, options = sized(self.runner, config, options, context.n_tokens + len(ids), budgeted=not in_one_piece)
        return Plan(context, prompt, replace(config, bits=fewer(context.bits, config.bits)), options.chunk_size)

    def extended(self, plan: Plan) -> CompressedContext:
        """The plan's context with its tokens read, and pressed."""
        context, ids, sized = plan.context, plan.prompt.token_ids, plan.sized
        if self._keeps_all(plan):
            n_pressed = context.n_pressed if sized.needs & Needs.CONTEXT else plan.n_tokens
            return self.with_peaks(plan, self.added(context, ids, plan.chunk_size, n_pressed))
        [(prefill, _)] = read(self.opened(plan), ids, [sized], plan.chunk_size, Clock())
        return self.closed(plan, prefill)

    def opened(self, plan: Plan, n_prompt: int | None = None, earlier: CompressedContext | None = None) -> Prefill:
        """The plan's context as a press sees it, ready for the tokens. See `compacted` for the other arguments."""
        context, ids, sized = plan.context, plan.prompt.token_ids, plan.sized
        _, end = reach(sized, plan.chunk_size, plan.n_tokens, context.next_position, len(ids))
        prefill = self.prefill(context, end, n_prompt)
        if not context.n_tokens:
            prefill = replace(prefill, n_opening=plan.prompt.n_opening)
            check_first_replay(sized, replace(prefill, token_ids=ids, layers=[]), plan.chunk_size)
        excess = mean_length(prefill) + len(ids) - (sized.budget or plan.n_tokens)
        if self.options.old_results and excess > 0:
            prefill = without_results(prefill, self.options.old_results, excess)
        if lacks_notes(plan):
            prefill = press_again(prefill, replace(sized, budget=sized.budget and plan.n_tokens), earlier)
        return prefill

    def closed(self, plan: Plan, prefill: Prefill) -> CompressedContext:
        """The press's marks stay only on a context that is likely to be pressed again, or that cannot be read again."""
        config, context = self.config, plan.context
        grows = context.n_tokens or config.needs & Needs.STEPS or config.chosen or config.max_cache_bytes
        marked = bool(grows or self.runner.after_images(prefill.token_ids))
        if not marked and any(one.entry_bytes for one in config.family):
            prefill = replace(prefill, start=0)
        bits = prefill.bits or plan.sized.bits  # a press that looks at all layers may have asked for more
        return self.with_peaks(plan, closed(context, prefill, bits, marked))

    def with_peaks(self, plan: Plan, context: CompressedContext) -> CompressedContext:
        n_new = len(plan.prompt.token_ids)
        return replace(context, peaks=peaks(self.runner, plan.sized, plan.n_tokens, n_new, plan.chunk_size))

    def added(
        self, context: CompressedContext, ids: Sequence[int], size: int | None, n_pressed: int
    ) -> CompressedContext:
        """With these tokens read, and no press. Each chunk is a segment."""
        end, total, size = context.next_position + len(ids), context.n_tokens + len(ids), size or max(1, len(ids))
        for first in range(0, len(ids), size):
            before = self.prefill(context, end, added=True)
            [(prefill, _)] = read_chunk(before, ids[first : first + size], [CompressionConfig()], Clock(), total)
            context = closed(context, replace(prefill, start=n_pressed))
        return context

    def adopted(self, context: CompressedContext) -> CompressedContext:
        """The same entries, remembering this config. What another press has noted on them is dropped."""
        check_unseen_images(self.runner, self.config, context)
        layers, same = held_by(self.runner, context).layers, same_press(self.config, context)
        return changed(
            context,
            layers=layers if same else layers.map(unmarked),
            config=self.config.remembered(),
            n_pressed=context.n_pressed if same else 0,
            n_pinned=max(context.n_pinned, self.options.n_pinned),
            decode_press=snapshot(self.config.press) if self.config.needs & Needs.STEPS else context.decode_press,
            model=self.identity,
            texts=[replace(one, apart=False) if one.apart else one for one in context.texts],
        )

    def prefill(
        self, context: CompressedContext, end: int, n_prompt: int | None = None, added: bool = False
    ) -> Prefill:
        """`end` is the position that its tokens will reach. With `added`, the segments stay shared."""
        runner = self.runner
        layers: Any
        if (added or self.config.layerwise) and context.next_position >= context.n_tokens:
            # Codes stay as they are, and the pass widens them a layer at a time.
            layers = runner.entries_in(context.layers.added() if added else context.layers)
        else:
            layers = list(entries_of(runner, context, added=added))
        return Prefill(
            runner,
            self.backend,
            self.prompts,
            context.token_ids,
            layers,
            start=context.n_pressed,
            n_opening=self.prompts.n_opening(context) if context.n_tokens else 0,
            rope_length=max(context.rope_length, runner.rope_lengths.at(min(end, runner.position_limit or end))),
            seed=self.options.seed,
            progress=self.options.tell,
            state=context.state,
            n_pinned=context.n_pinned,
            n_prompt=n_prompt,
            codes=context.layers if context.bits else {},
            shared=context.layers.segments if added else (),
        )

    def narrows(self, context: CompressedContext, bits: Bits | None) -> bool:
        return bits != context.bits and any(rounds(bits, spec.dtype) for spec in self.runner.specs)

    def _keeps_all(self, plan: Plan) -> bool:
        """Whether the context's segments would come through the press unchanged, so that it need not see them."""
        context, ids, sized = plan.context, plan.prompt.token_ids, plan.sized
        if not context.layers.segments or images_in(ids) or self.narrows(context, sized.bits):
            return False
        if sized.press is None:
            return True
        if sized.takes_notes or sized.needs & (Needs.STEPS | Needs.WINDOWS | Needs.NEW_POSITIONS):
            return False
        longest = max(context.layers.mean_length([self.runner.specs[i].index]) for i in self.runner.pressed)
        plain = all(one.has_ratio and not is_users(one) for one in sized.family)
        return plain and sized.budget is not None and longest + len(ids) <= sized.budget


def lacks_notes(plan: Plan) -> bool:
    """Whether the press must first see the tokens that it has not marked."""
    context, sized = plan.context, plan.sized
    goes_on = bool(plan.prompt.token_ids or sized.needs & Needs.STEPS)
    return goes_on and sized.takes_notes and context.n_pressed < context.n_tokens
