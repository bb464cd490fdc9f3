"""A model and its tokenizer, in terms of token ids. Every way in goes through here."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends import choose_backend
from ..backends.cpu import release_freed_memory, tune_products
from ..compress.compressor import Compressor
from ..compress.contexts import can_cut, cut, growing, held_by
from ..compress.encoding import encoded, ropes
from ..compress.growth import OUTLAST, REPLAY_ROOM, Growth, check_unseen_images, for_presses
from ..compress.joining import join
from ..compress.method import Method
from ..compress.options import PrefillOptions, Timing
from ..compress.pressing import backend_for, check_grid
from ..compress.recall.in_place import has_places
from ..compress.recall.recalled import allowance, recall
from ..inputs.prompts import ContextPrompt, Prompts
from ..inputs.turn_end import turn_ends
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.encoded import with_ropes
from ..kv.needs import Needs
from ..kv.quantized import StoredEntries
from ..kv.segments import Layers
from ..kv.texts import texts_before
from ..model.identity.fingerprint import identify
from ..model.identity.signature import signature
from ..model.layers.mixers import adopt_state
from ..model.parity import examine, verify_hooks
from ..model.runner import Runner, own_settings
from ..model.vision.processor import ImageProcessor
from ..support.errors import not_finite
from ..support.memo import Clock
from .batch import Batch
from .cache import SequenceCache, SequenceCeiling
from .forcing import forced
from .grammar import Grammars
from .params import SamplingParams
from .scheduler import Scheduler
from .sequence import SequenceState

DEFAULT_ROWS = 64


class Engine:
    """Safe to share between threads: every call has its own scheduler and batch."""

    runner: Runner

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, processor: Any = None) -> None:
        """`processor` is from `open_processor`."""
        self.model, self.tokenizer, self.device = model, tokenizer, device
        self.processor: ImageProcessor | str = processor or "there is no processor"
        self._lock = threading.Lock()
        self._state: Any = None
        self._vocabulary: Any = None
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes its own locks, shadows and graphs."""
        return type(self), (self.model, self.tokenizer, self.device, self.processor)

    def refresh(self) -> None:
        """Catch up with what the user has done to the model or the tokenizer since the last call."""
        with self._lock:
            state = signature(self.model)
            if state != self._state:
                self._enter(again=self._state is not None and state.structure == self._state.structure)
                self._state = signature(self.model)  # the user's hooks may have left notes in the trial
            vocabulary = len(self.tokenizer), str(self.tokenizer.chat_template)
            if vocabulary != self._vocabulary:
                self.prompts, self._vocabulary = Prompts(self.tokenizer, self.processor), vocabulary
                self._turn_ends = turn_ends(self.prompts.template)
                self.grammars = Grammars(self.prompts, self.runner.config.vocab_size)

    def _enter(self, again: bool) -> None:
        device = self.device if hasattr(self.model, "hf_device_map") else self.model.device
        info = self.runner.info if again else examine(self.model, device, tune_products)
        # A new hook that only looks must not see a trial's tokens, so that waits until one changes something.
        verify = partial(verify_hooks, self.model, info) if again else None
        runner = Runner(self.model, info, verify, latents=info.can_hold_latents(self.model))
        if not (runner.batched or again):
            name, reason = type(self.model).__name__, runner.info.unsupported_reason
            warnings.warn(f"{name} answers one row at a time, on a Transformers Cache: {reason}", stacklevel=2)
        with own_settings(device):
            self.backend, self.identity = choose_backend(runner), identify(self.model)
        self.runner, self.device = runner, device
        self._adopted: WeakKeyDictionary[CompressedContext, CompressedContext] = WeakKeyDictionary()

    @property
    def unsupported_reason(self) -> str | None:
        """Why this model runs on a Transformers `Cache`, which is slower; None if it does not."""
        return self.runner.info.unsupported_reason

    @property
    def _compressor(self) -> Compressor:
        return Compressor(self.backend, self.prompts, self.identity)

    def options(self, given: Mapping[str, Any]) -> SamplingParams:
        sources = getattr(self.model, "generation_config", None), self.model.config, self.runner.config, self.tokenizer
        named = (ids for one in sources if (ids := getattr(one, "eos_token_id", None)) is not None)
        eos = {
            *self._turn_ends,
            *(token for ids in named for token in torch.as_tensor(ids, device="cpu").view(-1).tolist()),
        }
        size, given = self.runner.config.vocab_size, dict(given)
        if (schema := given.pop("json_schema", None)) is not None:
            given["grammar"] = self.grammars.compile(self.grammars.json(schema))
        return SamplingParams.parse(given, size, (token for token in eos if 0 <= token < size))

    def limitation(
        self, config: CompressionConfig, options: PrefillOptions, context: CompressedContext | None = None
    ) -> str:
        """Why such a context can only be asked: it cannot grow, go back or share a model call. Empty if it can."""
        return ""

    def check(
        self, config: CompressionConfig, options: PrefillOptions, n_tokens: int, base: CompressedContext | None = None
    ) -> int:
        """See `Compressor.check`."""
        end = self._compressor.check(config, options, n_tokens, base)
        if config.codec is not None and (why := self.limitation(config, options)):
            raise ValueError(f"codec cannot be used here: {why}")
        if base is not None:
            self.check_growth(config, base)
        return end

    def check_growth(self, config: CompressionConfig, context: CompressedContext | None = None) -> None:
        """Refuse a press or a context that cannot take more tokens, nor be pressed again."""
        if why := self.limitation(config, PrefillOptions(), context):
            raise ValueError(f"this context cannot grow: {why}")
        if not config.chunkable:
            raise ValueError(
                f"{type(config.press).__name__} needs the whole context at once, so it cannot press one that grows or "
                f"is pressed again: give another press, or press=None to keep all that is new"
            )
        if context is not None:
            self.check_images(config, PrefillOptions(), context.token_ids)
            check_unseen_images(self.runner, config, context)

    def check_images(self, config: CompressionConfig, options: PrefillOptions, token_ids: Sequence[int]) -> None:
        """Refuse what cannot read the images among these ids."""
        if not self.runner.after_images(token_ids):
            return
        if why := self.limitation(config, options):
            raise ValueError(f"images cannot be used here: {why}")
        check_grid(self.runner, config, token_ids)

    def for_prompt(self, options: PrefillOptions, length: int) -> PrefillOptions:
        """Longrope chooses its frequencies by the `length` of the whole prompt, question included."""
        switch = self.runner.rope_lengths.long_above
        return options if switch is None or length <= switch else replace(options, rope_length=switch + 1)

    def check_sequence(
        self,
        start: int,
        prompt: Sequence[int],
        options: SamplingParams,
        supports_rollback: bool = True,
        ceiling: SequenceCeiling | None = None,
    ) -> None:
        """Refuse a question that cannot be answered after a context that ends at position `start`."""
        if not prompt:
            raise ValueError("the question, the template's closing and answer_prefix are all empty")
        if options.prompt_lookup_num_tokens and not supports_rollback:
            raise ValueError(
                f"prompt_lookup_num_tokens cannot be used with {type(self.model).__name__}, whose recurrent state "
                f"cannot take back a rejected draft"
                if self.runner.mixers
                else "prompt_lookup_num_tokens cannot be used with a decode-time press or on a Transformers Cache"
            )
        limit, budget = self.runner.position_limit, options.max_new_tokens
        needed = start + len(prompt) + budget
        moved = ceiling is not None and ceiling.growth.config.needs & Needs.NEW_POSITIONS
        if limit is not None and needed > limit and not moved:
            room = limit - len(prompt) - budget
            remedy = f"lower max_new_tokens or pass max_context_length={room}" if room > 0 else "lower max_new_tokens"
            raise ValueError(
                f"the context ({start} tokens), the question ({len(prompt)}) and max_new_tokens ({budget}) need "
                f"{needed} positions, but the model has {limit}: {remedy}. {OUTLAST}"
            )

    def supports_rollback(self, config: CompressionConfig, options: PrefillOptions) -> bool:
        """What `CompressedContext.supports_rollback` will be."""
        return not (config.needs & Needs.STEPS or self.runner.mixers or self.limitation(config, options))

    def compress(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, timed: bool = False
    ) -> list[tuple[CompressedContext, Timing]]:
        """Each config of one context. The timings wait for the device only if `timed`."""
        for config in configs:
            self.check(config, options, len(prompt.token_ids))
            self.check_images(config, options, prompt.token_ids)
        return self.read(prompt, configs, options, Clock(self.device if timed else None))

    def read(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, clock: Clock
    ) -> list[tuple[CompressedContext, Timing]]:
        """`compress`, for what has been checked."""
        growths = [self.growth(config, options) for config in configs]
        with for_presses(self.device):
            made = zip(growths, self._compressor.compress(prompt, configs, options, clock), strict=True)
            return [self._stored(growth, one, timing, clock) for growth, (one, timing) in made]

    def _stored(
        self, growth: Growth, context: CompressedContext, timing: Timing, clock: Clock
    ) -> tuple[CompressedContext, Timing]:
        context, began = self._finished(growth.within(context, growth.options.room)), clock.now()
        context = encoded(growth.runner, context, growth.config.codec)
        return context, timing + Timing(selection=clock.now() - began)

    def growth(self, config: CompressionConfig, options: PrefillOptions | None = None) -> Growth:
        """With its press ready for this model."""
        if (press := config.method) is not None:
            press.post_init_from_model(self.model)
            backend_for(self.backend, press).runner.warn_if_all_windows()
        if press is not None and press.needs_heads:
            self.runner.warn_if_expanded(f"{type(press).__name__} needs each head's own keys and values")
        elif self.runner.batched and not self.runner.holds_latents:
            self.runner.warn_if_expanded("the model has a hook on kv_b_proj, or layers that share keys")
        return Growth(self._compressor, config, options or PrefillOptions())

    def under(self, context: CompressedContext, decode_press: Method) -> CompressedContext:
        """An adopted context, to be answered under this press."""
        runner = self.growth(CompressionConfig(decode_press)).on(context).runner
        return replace(held_by(runner, context), decode_press=decode_press)

    def extend(
        self, context: CompressedContext, prompt: ContextPrompt, config: CompressionConfig, options: PrefillOptions
    ) -> CompressedContext:
        """The context with the prompt's tokens, if it has any, and pressed again. `context` is from `adopt`."""
        self._warn_of_longrope(context, context.next_position + len(prompt.token_ids))
        grown = self._finished(self.growth(config, options).extended(context, prompt.token_ids, options.room))
        grown = grown if prompt.texts is None else replace(grown, texts=[replace(t, apart=False) for t in prompt.texts])
        return replace(grown, closing=prompt.closing, enable_thinking=prompt.enable_thinking, template=prompt.template)

    def join(self, contexts: Sequence[CompressedContext], allow_other_weights: bool = False) -> CompressedContext:
        contexts = [self.adopt(context, allow_other_weights) for context in contexts]
        for context in contexts:
            self.check_growth(CompressionConfig(), context)
        runners = {self.backend.for_context(context).runner for context in contexts}
        if len(runners) > 1:
            self.runner.warn_if_expanded("one of the contexts holds each head's own keys and values")
        runner = min(runners, key=lambda one: one.holds_latents)
        with for_presses(self.device):
            joined = join(runner, self.prompts, [held_by(runner, one) for one in contexts])
            joined = encoded(runner, joined, contexts[0].codec)
        return replace(self._finished(joined), model=self.identity)

    def can_cut(self, config: CompressionConfig, options: PrefillOptions, n_tokens: int) -> bool:
        """Whether `rewound` will be able to keep the entries of such a context."""
        return can_cut(self.runner, n_tokens) and not self.limitation(config, options)

    def rewound(self, context: CompressedContext, n_tokens: int, growth: Callable[[], Growth]) -> CompressedContext:
        """The context of the first tokens alone. Where its entries cannot go back, those tokens are read again."""
        cuts = can_cut(self.runner, context.n_tokens)
        if self.runner.after_images(context.token_ids) > (n_tokens if cuts else 0):
            raise ValueError(
                "this needs the context's last tokens read again, which its images rule out: ask a question"
            )
        if cuts:
            return cut(self.backend.for_context(context).runner, context, n_tokens)
        ids, way, pinned = context.token_ids[:n_tokens], growth(), context.n_pinned
        n_opening = min(n_tokens, self.prompts.n_opening(context))
        prompt = ContextPrompt(ids, context.closing, n_opening, context.enable_thinking, context.template)
        prompt = replace(prompt, texts=texts_before(context.texts, n_tokens))
        return self.compress(prompt, [way.config], replace(way.options, n_pinned=pinned))[0][0]

    def check_maker(self, context: CompressedContext, allow_other_weights: bool) -> None:
        """Refuse a context that another model has made."""
        made, own, where = context.model, self.identity, context.source or "this context"
        if not allow_other_weights and not (made.whole and made.digest == own.digest):
            if difference := made.difference(own) or made.adapter_difference(own):
                raise ValueError(
                    f"{where} was made by another model ({made.name}) than {own.name}: {difference}. "
                    f"Compress the text again, or pass allow_other_weights=True (--allow-other-weights)"
                )
            if context.source and not made.comparable(own):
                message = f"{where} has format 1, which cannot tell quantised or offloaded models apart"
                warnings.warn(message, stacklevel=2)

    def adopt(self, context: CompressedContext, allow_other_weights: bool = False) -> CompressedContext:
        """The context on this model's devices and in its dtype, as this model's."""
        self.check_maker(context, allow_other_weights)
        if context.model is self.identity:
            return context
        if context not in self._adopted:
            self._adopted[context] = self._placed(context, self.backend.for_context(context).runner)
        return self._adopted[context]

    def _placed(self, context: CompressedContext, runner: Runner) -> CompressedContext:
        foreign = f"{context.source or 'this context'} was made by another model ({context.model.name})"
        held, order = context.layers, {spec.index: i for i, spec in enumerate(runner.specs)}
        if held.keys() - order.keys():
            raise ValueError(f"{foreign}: its layers differ")
        image = getattr(self.model.config, "image_token_id", None)  # which may lie beyond it
        if not all(0 <= token < runner.config.vocab_size for token in {*context.token_ids} - {image}):
            raise ValueError(f"{foreign}: it has a token outside the vocabulary of {runner.config.vocab_size}")

        def placed(number: int, stored: StoredEntries | None) -> StoredEntries:
            if stored is None or (entries := runner.adopted(order[number], stored)) is None:
                raise ValueError(f"{foreign}: its heads differ")
            return entries

        specs = [spec for i, spec in enumerate(runner.specs) if spec.index in held or i in runner.holding]
        sources = {s.index: s.index if s.index in held or s.source is None else s.source for s in specs}
        if held.segments and all(spec.index in held and spec.fits(held.first[spec.index]) for spec in specs):
            layers = held.map(placed)
        else:
            whole = {number: placed(number, held.get(source)) for number, source in sources.items()}
            if context.codec is not None:
                whole = with_ropes(whole, ropes(runner, context))
            # Other tensors than a file's may be a caller's, which no later context must count on.
            layers = Layers.of(whole, growing(runner) if context.source and context.codec is None else ())
        if (state := adopt_state(context.state, runner.mixers)) is None:
            raise ValueError(f"{foreign}: its state differs")
        if context.decode_press is not None:
            context.decode_press.post_init_from_model(self.model)
        lengths = dict(zip(held, context.full_lengths, strict=True))
        full_lengths = [lengths[source] for source in sources.values()]
        return replace(context, layers=layers, full_lengths=full_lengths, state=state, model=self.identity)

    def sequence(
        self,
        context: CompressedContext,
        prompt: Sequence[int],
        options: SamplingParams,
        ceiling: SequenceCeiling | None = None,
    ) -> SequenceState:
        """`context` is from `compress` or `adopt`."""
        self.check_sequence(context.next_position, prompt, options, context.supports_rollback, ceiling)
        cache = self.cache(context, prompt, options, ceiling)
        self._warn_of_longrope(context, context.next_position + len(cache.prompt) + options.max_new_tokens)
        return SequenceState(cache, options, self.prompts)

    def cache(
        self,
        context: CompressedContext,
        prompt: Sequence[int],
        options: SamplingParams,
        ceiling: SequenceCeiling | None = None,
    ) -> SequenceCache:
        """What a question attends to: the context, and the passages that it recalls."""
        config = CompressionConfig() if ceiling is None else ceiling.growth.config
        most = allowance(context, options.asked_recall) if ceiling is None else config.reserved
        stays = not config.needs & (Needs.NEW_POSITIONS | Needs.STEPS)
        in_place = stays and has_places(self.runner, context) and not self.limitation(config, PrefillOptions(), context)
        if not in_place and (limit := self.runner.position_limit) is not None:
            free = limit - context.next_position - len(prompt) - options.max_new_tokens - REPLAY_ROOM * bool(ceiling)
            most = min(most, limit // 8 if config.needs & Needs.NEW_POSITIONS else free)
        recalled = recall(self.prompts, context, prompt, most, options.retriever, in_place)
        return SequenceCache(context, prompt, options.seed, ceiling, recalled, options.selector)

    def _warn_of_longrope(self, context: CompressedContext, end: int) -> None:
        switch = self.runner.rope_lengths.long_above
        if switch is not None and not context.rope_length and end > switch:
            warnings.warn(
                f"this model changes its RoPE frequencies after {switch} tokens, and the context was read with the "
                f"short ones: an answer that runs past that position may be poor",
                stacklevel=2,
            )

    def scheduler(self, max_rows: int = DEFAULT_ROWS, **settings: Any) -> Scheduler:
        return Scheduler(Batch(self.backend), self.sequence, max_rows, **settings)

    def logprobs(
        self,
        sequences: Sequence[tuple[CompressedContext, Sequence[int], Sequence[int]]],
        ceilings: Sequence[SequenceCeiling | None] = (),
        options: Sequence[SamplingParams] = (),
    ) -> list[Tensor]:
        """For each (context, prompt, answer), the log-probabilities [len(answer), vocab] before each answer token."""
        caches = [
            (self.cache(context, prompt, replace(own or SamplingParams(), max_new_tokens=len(answer)), ceiling), answer)
            for (context, prompt, answer), ceiling, own in zip_longest(sequences, ceilings, options)
        ]
        parts = [list[Tensor]() for _ in sequences]
        for i, _, found in forced(self.backend, caches):
            parts[i].append(found)
        return [torch.cat(one) if one else torch.empty(0, self.runner.config.vocab_size) for one in parts]

    def _finished(self, context: CompressedContext) -> CompressedContext:
        _check_finite(context)
        if context.state and adopt_state(context.state, self.runner.mixers) is None:
            raise ValueError("the press has left a recurrent state of other shapes than the model's")
        if context.bits is not None:  # its small codes lie among the holes that the wide entries have left
            release_freed_memory()
        return context


def _check_finite(context: CompressedContext) -> None:
    """An overflow in one layer spoils all the later ones, and the later tokens. So the last part of the last tells."""
    for number in list(context.layers)[-1:]:
        entries = context.layers.parts(number)[-1].decoded()
        if not (entries.keys.isfinite().all() and entries.values.isfinite().all()):
            raise not_finite("keys and values")
