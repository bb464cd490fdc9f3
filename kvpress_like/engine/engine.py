"""A model and its tokenizer, in terms of token ids. Every way in goes through here."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends import choose_backend
from ..backends.cpu import tune_products
from ..compress.compressor import Compressor
from ..compress.contexts import can_cut, cut, held_by
from ..compress.joining import join, why_immovable
from ..compress.limits import REPLAY_ROOM, check_config, check_grid, check_length, check_unseen_images
from ..compress.method import Method
from ..compress.options import PrefillOptions, Timing
from ..compress.pressing import backend_for, for_presses
from ..compress.recall.in_place import has_places
from ..compress.recall.recalled import allowance, recall
from ..compress.source import Source, make, sound, sweep
from ..inputs.prompts import ContextPrompt, Prompts
from ..inputs.turn_end import turn_ends
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..kv.texts import texts_before
from ..model.identity.fingerprint import identify
from ..model.identity.signature import signature
from ..model.parity import examine, verify_hooks
from ..model.runner import Runner, own_settings
from ..model.vision.images import images_in
from ..model.vision.processor import ImageProcessor
from ..support.memo import Clock
from .adopting import check_maker, placed_on
from .batch import Batch
from .cache import SequenceCache, SequenceCeiling
from .forcing import forced
from .grammar import Grammars
from .limits import check_sequence, warn_of_longrope
from .params import SamplingParams
from .scheduler import Scheduler
from .sequence import SequenceState

DEFAULT_SEQUENCES = 64


class Engine:
    """Safe to share between threads: every call has its own scheduler and batch.

    `compat/cache/engine.py` has a second implementation, which can do less. The `can_` and `check_` methods say what.
    """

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
                self._state = signature(self.model)  # the user's hooks may have left notes in the parity check
            vocabulary = len(self.tokenizer), str(self.tokenizer.chat_template)
            if vocabulary != self._vocabulary:
                self.prompts, self._vocabulary = Prompts(self.tokenizer, self.processor), vocabulary
                self._turn_ends = turn_ends(self.prompts.template)
                self.grammars = Grammars(self.prompts, self.runner.config.vocab_size)

    def _enter(self, again: bool) -> None:
        device = self.device if hasattr(self.model, "hf_device_map") else self.model.device
        info = self.runner.info if again else examine(self.model, device, tune_products)
        # A new hook that only looks must not see a parity check's tokens, so that waits until one changes something.
        verify = partial(verify_hooks, self.model, info) if again else None
        runner = Runner(self.model, info, verify, latents=info.can_hold_latents(self.model))
        with own_settings(device):
            self.backend, self.identity = choose_backend(runner), identify(self.model)
        self.runner, self.device = runner, device
        self._adopted: WeakKeyDictionary[CompressedContext, CompressedContext] = WeakKeyDictionary()

    # Making contexts

    def read(self, source: Source) -> CompressedContext:
        """The context of a source that has been checked."""
        if source.ready is not None:
            return source.ready
        if (base := source.base) is not None:
            warn_of_longrope(self.runner, base, base.next_position + len(source.prompt.token_ids))
        try:
            return make(self.compressor(source.config, source.reading).on(base), source)
        finally:  # a long list of items holds its sources until its last answer
            for image in images_in(source.prompt.token_ids):
                image.features = None

    def compress(
        self, prompt: ContextPrompt, configs: Sequence[CompressionConfig], options: PrefillOptions, timed: bool = False
    ) -> list[tuple[CompressedContext, Timing]]:
        """Check and read one text with several configs. The timings wait for the device only if `timed`."""
        for config in configs:
            self.check_config(config, options)
            self.check(Source(prompt, config, options))
        compressors = [self.compressor(config, options) for config in configs]
        with for_presses(self.device):
            return sweep(compressors, prompt, Clock(self.device if timed else None))

    def compressor(self, config: CompressionConfig, options: PrefillOptions | None = None) -> Compressor:
        """With its press ready for this model."""
        backend = backend_for(self.backend, press := config.method)
        if press is not None:
            press.post_init_from_model(self.model)
            backend.runner.warn_if_all_windows()
        if press is not None and press.needs_heads:
            self.runner.warn_if_expanded(f"{type(press).__name__} needs each head's own keys and values")
        elif self.runner.batched and not self.runner.holds_latents:
            self.runner.warn_if_expanded("the model has a hook on kv_b_proj, or layers that share keys")
        return Compressor(backend, self.prompts, self.identity, config, options or PrefillOptions())

    def adopt(self, context: CompressedContext, allow_other_weights: bool = False) -> CompressedContext:
        """The context as this model's."""
        if not allow_other_weights:
            check_maker(context, self.identity)
        if context.model is self.identity:
            return context
        if context not in self._adopted:
            placed = placed_on(self.backend.for_context(context).runner, context)
            self._adopted[context] = replace(placed, model=self.identity)
        return self._adopted[context]

    def under(self, context: CompressedContext, decode_press: Method) -> CompressedContext:
        """An adopted context, to be answered under this press."""
        runner = self.compressor(CompressionConfig(decode_press)).on(context).runner
        return replace(held_by(runner, context), decode_press=decode_press)

    def join(self, contexts: Sequence[CompressedContext], allow_other_weights: bool = False) -> CompressedContext:
        contexts = [self.adopt(context, allow_other_weights) for context in contexts]
        for context in contexts:
            self.check_growth(CompressionConfig(), context)
        with for_presses(self.device):
            return replace(sound(self.runner, join(self.backend, self.prompts, contexts)), model=self.identity)

    def rewound(self, context: CompressedContext, n_tokens: int, again: Callable[[], Compressor]) -> CompressedContext:
        """The context of the first tokens alone. Where its entries cannot go back, those tokens are read `again`."""
        cuts = can_cut(self.runner, context.n_tokens)
        if self.runner.after_images(context.token_ids) > (n_tokens if cuts else 0):
            raise ValueError(
                "this needs the context's last tokens read again, which its images rule out: ask a question"
            )
        if cuts:
            return cut(self.backend.for_context(context).runner, context, n_tokens)
        compressor, ids, texts = again(), context.token_ids[:n_tokens], texts_before(context.texts, n_tokens)
        n_opening = min(n_tokens, self.prompts.n_opening(context))
        prompt = ContextPrompt(ids, context.closing, n_opening, context.enable_thinking, context.template, texts)
        return self.compress(prompt, [compressor.config], replace(compressor.options, n_pinned=context.n_pinned))[0][0]

    # Answering

    def sampling_params(self, given: Mapping[str, Any]) -> SamplingParams:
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

    def scheduler(self, max_sequences: int = DEFAULT_SEQUENCES, **settings: Any) -> Scheduler:
        return Scheduler(Batch(self.backend), self.sequence, max_sequences, **settings)

    def sequence(
        self,
        context: CompressedContext,
        prompt: Sequence[int],
        params: SamplingParams,
        ceiling: SequenceCeiling | None = None,
    ) -> SequenceState:
        """`context` is from `read` or `adopt`. Only now is it known at which position a press has left it."""
        check_sequence(self.runner, context.next_position, prompt, params, context.supports_rollback, ceiling)
        cache = self.cache(context, prompt, params, ceiling)
        warn_of_longrope(self.runner, context, context.next_position + len(cache.prompt) + params.max_new_tokens)
        return SequenceState(cache, params, self.prompts)

    def cache(
        self,
        context: CompressedContext,
        prompt: Sequence[int],
        params: SamplingParams,
        ceiling: SequenceCeiling | None = None,
    ) -> SequenceCache:
        """What a question attends to: the context, and the passages that it recalls."""
        config = CompressionConfig() if ceiling is None else ceiling.compressor.config
        most = allowance(context, params.asked_recall) if ceiling is None else config.reserved
        in_place = not config.needs & (Needs.NEW_POSITIONS | Needs.STEPS) and has_places(self.runner, context)
        if not in_place and (limit := self.runner.position_limit) is not None:
            free = limit - context.next_position - len(prompt) - params.max_new_tokens - REPLAY_ROOM * bool(ceiling)
            most = min(most, limit // 8 if config.needs & Needs.NEW_POSITIONS else free)
        recalled = recall(self.prompts, context, prompt, most, params.retriever, in_place)
        return SequenceCache(context, prompt, params.seed, ceiling, recalled, params.selector)

    def logprobs(
        self,
        sequences: Sequence[tuple[CompressedContext, Sequence[int], Sequence[int]]],
        ceilings: Sequence[SequenceCeiling | None] = (),
        params: Sequence[SamplingParams] = (),
    ) -> list[Tensor]:
        """For each (context, prompt, answer), the log-probabilities [len(answer), vocab] before each answer token."""
        caches = [
            (self.cache(context, prompt, replace(own or SamplingParams(), max_new_tokens=len(answer)), ceiling), answer)
            for (context, prompt, answer), ceiling, own in zip_longest(sequences, ceilings, params)
        ]
        parts = [list[Tensor]() for _ in sequences]
        for i, _, found in forced(self.backend, caches):
            parts[i].append(found)
        return [torch.cat(one) if one else torch.empty(0, self.runner.config.vocab_size) for one in parts]

    # What it can do. `base` is the context that the tokens follow, or that is asked as it is.

    def check_config(
        self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None = None
    ) -> None:
        """Refuse what no text could be read with. Each call does this once, before it tokenizes anything."""
        check_config(config, options)
        if base is not None:
            self.check_growth(config, base)

    def check(self, source: Source) -> int:
        """Refuse a text that cannot be read. Gives the position that a question will start from, at the latest."""
        if source.ready is not None:
            return source.ready.next_position
        self.check_images(source.config, source.reading, source.prompt.token_ids)
        return self.check_length(source.config, source.reading, source.n_tokens, source.base)

    def check_length(
        self, config: CompressionConfig, options: PrefillOptions, n_tokens: int, base: CompressedContext | None = None
    ) -> int:
        return check_length(backend_for(self.backend, config.method).runner, config, options, n_tokens, base)

    def check_images(self, config: CompressionConfig, options: PrefillOptions, token_ids: Sequence[int]) -> None:
        check_grid(self.runner, config, token_ids)

    def check_growth(self, config: CompressionConfig, base: CompressedContext | None = None) -> None:
        """Refuse a press or a context that cannot take more tokens, nor be pressed again."""
        if not config.chunkable:
            raise ValueError(
                f"{type(config.press).__name__} needs the whole context at once, so it cannot press one that grows or "
                f"is pressed again: give another press, or press=None to keep all that is new"
            )
        if base is not None:
            self.check_images(config, PrefillOptions(), base.token_ids)
            check_unseen_images(self.runner, config, base)

    def check_selector(self, source: Source, ceiling: SequenceCeiling | None) -> None:
        if ceiling is not None or source.config.needs & Needs.STEPS or (source.base and source.base.decode_press):
            raise ValueError(
                "selector cannot be used here: a decode-time press or a ceiling changes the entries while it answers. "
                "Compress first, and then ask"
            )

    def check_saving(self) -> None:
        """Refuse a model whose contexts cannot be saved."""

    def why_not_apart(self, config: CompressionConfig) -> str:
        """Why documents cannot be read apart and then put together; empty if they can."""
        if config.codec is not None:
            return "a codec may mix their entries"
        if config.needs & Needs.STEPS or (config.press is not None and config.method.control_tokens):
            return f"{type(config.press).__name__} acts while decoding, or needs a mark in the text"
        return why_immovable(self.runner)

    def can_grow(self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None) -> bool:
        return config.chunkable

    def can_cut(self, config: CompressionConfig, options: PrefillOptions, n_tokens: int) -> bool:
        """Whether `rewound` will be able to keep the entries of such a context."""
        return can_cut(self.runner, n_tokens)

    def can_draft(self, config: CompressionConfig, options: PrefillOptions, base: CompressedContext | None) -> bool:
        """What `CompressedContext.supports_rollback` will be."""
        return not (config.needs & Needs.STEPS or self.runner.mixers) and (base is None or base.supports_rollback)

    def can_share(self, config: CompressionConfig, options: PrefillOptions) -> bool:
        """Whether such a context can be read while the model does other work, and its answers need no copy of it."""
        return True
