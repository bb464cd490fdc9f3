import json

import pytest
import torch

import kvpress_like as kv
from kvpress_like.model import parity
from kvpress_like.presses.fitting import auto, probing, synthetic_queries
from kvpress_like.presses.fitting.auto import AutoPress
from kvpress_like.presses.fitting.fitted import FittedPress

from ..model.families import family_model
from ..tiny import TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .reference import assert_same_context
from .test_fitted import ZIP, prefill_of

FEW = {"n_probes": 2, "probe_length": 3}


def test_the_result_is_the_inner_press_at_the_reported_ratio(pipe, tmp_path):
    context = pipe.compress(TEXT, AutoPress(0.1, **FEW))
    report = context.report
    assert 0 < report["chosen_ratio"] < max(auto.RATIOS)
    assert 0 < report["probe_kl"] <= 0.1
    assert next(one["kl"] for one in report["tried"] if one["ratio"] > report["chosen_ratio"]) > 0.1
    assert_same_context(context, pipe.compress(TEXT, FittedPress(report["chosen_ratio"])))
    context.save(tmp_path / "context")
    result = pipe(kv.CompressedContext.load(tmp_path / "context"), "?", max_new_tokens=1)
    assert json.loads(json.dumps(result["compression"])).items() >= report.items()


@pytest.mark.parametrize("ratio", [0.2, 0.8])
def test_the_kl_is_the_greater_of_the_answers_mean_and_the_worst_copy(pipe, monkeypatch, ratio):
    monkeypatch.setattr(probing, "LOGITS", 1)
    engine, full, prefill = pipe.engine, pipe.compress(TEXT), prefill_of(pipe)
    context = pipe.compress(TEXT, AutoPress(100, ZIP, [ratio], **FEW))

    def kl(prompt, answer):
        p, q = engine.logprobs([(full, prompt, answer), (context, prompt, answer)])
        return float((p.exp() * (p - q)).sum(-1).mean())

    answered = []
    for probe in synthetic_queries.probes(prefill, 2):
        prompt, answer = probe.question + probe.answer, []
        while len(answer) < 3 and not engine.prompts.special_ids.intersection(answer):
            answer.append(int(engine.logprobs([(full, prompt, [*answer, 0])])[0][-1].argmax()))
        answered.append(kl(prompt, answer))
    copied = [kl(one.question, one.answer) for one in synthetic_queries.copies(prefill, 6)]
    assert context.report["probe_kl"] == pytest.approx(max(sum(answered) / 2, *copied), rel=1e-2)


def test_an_identifier_among_prose_is_copied(pipe):
    words, code = " the" * 600, "7f3c9e21-44b0-4d6a-9c55-0e8b17d2f6c3"
    spans = synthetic_queries.copies(prefill_of(pipe, words + code + words[:400]), 4)
    assert len(spans) == 4
    assert code in "".join(pipe.tokenizer.decode(one.answer) for one in spans)


@pytest.mark.parametrize("count", [1, 2, 5, 11])
def test_the_search_finds_the_last_ratio_within_any_tolerance(pipe, monkeypatch, count):
    monkeypatch.setattr(AutoPress, "_try", lambda self, prefill, ratios: {r: (prefill, r) for r in ratios})
    prefill, ratios = prefill_of(pipe), auto.RATIOS[:count]
    for best in (0, *ratios):
        report = AutoPress(best + 1e-3, candidates=ratios[::-1]).press_context(prefill).report
        assert report["chosen_ratio"] == best
        assert len(report["tried"]) <= 5


def test_tolerances_share_their_probes_and_a_greater_one_keeps_less(pipe, monkeypatch):
    calls = []
    monkeypatch.setattr(auto, "answer_probes", lambda *args: calls.append(1) or probing.answer_probes(*args))
    variants = [kv.Variant(AutoPress(max_kl, ZIP, **FEW)) for max_kl in (1e-9, 0.7, 100)]
    strict, middle, loose = (context for context, _ in pipe.compress_many(TEXT, variants))
    assert len(calls) == 1
    assert strict.nbytes > middle.nbytes > loose.nbytes
    assert_same_context(strict, pipe.compress(TEXT))
    assert (strict.report["chosen_ratio"], strict.report["probe_kl"]) == (0, 0)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_5_text"])
def test_windows_caps_sinks_and_recurrent_state(family):
    report = tiny_pipeline(family_model(family)).compress(TEXT, AutoPress(100, candidates=[0.1, 0.9], **FEW)).report
    mild, harsh = (one["kl"] for one in report["tried"])
    assert 0 <= mild < harsh / 2


def test_half_precision_and_short_contexts():
    pipe = tiny_pipeline(tiny_model().to(torch.bfloat16))
    press = AutoPress(100, candidates=[0.5], **FEW)
    assert [pipe.compress(text, press).report["chosen_ratio"] for text in ("", "a")] == [0, 0.5]


def test_what_it_cannot_do_is_refused(pipe):
    with pytest.raises(ValueError, match="no ratio or budget"):
        pipe.compress(TEXT, AutoPress(), budget=10)
    with pytest.raises(ValueError, match="leave out prefill_chunk_size"):
        pipe.compress(TEXT, AutoPress(), prefill_chunk_size=50)
    short = tiny_pipeline(tiny_model(max_position_embeddings=160), tiny_tokenizer(template=False))
    with pytest.raises(ValueError, match=r"no room: pass max_context_length=\d+"):
        short.compress(TEXT, AutoPress())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_kl": -1}, ValueError, "max_kl"),
        ({"max_kl": float("nan")}, ValueError, "max_kl"),
        ({"candidates": 0.5}, TypeError, "list of ratios"),
        ({"candidates": [0.5, 1]}, ValueError, "candidates"),
        ({"n_probes": 0}, ValueError, "n_probes"),
        ({"press": FittedPress(0.5)}, ValueError, "leave out FittedPress's compression_ratio"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        AutoPress(**arguments)


def test_a_model_that_cannot_run_in_a_batch_is_fitted_but_not_probed(monkeypatch):
    monkeypatch.setattr(parity._ParityCheck, "in_a_batch", lambda self: "its rows leak")
    with pytest.warns(UserWarning, match="its rows leak"):
        pipe = tiny_pipeline(tiny_model())
    with pytest.raises(ValueError, match="AutoPress runs its probes as a batch"):
        pipe.compress(TEXT, AutoPress(**FEW))
    sizes = pipe.compress(TEXT, FittedPress(0.5)).compression
    assert sizes["kept_entries"] == sizes["total_entries"] // 2
