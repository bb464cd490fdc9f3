"""Answers about one document from the full cache and from a quarter of it, side by side."""

from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from transformers import pipeline

import kvpress_like as kv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the name of the observatory's cat?",
    "Where does the key to the generator shed hang?",
    "In what year did the observatory open?",
    "How many logbooks does the archive hold?",
]
PRESSES = {"No press": None, "Fitted 0.75 (the default)": kv.FittedPress(0.75), "KVzip 0.75": kv.KVzipPress(0.75)}


def main() -> None:
    pipe = pipeline("kv-press-text-generation", model=MODEL)
    text = Path(__file__).with_name("observatory.txt").read_text(encoding="utf-8")

    # One prefill serves all the presses, and all the answers are one batch.
    contexts = [context for context, _ in pipe.compress_many(text, [kv.Variant(press) for press in PRESSES.values()])]
    results = pipe(contexts, questions=[f"\n{question}" for question in QUESTIONS], max_new_tokens=24)

    table = Table("Question", *PRESSES, title=f"{MODEL}, {contexts[0].n_tokens} tokens", show_lines=True)
    for i, question in enumerate(QUESTIONS):
        table.add_row(question, *(f"{out['answers'][i]} [{out['details'][i]['finish_reason']}]" for out in results))
    table.add_row("Entries", *(f"{context.n_entries:,}" for context in contexts))
    table.add_row("Memory", *(decimal(context.nbytes) for context in contexts))
    Console(markup=False, highlight=False).print(table)


if __name__ == "__main__":
    main()
