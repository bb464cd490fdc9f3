"""One model turning jobs into records: a prefill for each context, and one batch for its variants and questions."""

import importlib.metadata
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

from kvpress_like.compress.options import PrefillOptions, Timing
from kvpress_like.engine.oom_batching import Batcher, free_bytes
from kvpress_like.frontend.lengths import capacity
from kvpress_like.frontend.loading import load_pipeline
from kvpress_like.frontend.source import parse_source, with_system_pinned
from kvpress_like.inputs.prompts import ContextPrompt
from kvpress_like.internals.transformers import commit_hash
from kvpress_like.kv.context import CompressedContext

from .config import EvalConfig
from .jobs import SIZE_FIELDS, Job
from .measures import Measures, Row
from .plans import Plan, plan_for
from .sizes import with_room
from .sources import Kind, Sample, cuts_context_itself, text_hash
from .store import Record, name_of, variant_key
from .variants import Entry, loaded_files, sweep

Compressed = tuple[CompressedContext, Timing]


def _load(config: EvalConfig) -> Any:
    options = {"dtype": config.dtype, **{k: v for k, v in config.model_kwargs.items() if v not in (None, "auto")}}
    for name in ("dtype", "revision"):
        if (own := getattr(config, name)) not in (None, "auto") and options.get(name, own) != own:
            raise ValueError(f"{name} is {own} and model_kwargs has {options[name]}: give only one of the two.")
    if config.model_kwargs.get("device_map") == "auto":
        options["device"] = "auto"
    if config.revision:
        options["revision"] = config.revision
    if config.fp8:
        from transformers import FineGrainedFP8Config

        options["quantization_config"] = FineGrainedFP8Config()
    options = {"device": config.device, "trust_remote_code": config.trust_remote_code, **options}
    return load_pipeline(str(config.model), **options)


def _failure(result: Any) -> str | None:
    return f"{type(result).__name__}: {' '.join(str(result).split())[:400]}" if isinstance(result, Exception) else None


def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).split(":", 1)[1].strip()
    return platform.processor() or platform.machine()


class Evaluator:
    def __init__(self, config: EvalConfig, pipe: Any = None) -> None:
        self.config, self.entries, self.pipe = config, sweep(config), pipe or _load(config)
        self.measures = Measures(config, self.pipe)
        for entry in self.entries:  # What would fail on every context is refused now.
            press: Any = entry.variant.press
            if hasattr(press, "update_model_and_tokenizer"):
                press.update_model_and_tokenizer(self.pipe.model, self.pipe.tokenizer)
            self.pipe.engine.check_config(entry.variant, PrefillOptions(config.prefill_chunk_size))
            if press is not None:
                press.post_init_from_model(self.pipe.model)
        self.rows = Batcher(config.batch_size)
        self.variants = Batcher(len(self.entries))

    def describe(self) -> dict[str, Any]:
        """The model and the machine, for the summary."""
        model, device = self.pipe.model, self.pipe.engine.device
        versions = {"python": platform.python_version()}
        for package in ("kvpress-like", "torch", "transformers", "triton"):
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        return {
            "identity": {
                "loaded_files": loaded_files(self.entries),
                "model_revision": commit_hash(model.config),
                "model_fingerprint": text_hash(self.pipe.engine.identity.weights),
                "model_digest": self.pipe.engine.identity.sampled_digest,
                "model_identity": self.pipe.engine.identity.digest,
                "dtype": str(model.dtype).removeprefix("torch."),
                "prompt_and_scoring_version": self._version(),
            },
            "versions": versions,
            "hardware": {
                "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{_processor()} ({device})",
                "threads": torch.get_num_threads(),
                "cores": os.cpu_count(),
                "memory_bytes": psutil.virtual_memory().total,
                "system": platform.system(),
            },
        }

    def _version(self) -> int | None:
        """None where runs without this key read and scored as this one does, so that they can still be resumed."""
        prompts, tokenizer = self.pipe.engine.prompts, self.pipe.tokenizer
        joined = tokenizer.encode(f"q {prompts.frame()[1]} p", add_special_tokens=False)
        same = prompts.question("q ", prompts.context("c"), " p") == joined
        return None if same and not prompts.thinks and not self.config.enable_thinking else 2

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Record]]:
        """The records of a few samples at a time, as they end."""
        for job in jobs:
            missing = {*map(variant_key, job.variants)}
            entries = [entry for entry in self.entries if variant_key(entry.name) in missing]
            yield from self._chats(job, entries) if job.kind is Kind.CHAT else self._questions(job, entries)

    def _questions(self, job: Job, entries: list[Entry]) -> Iterator[list[Record]]:
        if self.config.fidelity and entries[0] is not self.entries[0]:
            entries = [self.entries[0], *entries]
        full: dict[int, Row] = {}  # The full cache's rows, by question: what fidelity compares with.
        tokens, tail = self._length(job), self._longest_tail(job) if self.config.max_cache_bytes else 0
        plans = [plan_for(self.pipe.engine, e, tokens, tail if e.name.get("max_cache_bytes") else 0) for e in entries]
        for compressed in self._compressed(job, plans, tokens):
            yield from self._ask(job, compressed, full)
            del compressed  # The next group needs its memory.

    def _chats(self, job: Job, entries: list[Entry]) -> Iterator[list[Record]]:
        """A size may refer to the whole chat with the full cache, so then that chat comes first."""
        tokens, n_chat, n_turn = self._length(job), 0, 0
        if any(entry.size for entry in entries):
            [[(plan, result)]] = self._compressed(job, [plan_for(self.pipe.engine, self.entries[0], 0, 0)], tokens)
            yield (records := self._chat(job, plan, result))
            del result
            if error := records[-1]["error"]:
                yield job.failures(f"with the full cache: {error}")
                return
            lengths = [tokens, *(record["chat_tokens"] for record in records)]
            n_chat, n_turn = lengths[-1], max(after - before for before, after in pairwise(lengths))
            entries = [entry for entry in entries if entry is not self.entries[0]]
        for compressed in self._compressed(
            job, [plan_for(self.pipe.engine, entry, n_chat, n_turn) for entry in entries], tokens
        ):
            yield from (self._chat(job, *one) for one in compressed)
            del compressed

    def _length(self, job: Job) -> int:
        """About how many tokens its context has."""
        engine = self.pipe.engine
        reading = PrefillOptions(self.config.prefill_chunk_size)
        most = self.config.max_context_length or capacity(engine, self.entries[0].variant, reading)
        text = engine.prompts.excerpt(job.context + job.query, most).encode(errors="replace").decode()
        if job.kind is Kind.TEXT:
            return len(self._plain_ids(text)) - 1
        tokens = len(engine.prompts.context(job.framed(text), self.config.enable_thinking).token_ids)
        return min(tokens, most or tokens)

    def _longest_tail(self, job: Job) -> int:
        """About the most tokens that a row adds to the context."""
        prompts = self.pipe.engine.prompts

        def tail(sample: Sample) -> int:
            closing = "" if sample.continuation else prompts.frame(self.config.enable_thinking)[1]
            given = sample.continuation or max(sample.choices, key=len, default="")
            text = (sample.question + closing + sample.answer_prefix + given).encode(errors="replace").decode()
            return len(prompts.encode(text)) + (0 if given else sample.max_new_tokens)

        return max(tail(question.sample) for question in job.questions)

    def _plain_ids(self, text: str) -> list[int]:
        """A text without the chat template. With nothing to go on from, a continuation follows a special token."""
        prompts, tokenizer = self.pipe.engine.prompts, self.pipe.tokenizer
        start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        ids = start + prompts.encode(prompts.escape(text), first=True)
        return ids or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]

    def _compressed(self, job: Job, plans: Sequence[Plan], tokens: int) -> Iterator[list[tuple[Plan, Any]]]:
        """Each plan with its context, or its error.

        As many come at a time as fill half the free memory. On a CPU, running out would kill the process.
        """
        each, room, held = self.pipe.engine.runner.token_bytes, free_bytes(self.pipe.engine.device) / 2, 0.0
        groups: list[list[Plan]] = [[]]
        for plan in plans:
            size = each * min(plan.variant.budget or tokens, tokens * (1 - (plan.variant.ratio or 0)))
            if groups[-1] and held + size > room:
                groups.append([])
                held = 0.0
            groups[-1].append(plan)
            held += size
        for group in groups:
            yield from self.variants.run(partial(self._compress, job, tokens), group)

    def _compress(self, job: Job, tokens: int, plans: Sequence[Plan]) -> list[Compressed]:
        config, engine = self.config, self.pipe.engine
        variants = [with_room(engine, plan.variant, tokens) for plan in plans]
        if job.kind is Kind.TEXT:  # The last token is left for each row to read, since it predicts the first one.
            prompt = ContextPrompt(self._plain_ids(job.context)[:-1], "")
            return engine.compress(prompt, variants, PrefillOptions(config.prefill_chunk_size, job.seed), timed=True)
        options = {key: getattr(config, key) for key in ("prefill_chunk_size", "enable_thinking")} | {"seed": job.seed}
        options["max_context_length"] = None if cuts_context_itself(config) else config.max_context_length
        if job.kind is Kind.CHAT:  # As in `pipe.chat`, the system message stays whole.
            source = with_system_pinned(engine, parse_source(engine, job.context, options | vars(variants[0])))
            return engine.compress(source.prompt, variants, source.reading, timed=True)
        # A press such as Finch wants its delimiter before the question, and so a prefill of its own.
        delimiters = [getattr(variant.press, "delimiter_token", None) or "" for variant in variants]
        results = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the context is truncated")  # It was asked for, and records show it.
            for delimiter in dict.fromkeys(delimiters):
                alike = [variant for variant, own in zip(variants, delimiters, strict=True) if own == delimiter]
                text = job.context + delimiter + job.query
                text = engine.prompts.template.unasked(text) if config.query_aware else text
                results[delimiter] = iter(self.pipe.compress_many(job.framed(text), alike, **options))
        return [next(results[delimiter]) for delimiter in delimiters]

    def _ask(self, job: Job, compressed: Sequence[tuple[Plan, Any]], full: dict[int, Row]) -> Iterator[list[Record]]:
        # A resumed run forms the same batches, so that it rounds as an undisturbed one would.
        size = max(self.config.batch_size // len(compressed), 1)
        wanted = {*map(variant_key, job.variants)}
        for start in range(0, len(job.questions), size):
            records, rows = [], []
            for question in job.questions[start : start + size]:
                for plan, result in compressed if wanted - question.done else ():
                    is_reference = self.config.fidelity and plan.entry is self.entries[0]
                    if variant_key(plan.entry.name) in question.done and not is_reference:
                        continue
                    records.append(question.record(plan.entry.name, _failure(result)))
                    if not _failure(result):
                        records[-1] |= _measured(plan, result[0], result[1], 1 / len(job.questions))
                        rows.append(Row(question, result[0], records[-1], plan.variant, plan.asking(result[0])))
                        full |= {question.index: rows[-1]} if is_reference else {}
            if records:
                self._measure(job, rows, full)
                yield records

    def _measure(self, job: Job, rows: Sequence[Row], full: dict[int, Row]) -> None:
        measures = self.measures
        rows = self._each(partial(self._prompt, job), rows)
        for kind, work in (
            (Kind.QUESTION, measures.decode),
            (Kind.CHOICE, measures.choose),
            (Kind.TEXT, measures.read_on),
        ):
            done = self._each(work, [row for row in rows if row.question.sample.kind is kind])
            if kind is Kind.QUESTION:
                self._each(measures.time_first_token, [row for row in done if row.question is job.questions[0]])
            if self.config.stopping and kind is Kind.QUESTION:
                done = self._each(measures.decode_unstopped, done)
            for index, same in groupby(done, lambda row: row.question.index):
                if (reference := full.get(index)) and reference.token_ids:
                    self._each(partial(measures.compare, reference), [*same])

    def _prompt(self, job: Job, rows: Sequence[Row]) -> list[Record]:
        last = self._plain_ids(job.context)[-1:] if job.kind is Kind.TEXT else None
        for row in rows:
            asked, prefix = self.measures.asked(row.question), row.question.sample.answer_prefix
            row.prompt = last or self.pipe.engine.prompts.question(asked, row.context, prefix)
        return [{}] * len(rows)

    def _each(self, work: Callable[[Sequence[Row]], Sequence[Record]], rows: Sequence[Row]) -> list[Row]:
        """Add `work`'s fields to each row's record, or its error. Gives the rows that did not fail."""
        for batch in self.rows.run(work, rows):
            for row, result in batch:
                if error := _failure(result):
                    failed = row.question.record(name_of(row.record), error)
                    row.record.clear()
                    result = failed
                row.record |= result
        return [row for row in rows if not row.record["error"]]

    def _chat(self, job: Job, plan: Plan, result: Any) -> list[Record]:
        """A record for each turn. A chat that fails at any turn fails as a whole."""
        if not _failure(result):
            [[(_, result)]] = Batcher(1).run(lambda _: [self._turns(job, plan, *result)], [plan])
        error = _failure(result)
        return [question.record(plan.entry.name, error) for question in job.questions] if error else result

    def _turns(self, job: Job, plan: Plan, context: CompressedContext, timing: Timing) -> list[Record]:
        """Each turn has the bytes that it held, and the sizes of the chat at its end."""
        names = "press", "budget", "max_cache_bytes", "bits", "codec"
        settings = {name: getattr(plan.variant, name) for name in names} | plan.asking(context)
        chat, turns = self.pipe.chat(context, seed=job.seed, **settings), []
        for question in job.questions:
            began, record = time.perf_counter(), question.record(plan.entry.name)
            details = chat.ask(question.sample.question, **self.measures.options(question))["details"]
            record |= self.measures.answer_fields(record, details) | {"chat_tokens": chat.context.n_tokens}
            turns.append((record, chat.context.compression["full_bytes"], time.perf_counter() - began))
        for record, full_bytes, seconds in turns:
            record |= _measured(plan, chat.context, timing, 1 / len(turns)) | {"full_final_bytes": full_bytes}
            record["seconds"]["decode_seconds"] = seconds
        return [record for record, _, _ in turns]


def _measured(plan: Plan, context: CompressedContext, timing: Timing, share: float) -> Record:
    """A context's sizes, and this share of the time that it took."""
    sizes = context.compression
    fields = {key: sizes[key] for key in SIZE_FIELDS} | dict(context.peaks)
    fields["kept_share"] = sizes["kept_entries"] / (sizes["total_entries"] or 1)
    if plan.n_bytes is not None:
        fields |= {"size_bytes": plan.n_bytes, "stored_bits": sizes.get("bits")}
    if context.report:
        fields["press_report"] = dict(context.report)
    phases = {"prefill": timing.prefill, "scoring": timing.scoring, "compress": timing.selection}
    return fields | {"seconds": {f"{phase}_seconds": share * seconds for phase, seconds in phases.items()}}
