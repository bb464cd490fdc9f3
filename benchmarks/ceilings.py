"""Quality under a ceiling, and of joined contexts: the figures in docs/results.md.

python benchmarks/ceilings.py recall --model HuggingFaceTB/SmolLM2-360M-Instruct
python benchmarks/ceilings.py perplexity walden.txt --model HuggingFaceTB/SmolLM2-360M-Instruct
python benchmarks/ceilings.py join squad.jsonl
"""

import math
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import kvpress_like as kv
from kvpress_like.evaluation.sources.chats import FACTS
from kvpress_like.evaluation.sources.files import read_samples
from kvpress_like.frontend.loading import load_pipeline

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Presses = Annotated[list[str], typer.Option("--press", help="A press's name, or `default` for none given.")]

app = typer.Typer(add_completion=False)


def _limited(name: str, size: int) -> dict[str, Any]:
    return {"max_cache_bytes": size} | ({} if name == "default" else {"press": kv.make_press(name)})


def _recalled(pipe: Any, facts: dict[str, str], **options: Any) -> tuple[int, int]:
    """How many facts come back, each asked of the chat as it stands after the last one; and the most bytes held."""
    chat, peaks = pipe.chat(max_new_tokens=24, **options), []
    for name, value in facts.items():
        peaks.append(chat.ask(f"My {name} is {value}.")["details"]["peak_cache_bytes"])
    items = [
        {
            "context": chat.context,
            "question": f"What did I say my {name} is?",
            "answer_prefix": f"You said your {name} is",
        }
        for name in facts
    ]
    results = pipe(items, max_new_tokens=6, batch_size=len(items), **options)
    right = sum(value.lower() in one["answer"].lower() for value, one in zip(facts.values(), results, strict=True))
    return right, max(peaks + [one["details"]["peak_cache_bytes"] for one in results])


@app.command()
def recall(press: Presses, model: str = SMALL, chats: int = 2, first: int = 0, share: float = 0.25) -> None:
    """Twenty facts over twenty turns, and then a question for each."""
    pipe = load_pipeline(model)
    for seed in range(first, first + chats):
        draw = random.Random(seed)
        facts = {name: draw.choice(FACTS[name].split()) for name in draw.sample(list(FACTS), len(FACTS))}
        right, full = _recalled(pipe, facts)
        print(f"chat {seed}, full cache: {right} of {len(facts)} in {full} bytes", flush=True)
        for name in press:
            began = time.process_time()
            right, peak = _recalled(pipe, facts, **_limited(name, int(full * share)))
            print(f"chat {seed}, {name}: {right} in {peak} bytes, {time.process_time() - began:.0f} s", flush=True)


@app.command()
def perplexity(
    text: Path, press: Presses, model: str = SMALL, tokens: int = 6000, skip: int = 0, share: float = 0.1
) -> None:
    """Of a text that is read token by token, after `skip` characters."""
    pipe = load_pipeline(model)
    ids = pipe.tokenizer.encode(
        text.read_text(encoding="utf-8")[skip:][: 8 * tokens], add_special_tokens=False, verbose=False
    )
    passage, size = pipe.tokenizer.decode(ids[:tokens]), int(tokens * pipe.engine.runner.token_bytes * share)
    for name in press:
        began = time.process_time()
        [scored] = pipe.score("", [passage], **({} if name == "no_press" else _limited(name, size)))
        value, seconds = math.exp(-fmean(scored["logprobs"])), time.process_time() - began
        print(f"{name}: {value:.2f} over {len(scored['logprobs'])} tokens, {seconds:.0f} s", flush=True)


@app.command()
def join(data: Path, model: str = SMALL, groups: int = 4, documents: int = 3, press: str = "kvzip") -> None:
    """Documents compressed apart and joined, against the same documents read together, whole and at ratio 0.5."""
    pipe, by_text, found = load_pipeline(model), defaultdict(list), defaultdict(list)
    for sample in read_samples(data):
        by_text[sample.context].append(sample)
    texts = random.Random(0).sample(list(by_text), groups * documents)
    variants = [kv.Variant(), kv.Variant(kv.make_press(press, 0.5))]
    for group in (texts[at : at + documents] for at in range(0, len(texts), documents)):
        parts = [" ".join(text.split()[:250]) + "\n\n" for text in group]
        samples = [
            sample
            for text, part in zip(group, parts, strict=True)
            for sample in [one for one in by_text[text] if one.answer[0] in part][:3]
        ]
        together = [context for context, _ in pipe.compress_many("".join(parts), variants)]
        apart = zip(*([context for context, _ in pipe.compress_many(part, variants)] for part in parts), strict=True)
        names = "together", f"together, {press}", "joined", f"joined, {press}"
        questions, expected = [sample.question for sample in samples], None
        for name, context in zip(names, [*together, *map(pipe.join, apart)], strict=True):
            result = pipe(context, questions=questions, max_new_tokens=16)
            if expected is None:
                prompts = [pipe.engine.prompts.question(question, context) for question in questions]
                rows = [(prompt, one["token_ids"]) for prompt, one in zip(prompts, result["details"], strict=True)]
            logprobs = pipe.engine.logprobs([(context, *row) for row in rows])
            expected = expected or logprobs
            for sample, answer, p, q in zip(samples, result["answers"], expected, logprobs, strict=True):
                contained = any(one.lower() in answer.lower() for one in sample.answer)
                found[name].append((float((p.exp() * (p - q)).sum(-1).mean()), contained))
    for name, values in found.items():
        kl, contains = map(fmean, zip(*values, strict=True))
        print(f"{name}: KL {kl:.3f}, answer contained {contains:.2f}, {len(values)} questions")


if __name__ == "__main__":
    app()
