"""What a prefill and its press would cost on a card: the real code on a pretend one, with the arithmetic skipped."""

import gc
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from ..backends.reference import ReferenceBackend
from ..compress.compressor import Compressor
from ..compress.limits import check_config, check_length
from ..compress.options import PrefillOptions
from ..compress.pressing import backend_for
from ..inputs.prompts import ContextPrompt, Prompts
from ..kv.config import CompressionConfig
from ..kv.identity import ModelIdentity
from ..model.parity import examine
from ..model.runner import Runner
from ..presses.own import build_press
from . import models
from .pretend.cards import Cards
from .pretend.hollow import Hollow, is_large
from .pretend.placement import Placement
from .pretend.runtime import runtime
from .run import shape_dtype
from .suites import Suite
from .text import Document

FORMAT = 1
CARD = torch.device("cuda", 0)
NARROW = {"hidden_size": 96, "intermediate_size": 32, "vocab_size": 256}


def estimate_suite(suite: Suite, document: Document, tell: Callable[[str], None] = lambda news: None) -> dict[str, Any]:
    """The whole report, in JSON's types."""
    assert suite.shape is not None
    dtype = shape_dtype(suite.dtype, "cuda")
    runner = _hollow_runner(suite.shape, dtype)
    prompts = Prompts(models.word_tokenizer(runner.config.vocab_size, [document.text]))
    backend, identity = ReferenceBackend(runner), ModelIdentity("", {}, "")
    jobs = []
    for work in suite.works:
        config = CompressionConfig(build_press(work.press, work.ratio, **work.press_options), work.budget)
        options, ids = PrefillOptions(work.chunk_size, seed=0), document.task(work, prompts).context
        check_config(config, options)
        check_length(runner, config, options, len(ids), None)
        compressor = Compressor(backend_for(backend, config.method), prompts, identity, config, options)
        jobs.append((work, ContextPrompt(ids, ""), compressor))
    works = []
    for work, prompt, compressor in jobs:
        tell(f"{work.name}: estimating")
        gc.collect()
        cards = Cards()
        hollow = Hollow(cards)
        with torch.no_grad(), runtime(cards), hollow, Placement(cards):
            context = compressor.extended(compressor.plan(prompt))
        counts = {"operators": cards.operators.total(), "waits": cards.waits.total(), "peak_bytes": cards.peak}
        works.append(asdict(work) | {"estimate": counts | {"seconds": hollow.seconds, "cache_bytes": context.nbytes}})
        del context
    return {"format": FORMAT, "estimated": True, "model": suite.shape, "dtype": dtype, "works": works}


def _hollow_runner(shape: str, dtype: str) -> Runner:
    """Its large weights are never written. A narrow model with the same heads takes the parity check in its place."""
    info = examine(models.random_model(shape, "cpu", "float32", None, **NARROW), torch.device("cpu"))
    model = models.random_model(shape, "meta", dtype, None).to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_large(tensor):
            tensor.detach().uniform_(0, 0.1)
        tensor.untyped_storage().card = CARD
    specs = [replace(spec, device=CARD, dtype=model.dtype) for spec in info.specs]
    return Runner(model, replace(info, device=CARD, specs=specs))
