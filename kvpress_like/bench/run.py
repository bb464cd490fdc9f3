"""Running a suite: the contenders take turns, so that a machine's slow spell falls on all of them."""

from __future__ import annotations

import math
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from .. import __version__
from ..compress.options import PrefillOptions
from ..engine.engine import Engine
from ..engine.limits import check_sequence
from ..engine.request import Request
from ..frontend.loading import load_pipeline
from ..inputs.prompts import ContextPrompt
from ..internals.pytorch import has_native_bfloat16
from ..internals.transformers import attention_name
from ..kv.config import CompressionConfig
from ..model.cards import computes_in
from ..model.weights.modules import is_packed
from ..pipeline import KVPressTextGenerationPipeline
from ..presses.own import build_press
from . import llama_cpp, models
from .baselines import run_generate
from .growing import Growing
from .meter import Measurement, Meter, Task
from .remote import PeerError, describe, peer_process
from .suites import GENERATE, KVPRESS, LLAMA_CPP, OURS, SpeedTarget, Suite, Work
from .text import COPY, Document

FORMAT = 1
WARM_UP_TOKENS = {True: 256, False: 32768}  # on a CPU, and on an accelerator, which plans for each shape

Contender = Callable[[Task], Measurement]


def shape_dtype(dtype: str | None, device: str) -> str:
    """That of a shape's random weights."""
    if dtype in (None, "auto"):
        old_card = torch.cuda.is_available() and not computes_in(torch.device(device), torch.bfloat16)
        return "float32" if device == "cpu" else "float16" if old_card else "bfloat16"
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be auto, float32, bfloat16 or float16, not {dtype!r}")
    return dtype


def open_engine(suite: Suite, document: Document, attention: str | None, trust_remote_code: bool) -> Engine:
    weights = {"gguf_file": suite.gguf_file, "weight_bits": suite.weight_bits}
    if suite.model is not None:
        return load_pipeline(suite.model, suite.device, suite.dtype, attention, trust_remote_code, **weights).engine
    assert suite.shape is not None
    device = check_device(suite.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model = models.random_model(suite.shape, device, shape_dtype(suite.dtype, device), attention)
    tokenizer = models.word_tokenizer(model.config.vocab_size, [COPY, *document.questions, document.text])
    return KVPressTextGenerationPipeline(model, tokenizer, device=device, weight_bits=suite.weight_bits).engine


def check_device(device: str) -> str:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error
    return device


class Ours:
    """A work as this package does it. Making one refuses what the model cannot do."""

    def __init__(self, engine: Engine, work: Work, task: Task) -> None:
        self.engine, self.meter, self.how = engine, Meter(engine.model), PrefillOptions(work.chunk_size, seed=0)
        self.config = CompressionConfig(
            build_press(work.press, work.ratio, **work.press_options), work.budget, bits=work.bits
        )
        self.options: dict[str, Any] = {"eos_token_id": [], "prompt_lookup_num_tokens": work.speculation}
        self.full_bytes = 0
        options = engine.sampling_params(self.options | {"max_new_tokens": task.new_tokens})
        engine.check_config(self.config, self.how)
        start, drafts = (
            engine.check_length(self.config, self.how, len(task.context)),
            engine.can_draft(self.config, self.how, None),
        )
        check_sequence(engine.runner, start, max(task.questions, key=len), options, drafts)

    def __call__(self, task: Task) -> Measurement:
        engine, meter = self.engine, self.meter
        # Timing the press makes the host wait for the device in each layer, which thousands of chunks would feel.
        apart = self.how.chunk_size is None or engine.device.type == "cpu"
        meter.reset()
        prompt = ContextPrompt(task.context, "")
        [(context, timing)], prefill = meter.timed(lambda: engine.compress(prompt, [self.config], self.how, apart))

        def ask(new_tokens: int) -> list[Any]:
            options = engine.sampling_params(self.options | {"max_new_tokens": new_tokens})
            requests = [Request(context, question, options) for question in task.questions]
            return engine.scheduler(len(requests)).finish(requests)

        first = meter.timed(partial(ask, 1))[1]
        rows, answers = meter.timed(partial(ask, task.new_tokens))
        self.full_bytes = context.compression["full_bytes"]
        return Measurement(
            prefill,
            first,
            answers,
            compression=timing.scoring + timing.selection if apart else None,
            cache_bytes=context.nbytes,
            model_calls=max(row.model_calls for row in rows),
            token_ids=[row.token_ids for row in rows],
            **meter.peaks(),
        )


def _contender(engine: Engine, work: Work, task: Task, document: Document) -> Ours | Growing:
    plain = Ours(engine, work, task)
    if work.ceiling is None:
        return plain
    config = replace(plain.config, max_cache_bytes=work.ceiling * engine.runner.token_bytes)
    engine.check_config(config, plain.how)
    engine.check_length(config, plain.how, len(task.context))
    return Growing(engine, work, config, document.questions)


def run_suite(
    suite: Suite,
    engine: Engine,
    document: Document,
    python: str | None = None,
    trust_remote_code: bool = False,
    tell: Callable[[str], None] = lambda news: None,
    llama_bench: str | None = None,
) -> dict[str, Any]:
    """The whole report, in JSON's types."""
    model, meter = engine.model, Meter(engine.model)
    loading_peak = meter.peaks().get("process_peak_bytes") if model.device.type == "cpu" else None
    if llama_bench is not None:
        llama_cpp.check_model(model)
    if python is not None and (is_packed(model) or llama_cpp.file_of(model)):
        raise ValueError("--kvpress-python cannot load a GGUF file, nor round the weights")
    tasks = [document.task(work, engine.prompts) for work in suite.works]
    ours = [_contender(engine, work, task, document) for work, task in zip(suite.works, tasks, strict=True)]
    setting = {
        "model": suite.model or suite.shape,
        "random": suite.model is None,
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": attention_name(model.config),
        "threads": torch.get_num_threads(),
    }
    versions = {OURS: {"kvpress-like": __version__} | {name: version(name) for name in ("torch", "transformers")}}
    bandwidth, weights = meter.bandwidth(), models.bytes_read_a_step(model)
    meter.reset()
    results = {}
    with ExitStack() as stack:
        peer = None
        if python is not None and any(KVPRESS in work.rivals for work in suite.works):
            tell("starting kvpress")
            peer = stack.enter_context(peer_process(python))
            versions[KVPRESS] = peer(setting | {"trust_remote_code": trust_remote_code, "dtype": _peer_dtype(model)})
        if llama_bench is not None:
            tell("preparing llama.cpp")
            versions[LLAMA_CPP] = {}
            theirs = stack.enter_context(llama_cpp.llama_cpp(llama_bench, model, versions[LLAMA_CPP]))
        for work, task, own in zip(suite.works, tasks, ours, strict=True):
            contenders: dict[str, Contender] = {OURS: own}
            if peer is not None and KVPRESS in work.rivals:
                press = build_press(work.kvpress_press or work.press, work.ratio, **work.press_options)
                contenders[KVPRESS] = partial(_ask_peer, peer, describe(press))
            if llama_bench is not None and LLAMA_CPP in work.rivals:
                contenders[LLAMA_CPP] = theirs
            if GENERATE in work.rivals:
                contenders[GENERATE] = partial(run_generate, model)
            results[work.name] = found = _take_turns(work, task, contenders, meter, tell)
            for summary in found.values():
                if summary.get("cache_bytes") is not None:
                    summary["floor_s"] = (weights + summary["cache_bytes"]) / bandwidth
            found[OURS]["full_bytes"] = own.full_bytes
    return {
        "format": FORMAT,
        **setting,
        "weight_bits": suite.weight_bits,
        "hardware": _hardware(model.device),
        "decode_path": str(engine.backend.status),
        "versions": versions,
        "loading_peak_bytes": loading_peak,
        "bandwidth_bytes_per_s": bandwidth,
        "weight_bytes_read_a_step": weights,
        "works": [asdict(work) | {"results": results[work.name]} for work in suite.works],
        "targets": [judge(target, results) for target in suite.targets],
    }


def _peer_dtype(model: Any) -> str:
    """kvpress gets its faster one: a CPU without its own bfloat16 takes several times as long in 16 bits."""
    slow = model.device.type == "cpu" and not (model.dtype == torch.bfloat16 and has_native_bfloat16())
    return "float32" if slow else str(model.dtype).removeprefix("torch.")


def _ask_peer(peer: Callable[[dict[str, Any]], dict[str, Any]], press: Any, task: Task) -> Measurement:
    return Measurement(**peer({"task": vars(task), "press": press}))


def _take_turns(
    work: Work, task: Task, contenders: dict[str, Contender], meter: Meter, tell: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """A short run of each to warm up, and then the repeats. A contender that fails does not end the others' turns."""
    length = max(WARM_UP_TOKENS[meter.device.type == "cpu"], 2 * (work.chunk_size or 0))
    new_tokens = task.new_tokens if work.speculation else min(3, task.new_tokens)
    short = replace(task, context=task.context[:length], new_tokens=new_tokens)
    runs: dict[str, list[Measurement]] = {name: [] for name in contenders}
    warm_up, errors = {}, {}
    for turn in range(work.repeats + 1):
        for name in [name for name in contenders if name not in errors]:
            tell(f"{work.name}: {name}, " + (f"run {turn} of {work.repeats}" if turn else "warm-up"))
            began = time.perf_counter()
            try:
                reading = contenders[name](task if turn else short)
            except (PeerError, torch.OutOfMemoryError) as error:
                errors[name] = {"error": str(error).partition("\n")[0]}
                warnings.warn(f"{work.name}: {errors[name]['error']}", stacklevel=2)
            else:
                if turn:
                    runs[name].append(reading)
                else:
                    warm_up[name] = time.perf_counter() - began
            meter.reset()
    return {name: errors.get(name) or summarise(runs[name], task, warm_up[name]) for name in contenders}


def summarise(runs: list[Measurement], task: Task, warm_up: float) -> dict[str, Any]:
    """Median times and the largest peak. `token_s` is the time that one more token of every answer takes."""

    def over(reduce: Callable[[list[Any]], Any], name: str) -> Any:
        values = [getattr(run, name) for run in runs]
        return None if None in values else reduce(values)

    times = {f"{name}_s": over(statistics.median, name) for name in ("prefill", "compression", "first", "answers")}
    later = task.new_tokens - 1
    return {
        "warm_up_s": warm_up,
        **times,
        "token_s": (times["answers_s"] - times["first_s"]) / later if later else None,
        "total_s": times["prefill_s"] + times["answers_s"],
        **{name: over(max, name) for name in ("peak_bytes", "process_peak_bytes", "cache_bytes", "model_calls")},
        **{name: statistics.median(run.more[name] for run in runs) for name in runs[0].more},
        "token_ids": runs[-1].token_ids or None,
        "runs": [{"prefill_s": run.prefill, "first_s": run.first, "answers_s": run.answers} for run in runs],
    }


def judge(target: SpeedTarget, results: dict[str, dict[str, dict[str, Any]]]) -> dict[str, Any]:
    """`value` and `met` are None where a figure was not measured."""
    figure, over = (
        results[one[0]].get(one[1], {}).get(one[2]) if isinstance(one, tuple) else one
        for one in (target.figure, target.over)
    )
    value = met = None
    if figure is not None and over and target.same:
        value = met = figure == over
    elif figure is not None and over:
        value = figure / over
        met = (target.at_least or -math.inf) <= value <= (target.at_most or math.inf)
    return {"name": target.name, "value": value, "at_least": target.at_least, "at_most": target.at_most, "met": met}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.get_num_threads()} of {os.cpu_count()} cores"
