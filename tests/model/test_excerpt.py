"""A huge text is refused or cut without being tokenized whole."""

import pytest

import kvpress_like as kv
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.frontend.lengths import capacity
from kvpress_like.frontend.source import parse_source

from ..tiny import HUGE, TEXT
from .templates import chat, pipeline_for, read, written


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe(HUGE, question="Who?"), "context has more than 2048 tokens.*max_context_length"),
        (lambda pipe: pipe.compress(HUGE, max_context_length=10**6), "more than 2048 tokens"),
        (lambda pipe: pipe.compress(HUGE, kv.KnormPress(), budget=9, prefill_chunk_size=9), "more than 2048 tokens"),
        (lambda pipe: pipe.compress_many(HUGE, [kv.Variant()]), "more than 2048 tokens"),
        (lambda pipe: pipe(chat("Who?", system=HUGE)), "more than 2048 tokens"),
        (lambda pipe: pipe(chat(*[TEXT] * 10_001)), "more than 2048 tokens"),
        (lambda pipe: pipe(chat(*[""] * 10_001)), "more than 2048 tokens"),
        (lambda pipe: pipe(chat(HUGE)), "question has more tokens than the model's 2048"),
        (lambda pipe: pipe(TEXT, questions=["Who?", HUGE]), "question has more tokens"),
        (lambda pipe: pipe(TEXT, answer_prefix=HUGE), "answer_prefix has more tokens"),
        (lambda pipe: pipe(TEXT, prompt_lookup_num_tokens=1025), "prompt_lookup_num_tokens must be at most 1024"),
    ],
)
def test_what_cannot_fit_is_refused(frugal, call, message):
    with pytest.raises(ValueError, match=message):
        call(frugal)


@pytest.mark.filterwarnings("ignore:the context is truncated from [0-9]")
@pytest.mark.parametrize("shape", [lambda n: TEXT * n, lambda n: chat("Hi", TEXT * n), lambda n: chat(*[TEXT] * n)])
def test_a_huge_context_is_cut_as_a_long_one_is(frugal, pipe, shape):
    with pytest.warns(UserWarning, match="truncated from more than 400 tokens"):
        found = frugal.compress(shape(10_000), max_context_length=400)
    assert found.token_ids == pipe.compress(shape(4), max_context_length=400).token_ids


def test_reasoning_that_the_template_drops_does_not_count():
    pipe, messages = pipeline_for("always thinks"), chat("Hi", f"<think>{HUGE}</think>Ho", "Who?")
    assert read(pipe, messages) == written(pipe.tokenizer, messages)


def test_a_prefill_that_moves_its_entries_takes_any_length(pipe):
    press, text = kv.KeyRerotationPress(kv.StreamingLLMPress()), TEXT * 200
    source = parse_source(pipe.engine, text, {"press": press, "budget": 64, "prefill_chunk_size": 64})
    assert pipe.tokenizer.decode(source.prompt.token_ids).endswith(text)
    assert 2 * 2048 <= capacity(pipe.engine, kv.Variant(press.with_ratio(0.5)), PrefillOptions(64)) <= 4 * 2048
