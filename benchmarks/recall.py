"""What recall wins back, with a size alone. The figures are in docs/results.md.

python benchmarks/recall.py articles squad.jsonl --first 0 7   # rows of `context`, `question` and `answer`
python benchmarks/recall.py uuids
python benchmarks/recall.py book walden.txt
"""

import json
import random
import resource
import time
import uuid
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer
from transformers import pipeline

import kvpress_like as kv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = """harbour attic vault cellar lighthouse garage library bakery chapel windmill observatory laboratory warehouse
greenhouse boathouse armoury gallery pharmacy stadium embassy""".split()  # noqa: SIM905
ARTICLE = 14_000  # characters, which are about 3,000 tokens
N_QUESTIONS, ANSWER_TOKENS = 12, 8

app = typer.Typer()


def planted(text: str, count: int, seed: int) -> tuple[str, dict[str, str]]:
    """With a seven-digit code in each of so many equal stretches."""
    rng, paragraphs = random.Random(seed), text.split("\n\n")
    codes = {thing: str(rng.randrange(10**6, 10**7)) for thing in THINGS[:count]}
    for k, (thing, code) in enumerate(codes.items()):
        at = rng.randrange(k * len(paragraphs) // count, (k + 1) * len(paragraphs) // count)
        paragraphs[at] += f" The access code of the {thing} is {code}."
    return "\n\n".join(paragraphs), codes


def copied(pipe: Any, context: Any, what: str, values: dict[str, str], **options: Any) -> int:
    """How many of the values greedy decoding writes, once the answer has begun with its own subject."""
    return sum(
        pipe.score(
            context,
            [f" {value}"],
            f"\n\nWhat is the {what} of the {thing}?",
            answer_prefix=f"The {what} of the {thing} is",
            **options,
        )[0]["is_greedy"]
        for thing, value in values.items()
    )


def smaller(pipe: Any, text: str, whole: Any, factors: list[int]) -> dict[int, Any]:
    made = pipe.compress_many(text, [kv.Variant(max_cache_bytes=whole.nbytes // factor) for factor in factors])
    return {factor: context for factor, (context, _) in zip(factors, made, strict=True)}


@app.command()
def articles(file: Path, first: Annotated[list[int], typer.Option()], factor: list[int] | None = None) -> None:
    """An article is two consecutive contexts of the file, from each `first`. KL is along the reference answers."""
    pipe, rows = pipeline(kv.TASK, model=MODEL), [json.loads(line) for line in file.read_text().splitlines()]
    engine, contexts = pipe.engine, list(dict.fromkeys(row["context"] for row in rows))
    for number in first:
        own = contexts[number : number + 2]
        text = "\n\n".join(own)[:ARTICLE].rpartition("\n\n")[0]
        asked = [row for row in rows if row["context"] in own and row["answer"][0] in text][: N_QUESTIONS * 2 : 2]
        text, codes = planted(text, 4, number)
        whole = pipe.compress(text)
        questions = [engine.prompts.question(f"\n\nQuestion: {row['question']}", whole) for row in asked]
        pairs = list(
            zip(questions, (engine.prompts.encode(r["answer"][0])[:ANSWER_TOKENS] for r in asked), strict=True)
        )
        p = torch.cat(engine.logprobs([(whole, *pair) for pair in pairs]))
        print(f"{number}: {whole.n_tokens} tokens, full cache: {copied(pipe, whole, 'access code', codes)} of 4 codes")
        for times, context in smaller(pipe, text, whole, factor or [100, 25, 10]).items():
            for recall in (0, None):
                options = [engine.sampling_params({"recall": recall})] * len(pairs)
                q = torch.cat(engine.logprobs([(context, *pair) for pair in pairs], params=options))
                kl, count = (
                    (p.exp() * (p - q)).sum(-1).mean(),
                    copied(pipe, context, "access code", codes, recall=recall),
                )
                print(f"  {times}x, recall={recall}: KL {kl:.4f}, {count} of 4 codes", flush=True)


@app.command()
def uuids(seed: int = 0, factor: list[int] | None = None) -> None:
    pipe, rng = pipeline(kv.TASK, model=MODEL), random.Random(seed)
    values = {thing: str(uuid.UUID(int=rng.getrandbits(128), version=4)) for thing in THINGS}
    text = "\n".join(f"The ID of the {thing} is {value}." for thing, value in values.items())
    whole = pipe.compress(text)
    print(f"{whole.n_tokens} tokens, full cache: {copied(pipe, whole, 'ID', values)} of {len(values)}")
    for times, context in smaller(pipe, text, whole, factor or [25]).items():
        for recall in (0, None):
            print(f"  {times}x, recall={recall}: {copied(pipe, context, 'ID', values, recall=recall)}", flush=True)


@app.command()
def book(file: Path, size: str = "20MB", seed: int = 0, save: Path | None = None) -> None:
    """A plain prefill of 2,000 tokens is timed before and after. The answers are free, with no prefix."""
    pipe, (text, codes) = pipeline(kv.TASK, model=MODEL), planted(file.read_text(), len(THINGS), seed)
    start = pipe.tokenizer.decode(pipe.tokenizer.encode(text[:20_000])[:2000])

    def timed(work: Any, *args: Any, **options: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        return work(*args, **options), time.perf_counter() - began

    def plain() -> float:
        context, seconds = timed(pipe.compress, start)
        return seconds / context.n_tokens

    plains = [plain() for _ in range(3)][1:]
    context, seconds = timed(pipe.compress, text, max_cache_bytes=size)
    plains += [plain(), plain()]
    print(f"{context}: {seconds:.0f} s, {seconds / context.n_tokens / median(plains):.2f} times a plain token")
    if save is not None:
        context.save(save)
    questions = [f"\n\nWhat is the access code of the {thing}?" for thing in codes]
    firsts = [timed(pipe, context, question, max_new_tokens=1)[1] for question in questions[:6]]
    options = pipe.engine.sampling_params({})
    ids = [pipe.engine.prompts.question(question, context) for question in questions]
    finding = median(timed(pipe.engine.cache, context, one, options)[1] for one in ids)
    print(f"First token {median(firsts[1:]):.3f} s ({firsts[0]:.2f} with the index), of which finding {finding:.4f} s")
    for recall in (None, 0):
        result, right, cited = pipe(context, questions=questions, max_new_tokens=40, recall=recall), 0, 0
        for code, answer, details in zip(codes.values(), result["answers"], result["details"], strict=True):
            right += code in answer
            cited += code in answer and any(code in text[one["start"] : one["end"]] for one in details["recalled"][:1])
        print(f"recall={recall}: {right} of {len(codes)} facts, {cited} with the right first citation")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Index {context.index_bytes / 1e6:.1f} MB, process {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    app()
