"""Times a sweep of 8 presses at 4 ratios through the harness, and the same work through kvpress's pipeline.

    python benchmarks/sweep.py --kvpress-python PEER/bin/python
    python benchmarks/sweep.py --kvpress-python PEER/bin/python --model llama-3.1-8b --device cuda --tokens 4096

The harness is timed whole: it also tokenizes, runs no_press, scores, and writes its records and report. kvpress is
timed on prefill and decode only, with its faster attention backend for each. Neither counts loading or a warm-up.
"""

import json
import tempfile
import time
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import kvpress_like as kv
from kvpress_like.bench.meter import Task
from kvpress_like.bench.models import SHAPES, random_model, word_tokenizer
from kvpress_like.bench.remote import describe, find_python, peer_process
from kvpress_like.bench.text import Document
from kvpress_like.evaluation import evaluate
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.presses.registry import make_press

PRESSES = ["random", "knorm", "keydiff", "streaming_llm", "snapkv", "tova", "adakv_snapkv", "expected_attention"]
RATIOS = [0.25, 0.5, 0.75, 0.875]


def open_pipeline(model: str, device: str, dtype: str, document: Document) -> Any:
    if model in SHAPES:
        weights = random_model(model, device, dtype, "sdpa")
        tokenizer = word_tokenizer(weights.config.vocab_size, [document.text, *document.questions])
        pipe = kv.KVPressTextGenerationPipeline(weights, tokenizer, device=device)
    else:
        pipe = load_pipeline(model, device, dtype, "sdpa")
    pipe.model.generation_config.eos_token_id = []  # Every answer runs to its budget, on both sides.
    return pipe


def time_harness(pipe: Any, rows: list[dict[str, str]], new_tokens: int) -> tuple[float, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "rows.json")).write_text(json.dumps(rows))
        began = time.perf_counter()
        sweep = {"presses": PRESSES, "ratios": RATIOS, "max_new_tokens": new_tokens}
        summary = evaluate(pipe=pipe, dataset=data, output_dir=Path(folder, "out"), progress=False, **sweep)
        seconds = time.perf_counter() - began
    if summary["failed"] or any(result["new_tokens"] != new_tokens for result in summary["results"]):
        raise RuntimeError(f"the harness did not do the whole work: {summary['errors']}")
    return seconds, summary


def main(
    kvpress_python: Annotated[str, typer.Option(help="The Python of an environment with kvpress.")],
    model: Annotated[
        str, typer.Option(help=f"A model, or a shape with random weights: {', '.join(SHAPES)}.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "cpu",
    tokens: Annotated[int, typer.Option(min=200, help="Of each context.")] = 1000,
    new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    contexts: Annotated[int, typer.Option(min=1, max=100)] = 1,
) -> None:
    python, document = find_python(kvpress_python), Document.made_up()
    dtype = "float32" if device == "cpu" else "bfloat16"
    pipe = open_pipeline(model, device, dtype, document)
    prompts, days = pipe.engine.prompts, document.text.split("\n")

    def row(number: int, length: int) -> dict[str, str]:
        text = "\n".join((days[number:] + days[:number]) * (1 + length // 10_000))
        prompt = prompts.context(text)
        context = prompts.decode(prompt.token_ids[prompt.n_opening : length])
        return {"context": context, "question": document.questions[number + 1], "answer": "none"}

    def task(row: dict[str, str], budget: int) -> dict[str, Any]:
        prompt = prompts.context(row["context"])
        return asdict(Task(list(prompt.token_ids), [prompts.question(row["question"], prompt.closing)], budget))

    rows = [row(number, tokens) for number in range(contexts)]
    warm_up = row(contexts, 200)
    time_harness(pipe, [warm_up], 4)
    ours, summary = time_harness(pipe, rows, new_tokens)

    with peer_process(python) as ask:
        settings = {"model": model, "random": model in SHAPES, "device": device, "dtype": dtype, "attention": "sdpa"}
        versions = ask({**settings, "threads": torch.get_num_threads(), "trust_remote_code": False})
        ask({"task": task(warm_up, 4), "press": describe(make_press(PRESSES[-1], 0.5))})
        readings = [
            ask({"task": task(one, new_tokens), "press": describe(make_press(press, ratio))})
            for one, press, ratio in product(rows, PRESSES, RATIOS)
        ]
    theirs = sum(reading["prefill"] + reading["answers"] for reading in readings)
    result = {
        "model": model,
        "dtype": dtype,
        "contexts": contexts,
        "context_tokens": summary["results"][0]["context_tokens"],
        "new_tokens": new_tokens,
        "variants": len(PRESSES) * len(RATIOS),
        "hardware": summary["hardware"],
        "versions": {"harness": summary["versions"], "kvpress": versions},
        "seconds": {"harness": round(ours, 2), "kvpress": round(theirs, 2)},
        "times_faster": round(theirs / ours, 1),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    typer.run(main)
