"""What only a card can show: real graphs, Inductor and FlashAttention, through the pipeline."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvpress_like as kv
from kvpress_like.backends import cuda

from ...tiny import QUESTIONS, TEXT, generated, prompt_ids, tiny_model, tiny_pipeline

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(decodes more slowly|failed its trial)")]


def token_ids(pipe, text, question, **options):
    return pipe(text, question=question, max_new_tokens=20, **options)["details"]["token_ids"]


@pytest.mark.parametrize("compiled", [False, True])
def test_tokens_equal_generates_and_graphs_outlast_contexts(compiled, monkeypatch):
    monkeypatch.setattr(cuda, "COMPILED_BYTES", 0 if compiled else 2**40)
    pipe = tiny_pipeline(device="cuda")
    assert token_ids(pipe, TEXT, "Who?") == generated(pipe, TEXT, "Who?", 20)
    step = pipe.engine.backend
    graphs = dict(step.graphs)
    assert token_ids(pipe, TEXT[:70], "Why?") == generated(pipe, TEXT[:70], "Why?", 20)
    assert graphs
    assert step.graphs.keys() == graphs.keys()
    assert ("compiled layers" in pipe.backend.stages) == compiled
    assert token_ids(pipe, TEXT, "Who?", prompt_lookup_num_tokens=4) == generated(pipe, TEXT, "Who?", 20)
    assert token_ids(pipe, TEXT, TEXT * 4) == generated(pipe, TEXT, TEXT * 4, 20)


def test_threads_on_their_own_streams_get_the_same_answers():
    pipe = tiny_pipeline(device="cuda")
    context = pipe.compress(TEXT, kv.AdaKVPress(kv.KnormPress(0.5)))
    expected = [token_ids(pipe, context, question) for question in QUESTIONS]

    def ask(question):
        with torch.cuda.stream(torch.cuda.Stream()):
            return token_ids(pipe, context, question)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, QUESTIONS * 3)) == expected * 3


def test_half_precision_with_a_chunked_prefill_is_close_to_the_cpu():
    found = []
    for device, dtype in [("cuda", torch.bfloat16), ("cpu", torch.float32)]:
        pipe = tiny_pipeline(tiny_model(initializer_range=0.05).bfloat16().to(dtype), device=device)
        context = pipe.compress(TEXT * 3, kv.StreamingLLMPress(), budget=100, prefill_chunk_size=128)
        rows = [(context, prompt_ids(pipe, TEXT, question)[1], [50, 60, 70]) for question in QUESTIONS]
        found.append(torch.cat(pipe.engine.logprobs(rows)).cpu())
    torch.testing.assert_close(*found, atol=0.1, rtol=0)
