"""Compares FittedPress and AutoPress with the best evicting presses, through the harness. See docs/results.md.

    python benchmarks/fitted.py SQUAD.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --output-dir results/135M

SQUAD.jsonl has rows of `context`, `question` and `answer` from the SQuAD v1.1 dev set, each context a run of
paragraphs joined by blank lines. The same command resumes. fitted_report.py makes the tables and the plot.
"""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer

from kvpress_like.evaluation import evaluate
from kvpress_like.evaluation.sources.files import read_samples
from kvpress_like.evaluation.sources.sample import Sample
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.presses.registry import make_press

HELD_OUT = ("black death", "jacksonville", "pharmac", "victoria")  # the articles that played no part in tuning
RATIOS = (0.75, 0.9, 0.95)
TOLERANCES = (0.05, 0.15)
NEEDLES = ["niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multikey_2"]
WORDS, LONG_WORDS = (300, 400), (1200, 1700)
SUMMARY = "Summarise the text in detail."


class Part(StrEnum):
    squad = "squad"
    ruler = "ruler"
    long = "long"
    summaries = "summaries"
    texts = "texts"


def passages(samples: Sequence[Sample], n_questions: int, sizes: tuple[int, int]) -> Iterator[list[dict[str, Any]]]:
    """Runs of one context's paragraphs with `sizes` words, each as the rows of questions that are answered in it."""
    paragraphs = samples[0].context.split("\n\n")

    def home(sample: Sample) -> int:
        words = set(re.findall(r"\w{4,}", sample.question.lower()))
        fits = [(any(a in text for a in sample.answer), sum(w in text.lower() for w in words)) for text in paragraphs]
        return fits.index(max(fits))

    first = 0
    for stop in range(1, len(paragraphs) + 1):
        while len((text := "\n\n".join(paragraphs[first:stop])).split()) > sizes[1]:
            first += 1
        asked = [sample for sample in samples if first <= home(sample) < stop]
        if len(text.split()) >= sizes[0] and len(asked) >= n_questions:
            spread = (asked[n * len(asked) // n_questions] for n in range(n_questions))
            yield [{"context": text, "question": one.question, "answer": one.answer} for one in spread]
            first = stop


def held_out(squad: Path, count: int, n_questions: int, sizes: tuple[int, int] = WORDS) -> list[dict[str, Any]]:
    """The rows of `count` passages, taken from the held-out articles in turn."""
    contexts: dict[str, list[Sample]] = {}
    for sample in read_samples(squad):
        contexts.setdefault(sample.context, []).append(sample)
    articles = [
        [
            rows
            for text, own in contexts.items()
            if text.lower().count(name) > 2
            for rows in passages(own, n_questions, sizes)
        ]
        for name in HELD_OUT
    ]
    found = list(filter(None, chain(*zip_longest(*articles))))
    if len(found) < count:
        raise typer.BadParameter(f"{squad} gives {len(found)} passages of the held-out articles, not {count}")
    return list(chain(*found[:count]))


def equal_bytes(pipe: Any) -> dict[str, Any]:
    """FittedPress, keeping fewer entries than the others to pay for its biases."""
    spec = pipe.engine.runner.specs[0]
    entry = (spec.key_size + spec.value_size) * spec.dtype.itemsize + 4  # with its position
    return {"name": "fitted", "ratios": [round(1 - (1 - ratio) * entry / (entry + 4) + 5e-6, 5) for ratio in RATIOS]}


def choices(pipe: Any) -> dict[str, Any]:
    """What AutoPress keeps of a text that is all information, and of one that has little."""
    rng = Random(0)
    texts = {
        "random pairs": "\n".join(
            f"{uuid.UUID(int=rng.getrandbits(128)).hex[:8]}: {rng.randrange(10**6)}" for _ in range(28)
        ),
        "repetitive prose": "The ferry leaves at seven. It crosses the bay and comes back before noon. " * 25,
    }
    return {name: pipe.compress(text, make_press("auto")).compression for name, text in texts.items()}


def main(
    squad: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    model: Annotated[str, typer.Option()],
    output_dir: Annotated[Path, typer.Option()],
    part: Annotated[list[Part] | None, typer.Option(help="Default: all.")] = None,
    n_passages: Annotated[int, typer.Option("--passages", min=1)] = 8,
    questions: Annotated[int, typer.Option(min=1, help="For each passage.")] = 6,
    with_auto: Annotated[bool, typer.Option("--auto/--no-auto", help="Include AutoPress in the SQuAD part.")] = True,
    n_long: Annotated[int, typer.Option("--long-passages", min=1, help="Also how many short ones are summarised.")] = 4,
    needles: Annotated[int, typer.Option(min=1, help="Samples for each of four RULER tasks.")] = 3,
    needle_length: Annotated[
        int, typer.Option(help="RULER's context length, which includes 128 for the answer.")
    ] = 640,
) -> None:
    parts, rows = part or list(Part), {Part.squad: held_out(squad, n_passages, questions)}
    if Part.long in parts:
        rows[Part.long] = held_out(squad, n_long, questions, LONG_WORDS)
    if Part.summaries in parts:
        rows[Part.summaries] = [row | {"question": SUMMARY} for row in held_out(squad, n_long, questions)[::questions]]
    pipe = load_pipeline(model, dtype="float32")
    output_dir.mkdir(parents=True, exist_ok=True)
    auto = [{"name": "auto", "options": {"max_kl": kl}, "label": f"auto {kl}"} for kl in TOLERANCES if with_auto]
    for one in parts:
        run = {"pipe": pipe, "ratios": list(RATIOS), "fidelity": True, "output_dir": output_dir / one}
        if one in rows:
            dataset = output_dir / f"{one}.jsonl"
            dataset.write_text("".join(json.dumps(row) + "\n" for row in rows[one]))
            presses = ["kvzip", "kvzip_plus", "kvgrad", equal_bytes(pipe), *(auto if one is Part.squad else [])]
            evaluate(dataset=dataset, presses=presses, max_new_tokens=200 if one is Part.summaries else 24, **run)
        elif one is Part.ruler:
            sizes = {"context_lengths": [needle_length], "samples_per_task": needles, "max_new_tokens": 48}
            evaluate(tasks=NEEDLES, presses=["kvzip", "kvgrad", equal_bytes(pipe)], **sizes, **run)
        else:
            (output_dir / f"{one}.json").write_text(json.dumps(choices(pipe), indent=1))


if __name__ == "__main__":
    typer.run(main)
