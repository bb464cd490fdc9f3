"""Measures what docs/results.md states: quality against bytes, a token's time, and resident memory.

    python benchmarks/bits.py quality SQUAD.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --output 135M.jsonl

SQUAD.jsonl is as for fitted.py. The same command resumes. bits_report.py makes the tables and the plot.
"""

import copy
import json
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import median
from typing import Annotated, Any

import psutil
import torch
import typer
from fitted import held_out

import kvpress_like as kv
from kvpress_like.evaluation import score
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.kv.bits import parse_bits
from kvpress_like.kv.codes import overhead, row_bytes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = "bits:8 bits:6,4 bits:4 kvzip:6,4@10 kvzip:4@25 kvzip:4@50 fitted:6,4@10 fitted:4@25 fitted:4@50"
NAMES = ("amber", "falcon", "harbour", "meadow", "quartz", "tulip", "violin", "walnut")
ANSWER_TOKENS = 8  # of a reference answer, along which the KL is taken

app = typer.Typer(add_completion=False)
Squad = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
Row = dict[str, Any]


def variant_of(pipe: Any, name: str, n_tokens: int) -> kv.Variant:
    """PRESS:BITS@TIMES, sized to be so many times smaller than a 16-bit cache.

    The press "size" is `max_cache_bytes` alone.
    """
    name, _, times = name.partition("@")
    press, _, widths = name.partition(":")
    bits, spec = parse_bits(widths or None), pipe.engine.runner.specs[0]
    if not times:
        return kv.Variant(bits=bits)
    head = 2 * 2 * spec.key_size * n_tokens / float(times)
    if press == "size":
        return kv.Variant(max_cache_bytes=int(head * spec.n_heads * len(pipe.engine.runner.specs)), bits=bits)
    notes = 1 + (press == "fitted")  # a position, and a bias
    if bits is None:
        return kv.Variant(kv.make_press(press), int(head / (2 * spec.key_size * spec.dtype.itemsize + 4 * notes)))
    head -= sum(overhead(spec.n_heads, spec.key_size, width, spec.dtype) for width in bits) / spec.n_heads
    entry = sum(row_bytes(spec.key_size, width) for width in bits) + 2 * notes
    return kv.Variant(kv.make_press(press), int(head / entry), bits=bits)


def with_needles(text: str, count: int) -> tuple[str, list[Row]]:
    """RULER's needles, spread evenly among the sentences, and a question for each."""
    rng, sentences, rows = Random(text), text.split(". "), []
    for n, name in reversed(list(enumerate(rng.sample(NAMES, count)))):
        number = str(rng.randrange(10**6, 10**7))
        sentences.insert(
            (2 * n + 1) * len(sentences) // (2 * count), f"The special magic number for {name} is {number}"
        )
        start = f"The special magic number for {name} is"
        rows.append({"question": f"What is the special magic number for {name}?", "answer": [number], "start": start})
    return ". ".join(sentences), rows


def along(pipe: Any, context: kv.CompressedContext, rows: Sequence[Row]) -> list[torch.Tensor]:
    """For each row, the log-probabilities before each token of its reference answer."""
    prompts = pipe.engine.prompts
    asked = [prompts.question(f"\n\nQuestion: {row['question']}", context) for row in rows]
    answers = [prompts.encode(row["answer"][0])[:ANSWER_TOKENS] for row in rows]
    return pipe.engine.logprobs([(context, *pair) for pair in zip(asked, answers, strict=True)])


def answered(pipe: Any, context: kv.CompressedContext, rows: Sequence[Row], metric: str) -> list[float]:
    items = [
        {"context": context, "question": f"\n\nQuestion: {row['question']}", "answer_prefix": row.get("start")}
        for row in rows
    ]
    results = pipe(items, max_new_tokens=9 if metric == "contains" else 20)
    return [
        score("file", "qa", r["answer"], row["answer"], metric=metric) for r, row in zip(results, rows, strict=True)
    ]


@app.command()
def quality(
    squad: Squad,
    output: Annotated[Path, typer.Option(help="A line is added for each passage and variant.")],
    model: str = SMOL,
    passages: int = 2,
    questions: int = 8,
    needles: Annotated[int, typer.Option(max=len(NAMES), help="Put into each passage.")] = 3,
    words: tuple[int, int] = (820, 1000),
    variants: str = VARIANTS,
    f1: bool = True,
) -> None:
    pipe, rows = load_pipeline(model, dtype="bfloat16"), held_out(squad, passages, questions, words)
    lines = map(json.loads, output.read_text().splitlines()) if output.exists() else ()
    done = {(line["passage"], line["variant"]) for line in lines}
    for n in range(passages):
        asked = rows[n * questions : (n + 1) * questions]
        text, hidden = with_needles(asked[0]["context"], needles)
        if not (names := [name for name in variants.split() if (n, name) not in done]):
            continue
        n_tokens = len(pipe.engine.prompts.context(text).token_ids)
        made = pipe.compress_many(text, [kv.Variant(), *(variant_of(pipe, name, n_tokens) for name in names)], seed=0)
        expected = along(pipe, made[0][0], asked)
        for name, (context, timing) in zip(["full", *names], made, strict=True):
            if (n, name) in done:
                continue
            found = expected if name == "full" else along(pipe, context, asked)
            line = {"passage": n, "variant": name, **context.compression, **vars(timing)}
            line["kl"] = [
                kl for p, q in zip(expected, found, strict=True) for kl in (p.exp() * (p - q)).sum(1).tolist()
            ]
            line["f1"] = answered(pipe, context, asked, "f1") if f1 else []
            line["needles"] = answered(pipe, context, hidden, "contains")
            with output.open("a") as file:
                print(json.dumps(line), file=file)


def opening(pipe: Any, squad: Path, n_tokens: int) -> str:
    rows = held_out(squad, 8, 1, (820, 1000))
    return pipe.tokenizer.decode(
        pipe.tokenizer.encode("\n\n".join(row["context"] for row in rows), verbose=False)[:n_tokens]
    )


@app.command()
def speed(squad: Squad, model: str = SMOL, tokens: int = 7900, turns: int = 7) -> None:
    """The median time of a token, with no press. The widths take turns, so that all feel the same noise."""
    pipe = load_pipeline(model, dtype="bfloat16")
    full = pipe.compress(opening(pipe, squad, tokens))
    contexts = {bits: pipe.compress(full, bits=bits) for bits in (16, 8, (6, 4), 4)}
    seconds: dict[Any, list[float]] = {bits: [] for bits in contexts}
    for bits in [*contexts] * turns:
        ticks: list[float] = []

        def tick(ids: torch.Tensor, scores: torch.Tensor, ticks: list[float] = ticks) -> torch.Tensor:
            ticks.append(time.perf_counter())
            return scores

        pipe(contexts[bits], "Why?", max_new_tokens=25, ignore_eos=True, logits_processor=[tick])
        seconds[bits].append((ticks[-1] - ticks[0]) / (len(ticks) - 1))
    for bits, context in contexts.items():
        print(f"{bits}: {context}, a token in {1000 * median(seconds[bits]):.1f} ms")


@app.command()
def memory(squad: Squad, model: str = SMOL, tokens: int = 600, count: int = 50) -> None:
    """How much the process grows for `count` contexts, each asked once. None is freed, so none reuses another's."""
    pipe, process, held = load_pipeline(model, dtype="bfloat16"), psutil.Process(), []
    full = pipe.compress(opening(pipe, squad, tokens))
    for bits in ((6, 4), 8, 16):
        for n in range(-2, count):
            if n == 0:
                before = process.memory_info().rss
            held.append(copy.deepcopy(full) if bits == 16 else pipe.compress(full, bits=bits))
            pipe(held[-1], max_new_tokens=1)
        grown = process.memory_info().rss - before
        print(f"{bits}: cache_bytes {count * held[-1].nbytes / 1e6:.0f} MB, resident {grown / 1e6:.0f} MB")


if __name__ == "__main__":
    app()
