"""A model for lm-evaluation-harness, in which every context is compressed before anything is scored or written."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from kvpress_like.compress.limits import check_config
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.compress.source import Source
from kvpress_like.config import chosen_config, resolve
from kvpress_like.engine.cache import SequenceCeiling
from kvpress_like.engine.engine import DEFAULT_SEQUENCES
from kvpress_like.engine.params import SAMPLING, SamplingParams
from kvpress_like.frontend.answers import Answers
from kvpress_like.frontend.inquiry import Inquiry, plan_inquiry
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.frontend.scoring import score_ids
from kvpress_like.inputs.prompts import ContextPrompt
from kvpress_like.inputs.tokens import added_tokens
from kvpress_like.press import Needs
from kvpress_like.support.checks import check_int, check_type

from ..presses.identity import press_identity
from ..presses.own import build_press

NAME = "kvpress-like"
ROLLING_CHUNK = 64  # tokens between two pressings of a text that is scored whole
Ids = Sequence[int]


@register_model(NAME)
class KVPressLM(TemplateLM):
    """Tokenizes as lm-eval's `hf` model does. A context's last token is read after the press, with the continuation.

    `pretrained` is a model's name or folder, or a loaded pipeline. `press` is a press, or its name, which takes
    `press_options`. A `ratio` or a size with no press gets the default. The three options for thinking are the `hf`
    model's. Further keywords go to `from_pretrained`.
    """

    def __init__(
        self,
        pretrained: Any,
        press: Any = None,
        *,
        ratio: float | None = None,
        press_options: Mapping[str, Any] | None = None,
        budget: int | None = None,
        max_cache_bytes: int | str | None = None,
        bits: Any = None,
        prefill_chunk_size: int | None = None,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if not isinstance(enable_thinking, bool | None) or not isinstance(think_end_token, str | int | None):
            raise TypeError("enable_thinking must be True or False, and think_end_token a string or a token id")
        check_type("chat_template_args", chat_template_args or {}, Mapping, "a dict")
        if enable_thinking and think_end_token is None:
            raise ValueError(
                "enable_thinking=True needs think_end_token, such as '</think>', or the reasoning is graded"
            )
        is_id = isinstance(think_end_token, str) and think_end_token.isdecimal()
        self.enable_thinking, self.think_end_token = enable_thinking, int(think_end_token) if is_id else think_end_token  # type: ignore[arg-type]
        switch = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self.chat_template_args = {**(chat_template_args or {}), **switch}
        if isinstance(press, str):
            press, ratio = build_press(press, ratio, **press_options or {}), None
        elif press_options:
            raise ValueError("press_options go with the name of a press, such as press='snapkv'")
        sizes = {"ratio": ratio, "budget": budget, "max_cache_bytes": max_cache_bytes}
        self.variant = chosen_config({"press": press, "bits": bits, **sizes})
        self.chunk_size = prefill_chunk_size
        check_config(self.variant, self.reading)
        automatic = str(batch_size).startswith("auto")
        self.batch_size = check_int(
            "batch_size", max_batch_size or DEFAULT_SEQUENCES if automatic else int(batch_size), 1
        )
        if isinstance(pretrained, str):
            pretrained = load_pipeline(pretrained, None if device == "default" else device, **loading)
        elif loading or device:
            raise ValueError(f"{next(iter(loading), 'device')} cannot apply to a pipeline that is already loaded")
        self.engine, self.tokenizer = pretrained.engine, pretrained.tokenizer
        self.engine.refresh()
        self.engine.check_config(self.variant, self.reading)
        longest = resolve_max_length(pretrained.model.config, self.tokenizer) if max_length is None else max_length
        self.max_length = check_int("max_length", longest, 2)

    @property
    def reading(self) -> PrefillOptions:
        """With the seed that lm-eval has given PyTorch, which from Python it does after the model is made."""
        return PrefillOptions(self.chunk_size, torch.initial_seed())

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval's cache goes by the request alone, so each setup gets a table of its own in that database."""
        super().set_cache_hook(cache_hook)
        if (responses := cache_hook.dbdict) is not None:
            table = f"{NAME}-{self._setup()}"
            responses.conn.execute(f'CREATE TABLE IF NOT EXISTS "{table}" (key TEXT PRIMARY KEY, value BLOB)')
            responses.tablename = table

    def _refresh(self) -> None:
        """Follow a change to the model, in the cache too."""
        self.engine.refresh()
        self.set_cache_hook(self.cache_hook)

    def _setup(self) -> str:
        """A digest of all that decides a response, beside the request."""
        engine, variant = self.engine, self.variant
        engine.refresh()
        tokenizer = sorted(self.tokenizer.get_vocab().items()), self.tok_encode("A b"), self.prefix_token_id
        model = engine.identity.digest, tokenizer, sorted(engine.sampling_params({}).eos_token_id)
        size = variant.budget, variant.max_cache_bytes, variant.bits, variant.chosen, self.chunk_size
        known = model, press_identity(variant.press), size, self.max_length, self.think_end_token, self.reading.seed
        return hashlib.sha256(repr(known).encode()).hexdigest()[:32]

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self.chat_template_args)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode([self.prefix_token_id]))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _inquiry(self, context: Ids, options: SamplingParams) -> Inquiry:
        variant = resolve(self.engine.runner, self.variant, context, n_more=options.max_new_tokens)
        source = Source(ContextPrompt(context[:-1], ""), variant, self.reading)
        ceiling = SequenceCeiling(self.engine.compressor(variant, self.reading)) if variant.max_cache_bytes else None
        return plan_inquiry(self.engine, source, ceiling, [([context[-1]], options)])

    def _score(self, context: Ids, continuations: Sequence[Ids]) -> list[tuple[float, bool]]:
        """One prefill for all."""
        longest = max(1, *map(len, continuations))
        inquiry = self._inquiry(context, self.engine.sampling_params({"max_new_tokens": longest - 1}))
        settings = self.reading.seed, inquiry.ceiling, self.batch_size
        results = score_ids(self.engine, self.engine.read(inquiry.sources[0]), context[-1:], continuations, *settings)
        return [(sum(result["logprobs"]), result["is_greedy"]) for result in results]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], Ids, Ids]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise ValueError("enable_thinking=True is for generative tasks: a log-likelihood leaves no room to think")
        self._refresh()
        groups, results = defaultdict(list), {}
        for number, (_texts, context, continuation) in enumerate(requests):
            if (room := self.max_length + 1 - len(continuation)) < 1:
                raise ValueError(f"a continuation has {len(continuation)} tokens, and max_length is {self.max_length}")
            groups[tuple(context[-room:]) or (self.prefix_token_id,)].append(number)
        for context, numbers in tqdm(groups.items(), "Contexts", disable=disable_tqdm):
            for number, result in zip(numbers, self._score(context, [requests[n][2] for n in numbers]), strict=True):
                results[number] = result
                self.cache_hook.add_partial("loglikelihood", requests[number][0], result)
        return [results[number] for number in range(len(requests))]

    def _rolling(self, context: Ids, text: Ids) -> float:
        """A ceiling presses a text as it is scored. A ratio, a budget or bits apply after each chunk."""
        engine, variant = self.engine, resolve(self.engine.runner, self.variant, [*context, *text], None, len(context))
        if variant.max_cache_bytes or not (variant.bits or variant.needs & (Needs.LAYERS | Needs.CONTEXT | Needs.HOOK)):
            return self._score(context, [text])[0][0]
        engine.check_growth(variant)
        size, last, total = self.reading.chunk_size or ROLLING_CHUNK, context[-1], 0.0
        held = engine.read(Source(ContextPrompt(context[:-1], ""), variant, self.reading))
        for start in range(0, len(text), size):
            chunk = text[start : start + size]
            total += sum(score_ids(engine, held, [last], [chunk], self.reading.seed, None, 1)[0]["logprobs"])
            if start + size < len(text):
                held, last = (
                    engine.read(Source(ContextPrompt([last, *chunk[:-1]], ""), variant, self.reading, held)),
                    chunk[-1],
                )
        return total

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        self._refresh()
        results = []
        for (text,) in tqdm([request.args for request in requests], "Texts", disable=disable_tqdm):
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            results.append(sum((self._rolling(*make_disjoint_window(window)) for window in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), results[-1])
        return results

    def _asked(self, text: str, settings: dict[str, Any]) -> Inquiry:
        given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        budget, until = given.pop("max_gen_toks"), given.pop("until")
        if budget >= self.max_length:
            raise ValueError(f"max_gen_toks is {budget}, which leaves no room for a prompt in {self.max_length} tokens")
        if not given["do_sample"]:  # As in Transformers, these then mean nothing.
            given = {name: value for name, value in given.items() if name not in SAMPLING}
        stops = [*filter(None, until)] if self.think_end_token is None else []  # they must not end the reasoning
        given |= {"max_new_tokens": budget, "stop_strings": stops, "seed": int(torch.randint(2**32, ()))}
        context = self.tok_encode(text)[budget - self.max_length :] or [self.prefix_token_id]
        return self._inquiry(context, self.engine.sampling_params(given))

    def _graded(self, result: Mapping[str, Any], settings: dict[str, Any]) -> str:
        """The answer after the last `think_end_token`, up to a stop string."""
        if (end := self.think_end_token) is None:
            return result["answer"]
        details = result["details"]
        ids = details["token_ids"][: -1 if isinstance(details["stop"], int) else None]
        if isinstance(end, int):
            ids = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
        # A marker may be a special token, so those are dropped only after it has been found.
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        text = text if isinstance(end, int) else text.rpartition(end)[2]
        flagged = (one.content for one in (added_tokens(self.tokenizer) or {}).values() if one.special)
        for special in {*self.tokenizer.all_special_tokens, *flagged}:
            text = text.replace(special, "")
        return postprocess_generated_text(text.lstrip(), normalize_gen_kwargs(settings)["until"], None)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        self._refresh()
        inquiries = [self._asked(*request.args) for request in requests]
        order, results = sorted(range(len(requests)), key=lambda number: requests[number].args[0]), {}
        # Requests with one context stay together, and share its prefill.
        groups = [[*same] for _, same in groupby(order, lambda number: requests[number].args[0])]
        for first in tqdm(range(0, len(groups), self.batch_size), "Batches", disable=disable_tqdm):
            numbers = [number for group in groups[first : first + self.batch_size] for number in group]
            answers = Answers(self.engine, [inquiries[number] for number in numbers], self.batch_size)
            deque(answers.run(), maxlen=0)
            for number in numbers:
                results[number] = self._graded(answers.result(inquiries[number]), requests[number].args[1])
                self.cache_hook.add_partial("generate_until", requests[number].args, results[number])
        return [results[number] for number in range(len(requests))]
