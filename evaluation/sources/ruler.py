"""RULER generated offline, for any length and tokenizer. Its scores are not those of the published set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from kvpress_like.inputs.template import Template

from ..config import EvalConfig
from . import filler, ruler_tasks
from .files import read_samples, read_text
from .ruler_tasks import Prompt
from .sample import Sample


@dataclass(frozen=True)
class _Task:
    build: Callable[[int, Random, int], Prompt]  # (sample number, generator, amount of filler)
    least_filler: int
    max_new_tokens: int


def _own_questions(path: str, task: str) -> list[filler.FillerQuestion]:
    """The file's rows whose `task` is qa_2 serve qa_2, each paragraph a document. The others serve qa_1."""
    rows = [row for row in read_samples(Path(path)) if (row.task == "qa_2") == (task == "qa_2")]
    return [
        filler.FillerQuestion(row.context.split("\n\n") if task == "qa_2" else [row.context], row.question, row.answer)
        for row in rows
    ]


def _task(name: str, length: int, config: EvalConfig, essay: Sequence[str], count: int) -> _Task:
    def any_sample(build: Callable[[Random, int], Prompt]) -> Callable[[int, Random, int], Prompt]:
        return lambda _, rng, amount: build(rng, amount)

    if name in ruler_tasks.NEEDLE_TASKS:
        return _Task(any_sample(partial(ruler_tasks.NEEDLE_TASKS[name], essay)), 1, 128)
    if name == "vt":
        return _Task(any_sample(ruler_tasks.variable_tracking), 0, 30)
    if name == "cwe":
        return _Task(any_sample(partial(ruler_tasks.common_words, length)), 11, 120)
    if name == "fwe":  # Below 60 words, the fourth rank may be no more frequent than the fifth.
        return _Task(any_sample(partial(ruler_tasks.frequent_words, length)), 60, 50)
    questions = (config.qa_file and _own_questions(config.qa_file, name)) or filler.questions(int(name[-1]))
    if count > len(questions):
        raise ValueError(f"{name} has {len(questions)} questions, not {count}: lower samples_per_task.")
    library = list(dict.fromkeys(document for question in questions for document in question.documents))
    return _Task(lambda n, rng, amount: ruler_tasks.question_answering(questions[n], library, rng, amount), 0, 32)


def _samples(
    name: str, task: _Task, length: int, count: int, seed: int, size: Callable[[Prompt], int]
) -> Iterator[Sample]:
    def draw(number: int, amount: int) -> Prompt:
        return task.build(number, Random(f"{seed}/{name}/{length}/{number}"), amount)

    def overflows(prompt: Prompt) -> bool:
        return size(prompt) + task.max_new_tokens > length

    fitting = filler.most_that_fits(lambda amount: overflows(draw(0, amount)), task.least_filler, length)
    for number in range(count):
        amount = fitting
        while overflows(prompt := draw(number, amount)):
            if amount == task.least_filler:
                needed = size(prompt) + task.max_new_tokens
                raise ValueError(
                    f"{name} needs {needed} tokens with this tokenizer, more than the context length {length}. "
                    "Raise --context-length or choose other tasks with --task."
                )
            amount = max(amount - 1 - amount // 50, task.least_filler)
        columns: dict[str, Any] = {"context_length": length, "groups": [f"{length} tokens"]}
        if prompt.needle_depth is not None:
            columns["needle_depth"] = prompt.needle_depth
        parts = (prompt.context, prompt.question, prompt.answer, prompt.answer_prefix)
        yield Sample(f"{name}/{length}/{number}", name, *parts, task.max_new_tokens, columns)


def read_essay(config: EvalConfig) -> list[str]:
    """The words of the run's prose."""
    essay = read_text(Path(config.essay_file)).split() if config.essay_file else filler.essay()
    if not essay:
        raise ValueError(f"The essay file {config.essay_file} is empty.")
    return essay


def generate(config: EvalConfig, tokenizer: Any, name: str, length: int, count: int) -> list[Sample]:
    """Samples of one task whose prompt, chat template and answer together fit the length."""

    def tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    template = 2  # BOS and a newline
    if (chat := Template(tokenizer)).exists:
        template += tokens("".join(chat.around([], "?", config.enable_thinking)))

    def size(prompt: Prompt) -> int:
        return template + sum(map(tokens, (prompt.context, prompt.question, prompt.answer_prefix)))

    return list(
        _samples(name, _task(name, length, config, read_essay(config), count), length, count, config.seed, size)
    )
