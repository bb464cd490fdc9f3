"""`pipe.score`: the model's log-probabilities of given continuations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..config import merged, remembered_config
from ..engine.cache import SequenceCache, SequenceCeiling
from ..engine.engine import Engine
from ..engine.forcing import forced
from ..engine.params import SamplingParams
from ..kv.context import CompressedContext
from ..kv.texts import texts_before
from ..support.errors import not_finite
from .inquiry import parse_inquiry, plan_inquiry, settled
from .options import CONTEXT, check_names, flag, is_chat
from .source import open_context

NAMES = CONTEXT | {"answer_prefix", "recall", "retriever", "selector"}


def score(
    engine: Engine,
    context: Any,
    continuations: Sequence[str],
    question: str | None,
    defaults: Mapping[str, Any],
    explicit: Mapping[str, Any],
    batch_size: int,
) -> list[dict[str, Any]]:
    check_names(explicit, NAMES, "scoring")
    defaults = {name: value for name, value in defaults.items() if name in NAMES}
    answers = _encoded(engine, continuations, flag(merged(defaults, explicit), "allow_special_tokens"))
    longest = max(map(len, answers), default=0)
    if question is not None or is_chat(context):
        inquiry = parse_inquiry(
            engine, context, defaults, {**explicit, "question": question, "max_new_tokens": longest}
        )
        [source], [(prompt, params)] = inquiry.sources, inquiry.questions
        ready = engine.read(source)
    else:
        if explicit.get("answer_prefix"):
            raise ValueError("answer_prefix needs a question: without one, make it part of the context")
        # The context's last token is read again, since its logits give the continuation's first token.
        opened, given = open_context(engine, context, defaults, explicit), merged(defaults, explicit)
        ids = (opened.base or opened.prompt).token_ids
        if not ids:
            raise ValueError("the context is empty, so nothing comes before the continuation's first token")
        prompt, own = [ids[-1]], {name: given.get(name) for name in ("seed", "recall", "retriever", "selector")}
        params = engine.sampling_params(own | {"max_new_tokens": max(0, longest - 1)})
        opened, ceiling = settled(engine, opened, [(prompt, params)])
        if opened.ready is None and not engine.can_cut(opened.config, opened.reading, len(ids)):
            texts = texts_before(opened.prompt.texts or (), len(ids) - 1)
            opened = replace(opened, prompt=replace(opened.prompt, token_ids=ids[:-1], texts=texts))
        inquiry = plan_inquiry(engine, opened, ceiling, [(prompt, params)])
        ready = _first(engine, engine.read(inquiry.sources[0]), len(ids) - 1)
    results = score_ids(engine, ready, prompt, answers, params.seed, inquiry.ceiling, batch_size, params)
    return [{key: result[key] for key in ("token_ids", "logprobs", "is_greedy")} for result in results]


def score_ids(
    engine: Engine,
    context: CompressedContext,
    prompt: Sequence[int],
    answers: Sequence[Sequence[int]],
    seed: int | None,
    ceiling: SequenceCeiling | None,
    batch_size: int,
    params: SamplingParams | None = None,
) -> list[dict[str, Any]]:
    """`pipe.score` in terms of token ids, with the bytes that each sequence held. The prompt cannot be empty."""
    own = replace(params or SamplingParams(), seed=seed, max_new_tokens=max(map(len, answers), default=0))
    recalled = engine.cache(context, prompt, own, ceiling).recalled
    results: list[dict[str, Any]] = [{"token_ids": answer, "logprobs": [], "is_greedy": True} for answer in answers]
    for first in range(0, len(answers), batch_size):
        group = results[first : first + batch_size]
        sequences = [
            (SequenceCache(context, prompt, seed, ceiling, recalled, own.selector), one["token_ids"]) for one in group
        ]
        for i, tokens, logprobs in forced(engine.backend, sequences):
            found = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0]
            if found.isnan().any():
                raise not_finite("logits")
            group[i]["logprobs"] += found.tolist()
            group[i]["is_greedy"] &= logprobs.argmax(-1).tolist() == list(tokens)
        for result, (cache, _) in zip(group, sequences, strict=True):
            result |= {"peak_cache_bytes": cache.peak_bytes, "final_cache_bytes": cache.nbytes}
    return results


def _encoded(engine: Engine, continuations: Any, allowed: bool) -> list[list[int]]:
    if not isinstance(continuations, list | tuple) or not all(isinstance(one, str) for one in continuations):
        raise TypeError(f"continuations must be a list of strings, not {continuations!r:.60}")
    return [engine.prompts.encode(engine.prompts.escape(text, allowed)) for text in continuations]


def _first(engine: Engine, context: CompressedContext, n_tokens: int) -> CompressedContext:
    if context.n_tokens <= n_tokens:
        return context
    return engine.rewound(
        context, n_tokens, lambda: engine.compressor(remembered_config(engine.runner, context, {}, {}))
    )
