"""The KL of FittedPress's efforts and of KVzip on one text, for which a single prefill serves all. See docs/results.md.

    python benchmarks/fitted_efforts.py ROWS.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --output kl.json

ROWS.jsonl has rows of `context` and `question`. The first context is used, with all the questions on it. The same
command resumes.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

import kvpress_like as kv
from kvpress_like.evaluation.sources.files import read_samples
from kvpress_like.evaluation.store import write_atomically
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.prefill import Prefill
from kvpress_like.presses.fitting.probing import answer_probes, divergences

RATIOS = (0.75, 0.9, 0.95)
ANSWER_TOKENS = 16


@dataclass
class Study(kv.BasePress):
    """Presses nothing, and measures the other presses on the prefill that it is given."""

    questions: list[str]
    names: list[str]
    output: Path

    own_needs = kv.Needs.CONTEXT

    def press_context(self, prefill: Prefill) -> Prefill:
        prompts = [prefill.prompts.encode(f"\n\n{one}{prefill.prompts.frame()[1]}") for one in self.questions]
        answered = answer_probes(prefill, prompts, ANSWER_TOKENS)
        results = json.loads(self.output.read_bytes()) if self.output.exists() else {}
        results |= {"tokens": len(prefill.token_ids), "questions": len(prompts), "ratios": RATIOS}
        for name in (name for name in self.names if name not in results):
            fresh = replace(prefill)  # with an empty memo
            if name == "kvzip":
                pressed = [kv.KVzipPress(ratio).press_context(fresh) for ratio in RATIOS]
            else:
                pressed = kv.FittedPress(effort=name).at_ratios(fresh, RATIOS)
            results[name] = [fmean(divergences(one, answered)) for one in pressed]
            write_atomically(self.output, json.dumps(results) + "\n")
            print(name, *(f"{kl:.4f}" for kl in results[name]), flush=True)
        return prefill


def main(
    rows: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    model: Annotated[str, typer.Option()],
    output: Annotated[Path, typer.Option()],
    press: Annotated[list[str] | None, typer.Option(help="kvzip, or an effort. Default: all.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Cut the text to this many tokens.")] = None,
) -> None:
    names, samples = press or ["kvzip", "low", "medium", "high"], read_samples(rows, need_answers=False)
    for name in set(names) - {"kvzip"}:
        kv.FittedPress(effort=name)  # refuses an unknown one
    text, pipe = samples[0].context, load_pipeline(model, dtype="float32")
    questions = [sample.question for sample in samples if sample.context == text]
    cut = pipe.tokenizer.decode(pipe.tokenizer.encode(text, verbose=False)[:tokens])
    pipe.compress(cut, Study(questions, names, output))


if __name__ == "__main__":
    typer.run(main)
