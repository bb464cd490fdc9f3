"""`pipe.check`: whether compression has changed a context's answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from ..compress.recall.index import Index
from ..compress.source import Source
from ..config import merged
from ..engine import params as decoding
from ..engine.engine import Engine
from ..engine.limits import check_sequence
from ..inputs.prompts import ContextPrompt
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..support.checks import check_type
from .answers import Answers
from .inquiry import parse_inquiry
from .options import OTHER_WEIGHTS, check_names, parse_reading

NAMES = (decoding.NAMES - {*decoding.SAMPLING, "do_sample"}) | {"answer_prefix", "progress", OTHER_WEIGHTS}
N_PASSAGES = 4  # that its own questions are about
CUE = 40  # characters


def check(
    engine: Engine,
    context: Any,
    questions: Any,
    defaults: Mapping[str, Any],
    explicit: Mapping[str, Any],
    size: int | None,
) -> dict[str, Any]:
    check_names(explicit, NAMES, "a check")
    check_type("the context", context, CompressedContext, "a CompressedContext from compress()")
    given = merged({name: value for name, value in defaults.items() if name in NAMES}, explicit)
    if (limit := engine.runner.position_limit) is not None and context.n_tokens >= limit:
        raise ValueError(
            f"there is no full cache to compare with: the context has {context.n_tokens} tokens, and the model has "
            f"{limit} positions"
        )
    if engine.runner.after_images(context.token_ids):
        raise ValueError("there is no full cache to compare with: the context's images cannot be read again")
    questions = own_questions(engine, context) if questions is None else questions
    pressed = parse_inquiry(engine, context, {}, given | {"questions": questions})
    if not pressed.questions:
        raise ValueError("questions is empty: leave it out to have some made")
    for ids, params in pressed.questions:
        check_sequence(engine.runner, context.n_tokens, ids, params)
    prompt = ContextPrompt(context.token_ids, context.closing, 0, context.enable_thinking, context.template)
    reading = replace(parse_reading(given), rope_length=context.rope_length)
    whole = engine.read(Source(prompt, CompressionConfig(), reading))
    full = replace(pressed, sources=[Source.of(whole)] * len(pressed.sources))
    answers = Answers(engine, [pressed, full], size)
    for _ in answers.run():
        pass
    ours, theirs, rows = answers.result(pressed), answers.result(full), []
    for i, (ids, params) in enumerate(pressed.questions):
        own, along = engine.read(pressed.sources[i]), theirs["details"][i]["token_ids"]
        p, q = engine.logprobs([(whole, ids, along), (own, ids, along)], params=[params] * 2)
        kl = torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(-1).clamp(min=0)
        texts = {"question": questions[i], "answer": ours["answers"][i], "full_answer": theirs["answers"][i]}
        rows.append(texts | {"kl": float(kl.mean()) if along else 0.0})
    same = fmean(row["answer"] == row["full_answer"] for row in rows)
    return {"kl": fmean(row["kl"] for row in rows), "same": same, "questions": rows}


def own_questions(engine: Engine, context: CompressedContext) -> Sequence[str]:
    """One on the whole, and for passages throughout the text one that copies it and one on its longest word."""
    passages, questions = Index.of(engine.prompts, context).passages, ["What is this about?"]
    for k in range(N_PASSAGES if passages else 0):
        text = " ".join(passages[len(passages) * (2 * k + 1) // (2 * N_PASSAGES)].text.split())
        start = text[:CUE].rpartition(" ")[0] or text[: CUE // 4]
        questions += [f'Repeat the passage that begins with "{start}".']
        questions += [f'What is said about "{word[:CUE]}"?' for word in sorted(re.findall(r"\w+", text), key=len)[-1:]]
    return [f"\n\n{question}" for question in dict.fromkeys(questions)]
