"""Short contexts that share a model call, and tasks that pause."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import kvpress_like as kv
from kvpress_like.engine import tasks
from kvpress_like.engine.request import Request
from kvpress_like.engine.scheduler import Prefills
from kvpress_like.support.pausing import pause

from ..model.families import family_model
from ..tiny import TEXT, tiny_model, tiny_pipeline

TEXTS = [TEXT[:60], TEXT[30:70], TEXT[90:]]


class Rotated(kv.ScorerPress):
    """In kvpress's form, which is given the keywords of the attention block."""

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return keys.norm(dim=-1) * kwargs["position_embeddings"][0][..., 1] + hidden_states[..., 0]


def request(pipe, text, press=None, question="Who?", n_new=3, **options):
    decoding = pipe.engine.sampling_params({"max_new_tokens": n_new, "eos_token_id": []})
    make = partial(pipe.compress, text, press, **options)
    return Request(make, pipe.engine.prompts.encode(question), decoding, text, size=len(text))


def counted(model):
    """Its pipeline, and how many texts each call has read."""
    pipe, calls = tiny_pipeline(model), []
    runner = pipe.engine.runner
    read = runner.read_together
    runner.read_together = lambda texts: calls.append(len(texts)) or read(texts)
    return pipe, calls


def assert_same(rows, others):
    for row, other in zip(rows, others, strict=True):
        assert row.token_ids == other.token_ids
        assert row.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert row.context.nbytes == other.context.nbytes


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "lfm2"])
def test_short_contexts_are_read_in_one_call_as_they_are_alone(family):
    pipe, calls = counted(family_model(family))
    presses = [None, kv.SnapKVPress(0.5, window_size=4), kv.KnormPress(0.5)]
    alone = [pipe.engine.scheduler().finish([request(pipe, *one)])[0] for one in zip(TEXTS, presses, strict=True)]
    assert_same(pipe.engine.scheduler().finish(list(map(partial(request, pipe), TEXTS, presses))), alone)
    assert calls == [1, 1, 1, 3]


def test_a_shared_call_serves_a_replay_and_kvpress_s_form():
    pipe, calls = counted(tiny_model())
    presses = [kv.KVzipPress(0.5), Rotated(0.5), Rotated(0.3)]
    together = pipe.engine.scheduler().finish(list(map(partial(request, pipe), TEXTS, presses)))
    assert (calls[0], set(calls[1:])) == (3, {1})
    assert_same(together, pipe.engine.scheduler(1).finish(list(map(partial(request, pipe), TEXTS, presses))))


@pytest.mark.parametrize(
    ("max_rows", "prefills", "expected"),
    [(64, Prefills.WHEN_IDLE, [2, 1, 1, 1]), (64, Prefills.AT_ONCE, [2, 1, 1, 1]), (2, Prefills.AT_ONCE, [1] * 5)],
)
def test_each_context_is_read_once_and_a_long_one_alone(max_rows, prefills, expected):
    pipe, calls = counted(tiny_model(num_hidden_layers=1))
    texts = [*TEXTS[:2], TEXT * 2, TEXT * 3, TEXTS[2]]
    requests = [request(pipe, text, question=question) for text in texts for question in ("Who?", "Why?")]
    pipe.engine.scheduler(max_rows, prefills=prefills).finish(requests)
    assert calls == expected
    assert [one.reused for one in requests] == [False, True] * len(texts)


def test_a_shared_call_that_runs_out_of_memory_is_halved():
    pipe, calls = counted(tiny_model(num_hidden_layers=1))

    def progress(*_):
        if calls[-1] > 1:
            raise torch.OutOfMemoryError

    rows = pipe.engine.scheduler().finish([request(pipe, text, progress=progress) for text in TEXTS])
    assert calls == [3, 2, 1, 1, 1]
    assert_same(rows, pipe.engine.scheduler(1).finish([request(pipe, text) for text in TEXTS]))


@pytest.fixture
def pausing(pipe, monkeypatch):
    """Its tasks yield at every pause, so that no test depends on a clock."""
    monkeypatch.setattr(tasks, "LONGEST_SLICE", 0)
    return pipe.engine.scheduler(prefills=Prefills.ONE_A_STEP)


def work(context, n_pauses, size):
    def make():
        for _ in range(n_pauses):
            pause()
        return context

    return Request(make, [], None, make, size=size)


def test_a_task_and_the_loop_each_keep_their_own_modes(pipe, pausing):
    def modes():
        grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *grad, torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def under(mode):
        with mode(), torch.autocast("cpu", torch.float16):
            before = modes()
            for _ in range(3):
                pause()
                seen.append((modes() == before, len(answer.sequence.token_ids)))
        return context

    context, ours, seen = pipe.compress("Hi."), modes(), []
    pausing.submit(
        [answer := Request(context, [5], pipe.engine.sampling_params({"eos_token_id": [], "max_new_tokens": 12}))]
    )
    kinds = {4000: torch.enable_grad, 1000: torch.inference_mode}
    pausing.submit(Request(partial(under, mode), [], None, size, size=size) for size, mode in kinds.items())
    assert {modes() for _ in pausing.run()} == {ours}
    kept, lengths = zip(*seen, strict=True)
    assert kept == (True,) * 6
    assert len(set(lengths)) == 6  # the answer has had a step in each pause


def test_a_stream_of_short_requests_passes_a_long_one_and_does_not_starve_it(pipe, pausing):
    context, ended = pipe.compress("Hi."), []
    pausing.submit([long := work(context, 10, 4000), second := work(context, 10, 3000)])
    for _ in range(200):
        pausing.submit([work(context, 2, 300)])
        pausing.advance()
        ended += pausing.check()
    pausing.close()
    assert 5 < ended.index(long) < ended.index(second) - 5


def test_an_answer_goes_on_while_short_contexts_are_read_and_pressed(pipe, pausing):
    def requests():
        return [request(pipe, text, kv.KVzipPress(0.5)) for text in TEXTS[:2]]

    answer = Request(pipe.compress("Hi."), [5], pipe.engine.sampling_params({"eos_token_id": [], "max_new_tokens": 8}))
    pausing.submit([answer, *(pressed := requests())])
    ended = [one for turn in pausing.run() for one in turn]
    assert ended == [answer, *pressed]
    assert_same([one.sequence for one in pressed], pipe.engine.scheduler(1).finish(requests()))


def test_closing_the_loop_unwinds_a_paused_shared_call(pipe, pausing):
    unwound = []

    def make(text):
        try:
            return pipe.compress(text)
        finally:
            unwound.append(text)

    pausing.submit(
        [*(Request(partial(make, text), [], None, text, size=50) for text in TEXTS), request(pipe, TEXT * 2)]
    )
    next(turns := pausing.run())
    next(turns)
    assert not unwound
    turns.close()
    assert sorted(unwound) == sorted(TEXTS)
    assert torch.is_grad_enabled()


def test_a_stream_goes_on_from_another_thread(pipe):
    options = {"max_new_tokens": 30, "eos_token_id": [], "press": kv.KnormPress(), "max_cache_bytes": 30_000}
    stream = pipe.stream(TEXT, "Who?", **options)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        assert first + pool.submit("".join, stream).result() == pipe(TEXT, "Who?", **options)["answer"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [3]), ({"batch_size": 3}, [3]), ({"batch_size": 2}, [2, 1]), ({"press": Rotated(0.5)}, [1, 1, 1])],
)
def test_the_pipeline_reads_short_items_together(options, expected):
    pipe, calls = counted(tiny_model(num_hidden_layers=1))
    options = {"question": "Who?", "max_new_tokens": 3, "eos_token_id": [], "press": kv.KnormPress(0.5)} | options
    results = pipe(TEXTS, **options)
    assert calls == expected
    assert [one["answer"] for one in results] == [pipe(text, **options)["answer"] for text in TEXTS]
