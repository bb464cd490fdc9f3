"""A context is freed with its last use, and waits for no garbage collection."""

import gc
from contextlib import suppress
from functools import partial

import pytest
import torch

import kvpress_like as kv
from kvpress_like.engine.request import Request

from .tiny import TEXT

FOLDING = {"press": kv.SnapKVPress(), "max_cache_bytes": 30_000}
ASK = FOLDING | {"max_new_tokens": 20, "eos_token_id": []}


def failing(error):
    def process(ids, logits):
        raise error

    return process


def chat(pipe):
    own = pipe.chat(TEXT, **ASK)
    own.ask("Who?")
    own.ask("Why?")


def left_stream(pipe):
    next(pipe.stream(TEXT, TEXT[:60], **ASK))


def failed(error):
    def call(pipe):
        with suppress(error):
            pipe(TEXT, TEXT[:60], logits_processor=failing(error), **ASK)

    return call


def failed_among_others(pipe):
    """As in the server, where an error ends one request."""
    options = pipe.engine.sampling_params({"logits_processor": failing(KeyError)})
    pipe.engine.scheduler(isolate=True).finish([request := Request(pipe.compress(TEXT), [5], options)])
    assert isinstance(request.error, KeyError)


def read_together(error=None):
    def progress(*_):
        if error:
            raise error

    def call(pipe):
        texts, options = [TEXT[:40], TEXT[40:70]], pipe.engine.sampling_params({"max_new_tokens": 2})
        base = pipe.compress("Hi.")
        makers = [partial(pipe.extend, base, text, progress=progress) for text in texts]
        with suppress(KeyboardInterrupt, KeyError):
            pipe.engine.scheduler().finish([Request(one, [5], options, one, size=40) for one in makers])

    return call


CALLS = {
    "chat": chat,
    "call": lambda pipe: pipe(TEXT, "Who?", **ASK),
    "stream": left_stream,
    "extend": lambda pipe: pipe.extend(pipe.compress(TEXT, **FOLDING), "More."),
    "score": lambda pipe: pipe.score(TEXT, [TEXT[:40]], **FOLDING),
    "error": failed(KeyError),
    "out of memory": failed(torch.OutOfMemoryError),
    "isolated error": failed_among_others,
    "read together": read_together(),
    "error in a shared read": read_together(KeyError),
    "Ctrl-C in a shared read": read_together(KeyboardInterrupt),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_context_outlives_its_use(pipe, name):
    gc.freeze()  # so that only what the call makes is searched
    gc.disable()
    try:
        CALLS[name](pipe)
        assert not [one for one in gc.get_objects() if type(one) is kv.CompressedContext]
    finally:
        gc.enable()
        gc.unfreeze()
