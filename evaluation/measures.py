"""What is measured on compressed contexts: answers, choices, perplexity, and the distance from the full cache."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvpress_like.compress.options import PrefillOptions
from kvpress_like.engine.cache import SequenceCeiling
from kvpress_like.engine.limits import check_sequence
from kvpress_like.engine.request import Request
from kvpress_like.engine.text import AnswerText
from kvpress_like.frontend.scoring import score_ids
from kvpress_like.kv.config import CompressionConfig
from kvpress_like.kv.context import CompressedContext

from . import stopping
from .config import EvalConfig
from .jobs import HELD, Question
from .metrics import choose, pick, score_all
from .sources import benchmark_of, text_hash
from .store import Record, without_seed

FIDELITY_TOKENS = 512  # KL reads this much of an answer: a long one's distributions would not fit in memory.
_LOGPROBS = 2**26  # The most log-probabilities to ask for in one call.


@dataclass
class Row:
    """One question under one variant. `prompt` comes between the context and the answer, which is `token_ids`."""

    question: Question
    context: CompressedContext
    record: Record
    variant: CompressionConfig
    asking: Mapping[str, Any]
    """Its `recall` and its `selector`."""
    prompt: Sequence[int] = ()
    token_ids: Sequence[int] = field(default_factory=list)


def _share_time(rows: Sequence[Row], phase: str, seconds: float, calls: Sequence[int]) -> None:
    for row, own in zip(rows, calls, strict=True):
        row.record["seconds"][f"{phase}_seconds"] = seconds * own / sum(calls)


class Measures:
    """A method that takes rows gives the fields to add to each one's record."""

    def __init__(self, config: EvalConfig, pipe: Any) -> None:
        self.config, self.pipe = config, pipe
        self.benchmark = benchmark_of(config, check=False)  # A remote worker has none of the run's files.
        self.own_metric = config.own_metric()

    def options(self, question: Question) -> dict[str, Any]:
        """Those of one answer. A sampled one has a seed of its own, which all variants share."""
        config, sample = self.config, question.sample
        options = {key: getattr(config, key) for key in ("stop_strings", "ignore_eos")} | {"seed": sample.seed}
        if config.temperature:
            options |= {key: getattr(config, key) for key in ("temperature", "top_p", "top_k")}
            digest = text_hash(f"{sample.seed} {without_seed(sample.id, sample.seed)}")
            options |= {"do_sample": True, "seed": int(digest[:8], 16)}
        return options | {"answer_prefix": sample.answer_prefix, "max_new_tokens": sample.max_new_tokens}

    def asked(self, question: Question) -> str:
        return "" if self.config.query_aware else question.sample.question

    def answer_fields(self, record: Record, details: dict[str, Any]) -> Record:
        columns, answer = record["columns"], record["answer"]
        whole = columns.get("given", "") + details["final_answer"]
        metrics = self._scores(record["task"], whole, answer, columns) if answer else {}
        return {
            "prediction": details["final_answer"],
            **({"reasoning": details["reasoning"]} if details["reasoning"] else {}),
            "score": pick(metrics, columns.get("metric")) if metrics else None,
            "metrics": metrics,
            "new_tokens": len(details["token_ids"]),
            **{key: details[key] for key in ("finish_reason", "model_calls", *HELD)},
            **self._read(record, details),
            "loop": details["finish_reason"] == "length" and stopping.ends_in_loop(details["token_ids"]),
        }

    def _scores(self, task: str, prediction: str, answers: Sequence[str], columns: Record) -> dict[str, float]:
        if self.own_metric is not None:
            return self.own_metric(prediction, answers)
        return score_all(self.benchmark, task, prediction, answers, **columns)

    def _read(self, record: Record, details: dict[str, Any]) -> Record:
        """What the answer has read. With no selector a step reads all that is held, which grows by a token a step."""
        fields: Record = {key: details[key] for key in ("read_bytes", "index_bytes") if key in details}
        if "read_bytes" not in details and details["final_cache_bytes"] == details["peak_cache_bytes"]:
            growth = (details["model_calls"] - 1) * self.pipe.engine.runner.token_bytes
            fields["read_bytes"] = details["final_cache_bytes"] - growth // 2
        if record.get("recall"):
            texts = [passage["text"] for passage in details["recalled"]]
            found = any(reference in text for reference in record["answer"] for text in texts)
            fields |= {"passages": len(texts), **({"answer_recalled": found} if record["answer"] else {})}
        return fields

    def _call(self, row: Row) -> dict[str, Any]:
        asked = {"context": row.context, "question": self.asked(row.question), **self.options(row.question)}
        return asked | {"max_cache_bytes": row.variant.max_cache_bytes, **row.asking}

    def time_first_token(self, rows: Sequence[Row]) -> list[Record]:
        """Each row alone, on a context that has been asked before."""
        for row in rows:
            began = time.perf_counter()
            deque(self.pipe.stream(**self._call(row) | {"max_new_tokens": 1}), maxlen=0)
            row.record["seconds"]["first_token"] = time.perf_counter() - began
        return [{}] * len(rows)

    def decode(self, rows: Sequence[Row]) -> list[Record]:
        items = [*map(self._call, rows)]
        began = time.perf_counter()
        results = [result["details"] for result in self.pipe(items, batch_size=len(items))]
        _share_time(rows, "decode", time.perf_counter() - began, [details["model_calls"] for details in results])
        fields = []
        for row, details in zip(rows, results, strict=True):
            row.token_ids = details["token_ids"]
            fields.append(self.answer_fields(row.record, details) | self._full_final_bytes(row))
        return fields

    def choose(self, rows: Sequence[Row]) -> list[Record]:
        fields = []
        for row in rows:
            sample, metric = row.question.sample, row.record["columns"]["metric"]
            space = " " if sample.answer_prefix[-1:].strip() else ""
            texts = [choice if choice[0].isspace() else space + choice for choice in sample.choices]
            results = self._score(row, texts)
            logprobs = [math.fsum(result["logprobs"]) for result in results]
            index, metrics = choose(sample.choices, logprobs, sample.answer, metric)
            found = {"prediction": sample.choices[index], "score": metrics.get(metric), "metrics": metrics}
            fields.append(found | {"logprobs": logprobs} | self._scored(row, results[index]))
        return fields

    def read_on(self, rows: Sequence[Row]) -> list[Record]:
        """The loss of each row's continuation."""
        fields = []
        for row in rows:
            [result] = self._score(row, [row.question.sample.continuation])
            loss = {"loss": -math.fsum(result["logprobs"]) / len(result["logprobs"])}
            fields.append(loss | {"scored_tokens": len(result["logprobs"])} | self._scored(row, result))
        return fields

    def _score(self, row: Row, texts: Sequence[str]) -> list[dict[str, Any]]:
        engine, config, began = self.pipe.engine, self.config, time.perf_counter()
        answers = [engine.prompts.encode(engine.prompts.escape(text)) for text in texts]
        options, ceiling = (
            engine.sampling_params({"max_new_tokens": max(map(len, answers)) - 1, **row.asking}),
            self._ceiling(row),
        )
        check_sequence(engine.runner, row.context.next_position, row.prompt, options, ceiling=ceiling)
        results = score_ids(
            engine, row.context, row.prompt, answers, row.record["seed"], ceiling, config.batch_size, options
        )
        _share_time([row], "decode", time.perf_counter() - began, [1])
        return results

    def _scored(self, row: Row, result: dict[str, Any]) -> Record:
        row.token_ids = result["token_ids"]
        return {"finish_reason": "scored", **{key: result[key] for key in HELD}, **self._full_final_bytes(row)}

    def _full_final_bytes(self, row: Row) -> Record:
        n_read = len(row.prompt) + len(row.token_ids) - 1
        return {"full_final_bytes": row.record["full_bytes"] + n_read * self.pipe.engine.runner.token_bytes}

    def _ceiling(self, row: Row) -> SequenceCeiling | None:
        options = PrefillOptions(seed=row.record["seed"])
        return (
            SequenceCeiling(self.pipe.engine.compressor(row.variant, options)) if row.variant.max_cache_bytes else None
        )

    def decode_unstopped(self, rows: Sequence[Row]) -> list[Record]:
        engine, budgets = self.pipe.engine, [row.question.sample.max_new_tokens for row in rows]
        began, scheduler, requests = time.perf_counter(), engine.scheduler(len(rows)), []
        for row, budget in zip(rows, budgets, strict=True):
            options = {"eos_token_id": [], "max_new_tokens": budget + row.question.slack, "seed": row.record["seed"]}
            requests.append(
                Request(
                    row.context, row.prompt, engine.sampling_params({**options, **row.asking}), None, self._ceiling(row)
                )
            )
        scheduler.submit(requests)
        ended = None  # The clock stops at the budget: the tokens past it serve another policy.
        for _ in scheduler.run():
            if not ended and all(
                r.sequence and len(r.sequence.token_ids) >= n for r, n in zip(requests, budgets, strict=True)
            ):
                ended = time.perf_counter()
        _share_time(rows, "unstopped", (ended or time.perf_counter()) - began, budgets)
        eos_ids, fields = engine.sampling_params({}).eos_token_id, []
        for row, one in zip(rows, (request.sequence for request in requests), strict=True):
            ids, question = one.token_ids, row.question
            pieces, answer_from = self._pieces(one.prompt, ids, eos_ids)
            run = {
                "pieces": pieces,
                **({"answer_from": answer_from} if answer_from else {}),
                "eos": [index for index, token in enumerate(ids) if token in eos_ids],
                "budget": question.sample.max_new_tokens,
                "slack": question.slack,
                "batch": question.index // stopping.BATCH,
            }
            fields.append({"unstopped": run})
        return fields

    def _pieces(self, prompt: Sequence[int], ids: Sequence[int], eos_ids: Iterable[int]) -> tuple[list[str], int]:
        """The text that each token adds, and where in it the final answer starts.

        A character of several tokens comes with its last.
        """
        prompts = self.pipe.engine.prompts
        first = text = AnswerText(prompts, (), prompt)
        pieces: list[str] = []
        for token in ids:
            if token in eos_ids:
                text.close()
                pieces[-1:] = [piece + text.release() for piece in pieces[-1:]]
                text = AnswerText(prompts, (), ())
            else:
                text.add(token)
            pieces.append(text.release())
        return pieces, len(first.text) - len(first.split()[1])

    def compare(self, full: Row, rows: Sequence[Row]) -> list[Record]:
        """KL(full ‖ compressed) and top-1 agreement, as means along the full cache's answer to one question."""
        engine, prompt, answer = self.pipe.engine, full.prompt, full.token_ids[:FIDELITY_TOKENS]
        [expected] = engine.logprobs([(full.context, prompt, answer)])  # [tokens, vocab]
        others, size = [row for row in rows if row is not full], max(_LOGPROBS // expected.numel(), 1)
        fields: list[Record] = [{"kl": 0.0, "top1": 1.0}] * (len(rows) - len(others))  # The full cache is the first.
        for start in range(0, len(others), size):
            some = others[start : start + size]
            settings = [*map(self._ceiling, some)], [engine.sampling_params(row.asking) for row in some]
            for found in engine.logprobs([(row.context, prompt, answer) for row in some], *settings):
                terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - found))
                kl = terms.sum(-1).clamp(min=0).mean()
                if not kl.isfinite():
                    raise ValueError("the model's probabilities are not finite")
                fields.append(
                    {"kl": float(kl), "top1": float((found.argmax(-1) == expected.argmax(-1)).float().mean())}
                )
        return fields
