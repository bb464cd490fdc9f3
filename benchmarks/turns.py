"""What a chat costs as it grows: the figures in docs/results.md.

python benchmarks/turns.py ceiling
python benchmarks/turns.py token
python benchmarks/turns.py chats walden.txt
"""

import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil
import torch
import typer

from kvpress_like.backends.cpu import release_freed_memory
from kvpress_like.frontend.loading import load_pipeline

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(add_completion=False)


@app.command()
def ceiling(model: str = SMALL, turns: int = 500, size: str = "2MB", window: int = 40) -> None:
    """The time of turns around the 50th, and of the last ones. The means include the compactions."""
    chat, seconds = load_pipeline(model).chat(max_cache_bytes=size, max_new_tokens=2), []
    for _ in range(turns):
        start = time.perf_counter()
        chat.ask("More")
        seconds.append(time.perf_counter() - start)
    for name, own in ("turn 50", seconds[50 - window // 2 :][:window]), (f"turn {turns}", seconds[-window:]):
        print(f"{name}: median {median(own) * 1e3:.0f} ms, mean {fmean(own) * 1e3:.0f} ms")


def _token_seconds(pipe: Any, context: Any) -> float:
    ticks = []

    def tick(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ticks.append(time.perf_counter())
        return scores

    pipe(context, question="Why?", max_new_tokens=32, eos_token_id=[], logits_processor=[tick])
    return median(b - a for a, b in pairwise(ticks))


@app.command()
def token(model: str = SMALL, turns: int = 200, repeats: int = 9) -> None:
    """A token after so many turns, taking turns with one after a single read of the same messages."""
    pipe = load_pipeline(model)
    chat = pipe.chat(max_new_tokens=2)
    for _ in range(turns):
        chat.ask("More")
    contexts = {"grown": chat.context, "read at once": pipe.compress(chat.messages)}
    rounds = [[_token_seconds(pipe, context) for context in contexts.values()] for _ in range(repeats)]
    for (name, context), seconds in zip(contexts.items(), zip(*rounds, strict=True), strict=True):
        print(f"{name}, {context.n_tokens} tokens: {median(seconds) * 1e3:.2f} ms")


@app.command()
def chats(document: Path, model: str = SMALL, tokens: int = 2000, count: int = 20) -> None:
    """The growth of the process with a document, and chats of two turns on it."""

    def resident() -> int:
        release_freed_memory()
        return psutil.Process().memory_info().rss

    pipe = load_pipeline(model)
    text = pipe.tokenizer.decode(pipe.tokenizer.encode(document.read_text("utf-8-sig")[: 8 * tokens])[:tokens])
    pipe.chat(text[:1000], max_new_tokens=2).ask("Why?")  # one-time costs
    start, context = resident(), pipe.compress(text)
    held = [pipe.chat(context, max_new_tokens=16) for _ in range(count)]
    for n, chat in enumerate(held):
        chat.ask(f"What does sentence {n + 1} say?")
        chat.ask("Why?")
    print(f"{(resident() - start) / context.nbytes:.2f} copies of the document's {context.nbytes / 1e6:.0f} MB")


if __name__ == "__main__":
    app()
