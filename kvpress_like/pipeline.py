"""`pipeline("kv-press-text-generation")`."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from operator import is_not
from typing import Any

from transformers import AutoModelForCausalLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY, pipeline

from .backends.base import BackendStatus
from .chat import Chat
from .compat.cache.engine import CompatibleEngine
from .compress.options import PrefillOptions, Timing
from .config import chosen_config, merged, resolve
from .engine.engine import DEFAULT_SEQUENCES, Engine
from .engine.params import NAMES
from .frontend.answers import Answers, Stream
from .frontend.checking import check
from .frontend.documents import compress_documents, update
from .frontend.extending import parse_growth
from .frontend.inquiry import Inquiry, parse_inquiry
from .frontend.loading import with_own_weights
from .frontend.options import CALL, CONTEXT, OTHER_WEIGHTS, check_names, flag, is_chat
from .frontend.scoring import score
from .frontend.source import compressed, parse_source
from .inputs.prompts import Messages
from .internals.transformers import reroute
from .kv.config import Variant
from .kv.context import CompressedContext
from .model.vision.processor import open_processor
from .model.weights.modules import is_packed
from .model.weights.rounding import with_rounded_weights
from .registration import TASK
from .support.checks import check_int, check_type


class KVPressTextGenerationPipeline(Pipeline):
    """Compresses a context under a press, and answers questions about it. docs/pipeline.md lists the options.

    Options given on construction are the defaults of each call.
    """

    processor: Any
    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, model: Any, tokenizer: Any = None, **kwargs: Any) -> None:
        processor = open_processor(model, kwargs.pop("processor", None), bool(kwargs.pop("local_files_only", None)))
        if not isinstance(processor, str):
            kwargs["processor"] = processor.processor
            tokenizer = processor.processor.tokenizer if tokenizer is None else tokenizer
        if tokenizer is None:
            raise ValueError("the pipeline needs a tokenizer: pass tokenizer=... beside a model object")
        if (bits := kwargs.pop("weight_bits", None)) is not None:
            model = with_rounded_weights(model, bits)
        # The base class takes the map's first place for a device. Layers on disk run on the first accelerator.
        places = getattr(model, "hf_device_map", None) or {}
        on_disk = [name for name, place in places.items() if place == "disk"]
        places |= dict.fromkeys(on_disk, next((one for one in places.values() if one not in ("cpu", "disk")), "cpu"))
        try:
            super().__init__(model, tokenizer, **kwargs)
        finally:
            places |= dict.fromkeys(on_disk, "disk")
        self._defaults: dict[str, Any] = self._forward_params
        self.engine: Engine = CompatibleEngine(model, tokenizer, self.device, processor)
        if not isinstance(self._defaults.get("max_new_tokens"), list | tuple):
            self.engine.sampling_params(
                {"max_new_tokens": 2**62} | {k: v for k, v in self._defaults.items() if k in NAMES}
            )
        self.engine.check_config(chosen_config(self._defaults | {"budget": None}), PrefillOptions())

    def __call__(self, inputs: Any = None, question: str | None = None, **options: Any) -> Any:
        """Answer about a text, chat messages or a `CompressedContext`; given a list of them, a list of results.

        An item of a list may also be a dict of `context` and its own options. `batch_size` bounds the sequences that
        decode together.
        """
        if inputs is None:
            inputs = options.pop("context", None)
        if question is not None:
            options["question"] = question
        size = self._most_sequences(options.pop("batch_size", None))
        check_names(options, CALL)
        many = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping) and not is_chat(inputs)
        inquiries = self._inquiries(inputs if many else [inputs], options)
        answers = Answers(self.engine, inquiries, size)
        for _ in answers.run():
            pass
        results = [answers.result(inquiry) for inquiry in inquiries]
        return results if many else results[0]

    def stream(self, context: Any, question: str | None = None, **options: Any) -> Stream:
        """The answer to one question as chunks of text, each released once it is certain."""
        [inquiry] = self._inquiries([context], options if question is None else {**options, "question": question})
        if len(inquiry.questions) != 1:
            raise ValueError(f"stream answers one question, and questions has {len(inquiry.questions)}")
        return Stream(Answers(self.engine, [inquiry], None), inquiry)

    def compress(
        self,
        context: str | Messages | CompressedContext | None = None,
        press: Any = ...,
        *,
        documents: Mapping[str, str] | None = None,
        **options: Any,
    ) -> CompressedContext:
        """Prefill and compress a context, to be asked or saved later. A compressed context is pressed again.

        In its place, `documents` gives texts by their names. They are read apart, so that `update` can replace one.
        """
        options = options if press is ... else {**options, "press": press}
        check_names(options, CONTEXT)
        engine = self._refresh()
        if documents is not None:
            if context is not None:
                raise ValueError("give a context or documents, not both")
            return compress_documents(engine, documents, merged(self._defaults, options))
        if isinstance(context, CompressedContext):
            return compressed(engine, parse_growth(engine, context, None, self._defaults, options))
        return compressed(engine, parse_source(engine, context, merged(self._defaults, options)))

    def extend(
        self, context: CompressedContext, text: str | Sequence[Mapping[str, Any]], **options: Any
    ) -> CompressedContext:
        """A new context with more text, of which only the new tokens are read. It takes the options of `compress`.

        The press, and the ratio, budget or size, are those that made the context, unless others are given.
        `text` may also be a list of text and image parts, as in a message.
        """
        check_names(options, CONTEXT)
        check_type("the text", text, list if isinstance(text, list) else str, "a string, or a list of parts")
        engine = self._refresh()
        return compressed(engine, parse_growth(engine, context, text, self._defaults, options))

    def update(
        self, context: CompressedContext, documents: Mapping[str, str | None], **options: Any
    ) -> CompressedContext:
        """A context from `compress(documents=...)` with these documents added, replaced or, where None, removed.

        Only the new texts are read. It takes the options of `compress`, and keeps the press and the size otherwise.
        """
        check_names(options, CONTEXT)
        return update(self._refresh(), context, documents, self._defaults, options)

    def check(
        self, context: CompressedContext, questions: Sequence[str] | None = None, **options: Any
    ) -> dict[str, Any]:
        """Compare a context's answers with those of the full cache, for which its text is read again.

        Gives the mean `kl`, the share of answers that are the `same`, and for each of the `questions` its `answer`,
        `full_answer` and `kl`. With no questions it makes some. It takes the options of greedy decoding and of recall.
        """
        size = self._most_sequences(options.pop("batch_size", None))
        return check(self._refresh(), context, questions, self._defaults, options, size)

    def join(self, contexts: Iterable[CompressedContext], **options: Any) -> CompressedContext:
        """One context from documents that were compressed apart. The model reads nothing.

        Its one option is `allow_other_weights`.
        """
        check_names(options, frozenset({OTHER_WEIGHTS}), "joining")
        contexts = list(contexts) if isinstance(contexts, Iterable) and not isinstance(contexts, str) else [None]
        if not contexts or not all(isinstance(one, CompressedContext) for one in contexts):
            raise TypeError("join takes a list of one or more CompressedContexts, each from compress()")
        return self._refresh().join(contexts, flag(self._defaults | options, OTHER_WEIGHTS))

    def chat(self, context: str | Messages | CompressedContext | None = None, **options: Any) -> Chat:
        """Start a conversation from nothing, a text, messages or a context.

        It takes the options of `compress`, and those of decoding and of tools as the defaults of its turns.
        """
        return Chat(self._refresh, context, self._defaults, options)

    def score(
        self, context: Any, continuations: Sequence[str], question: str | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """For each continuation, its `token_ids`, their `logprobs`, and `is_greedy`: whether each was the likeliest.

        They follow the prompt of `pipe(context, question=question)`, or with no question the context itself.
        """
        size = self._most_sequences(options.pop("batch_size", None)) or DEFAULT_SEQUENCES
        return score(self._refresh(), context, continuations, question, self._defaults, options, size)

    def compress_many(
        self, context: str | Messages, variants: Sequence[Variant], **options: Any
    ) -> list[tuple[CompressedContext, Timing]]:
        """Several compressions of one context for the price of one prefill, and of one scoring a press."""
        check_names(options, CONTEXT - {"press", "ratio", "budget", "max_cache_bytes", "bits", "codec", "cache"})
        self._refresh()
        given = merged(self._defaults, options) | {"cache": None}
        variants = [chosen_config(vars(config)) for config in variants]
        # Presses that expect different control tokens in the text see different ids.
        groups: dict[tuple[str, ...], list[int]] = {}
        for i, config in enumerate(variants):
            groups.setdefault(getattr(config.method, "control_tokens", ()), []).append(i)
        results: dict[int, tuple[CompressedContext, Timing]] = {}
        for group in groups.values():
            source = parse_source(self.engine, context, given | vars(variants[group[0]]))
            own = [resolve(self.engine.runner, variants[i], source.prompt.token_ids) for i in group]
            outcomes = self.engine.compress(source.prompt, own, source.reading, timed=True)
            results.update(zip(group, outcomes, strict=True))
        return [results[i] for i in range(len(variants))]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write the model, its tokenizer and its processor. The folder holds no code, nor the pipeline's defaults."""
        if is_packed(self.model):
            raise ValueError("weights from a GGUF file or from weight_bits cannot be saved: load their source again")
        os.makedirs(save_directory, exist_ok=True)
        self.model.save_pretrained(save_directory, **options)
        template = self._refresh().prompts.template
        if self.processor is not None:
            self.processor.save_pretrained(save_directory, **options)
        # Both write their chat template to one file, which is to have the one in use.
        tokenizer = copy.copy(self.tokenizer)
        if template.for_parts:
            tokenizer.chat_template = template.for_parts
        tokenizer.save_pretrained(save_directory, **options)

    @property
    def backend(self) -> BackendStatus:
        """Which backend decodes, and why a faster way is not in use."""
        self._refresh()
        return self.engine.backend.status

    def _most_sequences(self, batch_size: int | None) -> int | None:
        size = self._batch_size if batch_size is None else batch_size
        return None if size is None else check_int("batch_size", size, 1)

    def _refresh(self) -> Engine:
        engine = self.engine
        known = engine.model, engine.tokenizer, getattr(engine.processor, "processor", None)
        if any(map(is_not, known, (self.model, self.tokenizer, self.processor))):
            processor = open_processor(self.model, self.processor)
            self.engine = CompatibleEngine(self.model, self.tokenizer, self.device, processor)
            self.processor = getattr(processor, "processor", None)
        self.engine.refresh()
        return self.engine

    def _inquiries(self, items: Iterable[Any], options: Mapping[str, Any]) -> list[Inquiry]:
        self._refresh()
        inquiries = []
        for item in items:
            own = dict(item) if isinstance(item, Mapping) else {"context": item}
            if "context" not in own:
                raise ValueError(f"an item given as a dict needs a 'context', and this one has {sorted(own)}")
            inquiries.append(parse_inquiry(self.engine, own.pop("context"), self._defaults, merged(options, own)))
        caches = [inquiry.sources[0].reading.cache for inquiry in inquiries]
        given = [id(cache) for cache in caches if cache is not None]
        if len(set(given)) < len(given):
            raise ValueError("one cache cannot hold several contexts: leave cache out, or give each item its own")
        return inquiries

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        check_names(options, CALL)
        return {}, options, {}

    # The base class's three stages would pad batches, so `__call__` does not use them. They serve `run_single`.
    def preprocess(self, input_: Any) -> Any:
        return input_

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        return self(input_tensors, **options)

    def postprocess(self, model_outputs: Any) -> Any:
        return model_outputs


PIPELINE_REGISTRY.register_pipeline(
    TASK, pipeline_class=KVPressTextGenerationPipeline, pt_model=AutoModelForCausalLM, type="text"
)
reroute(pipeline, with_own_weights)
