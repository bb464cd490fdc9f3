import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
import transformers

import kvpress_like as kv
from kvpress_like.backends.cpu import llama
from kvpress_like.engine import batch
from kvpress_like.model import tuning

from .model.vision import picture, turn, vision_pipeline
from .tiny import EOS, QUESTIONS, TEXT, generated, prompt_ids, tiny_model, tiny_pipeline, tiny_tokenizer


def ada(ratio=0.5):
    return kv.AdaKVPress(kv.SnapKVPress(ratio, window_size=8))


def tokens(result):
    details = result["details"]
    return [one["token_ids"] for one in details] if isinstance(details, list) else details["token_ids"]


class Prefills(list):
    """A `progress` callback that notes each finished prefill."""

    def __call__(self, stage, done, total):
        if stage == "prefill" and done == total:
            self.append(total)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_with_no_press_tokens_equal_generates(backend):
    pipe = tiny_pipeline(tiny_model(attn_implementation=backend))
    out = pipe(TEXT, questions=QUESTIONS, max_new_tokens=70)
    assert tokens(out) == [generated(pipe, TEXT, question, 70) for question in QUESTIONS]
    assert out["answers"] == [pipe.tokenizer.decode(ids, skip_special_tokens=True) for ids in tokens(out)]
    assert out["compression"]["cache_bytes"] == out["compression"]["full_bytes"]


@pytest.mark.smol
def test_the_real_model_equals_generate_and_quotes_in_fewer_calls(smol):
    question = "\nRepeat the text above exactly."
    out = smol(TEXT, question=question, max_new_tokens=20, prompt_lookup_num_tokens=8)
    assert tokens(out) == generated(smol, TEXT, question, 20)
    assert out["details"]["model_calls"] <= 10


def test_the_prefill_runs_the_users_backend():
    lengths = []

    def spy(module, query, *args, **kwargs):
        lengths.append(query.shape[2])
        return transformers.AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    transformers.AttentionInterface.register("spy", spy)
    pipe = tiny_pipeline(tiny_model(attn_implementation="spy"))
    assert pipe.compress(TEXT).n_tokens == lengths[-1]


def test_the_shape_of_results(pipe):
    one, several = pipe(TEXT, "Who?", max_new_tokens=3), pipe(TEXT, questions=QUESTIONS, max_new_tokens=[1, 0, 3])
    assert list(one) == ["answer", "details", "compression"]
    details = ["token_ids", "logprobs", "finish_reason", "stop", "model_calls", "reasoning", "final_answer"]
    assert list(one["details"]) == [*details, "peak_cache_bytes", "final_cache_bytes", "recalled"]
    sizes = ["context_tokens", "kept_entries", "total_entries", "cache_bytes", "full_bytes"]
    assert list(one["compression"]) == [*sizes, "prefill_peak_bytes", "press_peak_bytes"]
    assert [details["model_calls"] for details in several["details"]] == [1, 0, 3]
    assert several["answers"][2] == one["answer"]
    assert pipe([], question="Who?") == []
    assert pipe(TEXT, questions=[])["answers"] == []


def test_an_immediate_eos_costs_one_forward_call():
    pipe, calls = tiny_pipeline(), []
    context = pipe.compress(TEXT)

    def want_eos(module, inputs, output):
        calls.append(1)
        return output + 100 * (torch.arange(output.shape[-1]) == EOS)

    pipe.model.lm_head.register_forward_hook(want_eos)
    out = pipe(context, question="Who?")
    assert (out["answer"], out["details"]["finish_reason"], len(calls)) == ("", "eos", 1)


def test_a_turn_ends_at_any_of_the_models_eos_tokens():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"  # the template ends a turn with another
    pipe = tiny_pipeline(tiny_model(eos_token_id=7), tokenizer)
    pipe.model.generation_config.eos_token_id = [5, 6]

    def reason(token, **options):
        return pipe("x", max_new_tokens=2, logit_bias={token: 100}, **options)["details"]["finish_reason"]

    assert [reason(token) for token in (0, EOS, 5, 6, 7)] == ["eos"] * 5
    assert [reason(1), reason(EOS, eos_token_id=5), reason(8, eos_token_id=8)] == ["length", "length", "eos"]


def test_a_saved_pipeline_gives_the_same_answer_and_holds_no_code(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.rglob("*.py")) and "custom_pipelines" not in (tmp_path / "new/config.json").read_text()
    loaded, context = transformers.pipeline(kv.TASK, model=str(tmp_path / "new"), device="cpu"), pipe.compress(TEXT)
    assert tokens(loaded(context, "Who?", max_new_tokens=4)) == tokens(pipe(TEXT, "Who?", max_new_tokens=4))


def test_a_saved_vision_pipeline_keeps_its_processor_and_template(tmp_path):
    pipe, messages = vision_pipeline("llava"), [turn(picture(), "What is it?")]
    pipe.save_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    loaded = transformers.pipeline(kv.TASK, model=model, tokenizer=str(tmp_path), device="cpu")
    assert tokens(loaded(messages, max_new_tokens=4)) == tokens(pipe(messages, max_new_tokens=4))


@pytest.mark.parametrize("batch_size", [None, 1, 2, 8])
def test_a_row_answers_the_same_alone_and_in_any_batch(pipe, batch_size):
    items = [
        {"context": TEXT, "questions": QUESTIONS[::-1]},
        {"context": TEXT[:40], "question": QUESTIONS[0], "max_new_tokens": 3},
        {"context": pipe.compress(TEXT, press=kv.KnormPress(0.7)), "question": "", "press": None},
        {"context": TEXT, "question": QUESTIONS[2]},
        {"context": "", "question": QUESTIONS[1], "press": kv.KVzipPress(0.5)},
    ]
    results = pipe(items, press=ada(), max_new_tokens=9, batch_size=batch_size)
    assert [tokens(one) for one in results] == [tokens(pipe(item, press=ada(), max_new_tokens=9)) for item in items]
    assert tokens(results[0])[0] == tokens(results[3])


def test_a_repeated_text_is_read_once_and_a_compressed_one_never(pipe):
    prefills = Prefills()
    pipe([TEXT, "Other.", TEXT], question="Who?", max_new_tokens=1, batch_size=1, progress=prefills)
    pipe(pipe.compress(TEXT), question="Who?", max_new_tokens=1, progress=prefills)
    assert len(prefills) == 2


def test_a_finished_context_is_freed_before_the_next_is_read(pipe, monkeypatch):
    made, compress = [], pipe.engine.read

    def watched(*args):
        assert all(reference() is None for reference in made)
        made.append(weakref.ref(context := compress(*args)))
        return context

    monkeypatch.setattr(pipe.engine, "read", watched)
    gc.disable()
    try:
        assert len(pipe(["One.", "Two.", "Three."], question="Who?", max_new_tokens=2)) == len(made) == 3
    finally:
        gc.enable()


def test_long_questions_run_in_pieces_with_the_same_result(pipe, monkeypatch):
    expected = tokens(pipe(TEXT, questions=QUESTIONS, press=ada(), max_new_tokens=5))
    monkeypatch.setattr(batch, "PIECE_TOKENS", 8)
    monkeypatch.setattr(batch, "CALL_TOKENS", 16)
    assert tokens(pipe(TEXT, questions=QUESTIONS, press=ada(), max_new_tokens=5)) == expected


@pytest.mark.parametrize("family", ["gemma", *llama.FAMILY])
def test_sliced_mlps_and_whole_steps_change_nothing(monkeypatch, family):
    monkeypatch.setattr(tuning, "SLICE", {True: 16})
    torch.manual_seed(0)
    model = tiny_model(family, head_dim=16, mlp_bias=True)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    tuned = tiny_pipeline(model)
    assert ("the whole step in one call" in tuned.backend.stages) == (family != "gemma")
    assert tuned.compress(TEXT, press=kv.KVgradPress(0.5)).n_entries == 3 * 152
    out = tuned(TEXT, questions=QUESTIONS, max_new_tokens=[2, 9, 5])
    assert tokens(out) == [generated(tuned, TEXT, q, n) for q, n in zip(QUESTIONS, [2, 9, 5], strict=True)]


def test_eviction_equals_masking(pipe):
    context = pipe.compress(TEXT, press=ada(0.75))
    ids, rest = prompt_ids(pipe, TEXT, "Who?")

    def masked(module, query, key, value, attention_mask, **kwargs):
        seen = torch.ones(2, key.shape[2], key.shape[2], dtype=torch.bool).tril()
        for h, kept in enumerate(context.kept_positions(module.layer_idx)):
            seen[h, len(ids) :, : len(ids)] = torch.isin(torch.arange(len(ids)), kept)
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, seen.repeat_interleave(2, 0)[None])

    transformers.AttentionInterface.register("masked", masked)
    answer = pipe(context, question="Who?", max_new_tokens=6)["details"]
    logits = tiny_model(attn_implementation="masked")(torch.tensor([ids + rest + answer["token_ids"][:-1]])).logits
    expected = logits[0, -6:].log_softmax(-1)
    assert answer["logprobs"] == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    torch.testing.assert_close(
        pipe.engine.logprobs([(context, rest, answer["token_ids"])])[0], expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("press", [ada(0.75), kv.KVzipPress(0.75)], ids=["adakv", "kvzip"])
def test_head_wise_presses_free_memory(pipe, press):
    context = pipe.compress(TEXT, press=press)
    tensors = [
        part for entries in context.layers.values() for part in (entries.keys, entries.values, entries.positions)
    ]
    assert sum(part.untyped_storage().nbytes() for part in tensors) == context.nbytes
    assert context.nbytes <= 0.27 * context.compression["full_bytes"]
    assert len({len(kept) for layer in range(3) for kept in context.kept_positions(layer)}) > 1


@pytest.mark.parametrize("press", [kv.KnormPress(), kv.StreamingLLMPress(), ada(0), kv.KVzipPress()])
def test_a_budget_is_met_exactly(pipe, press):
    variants = [kv.Variant(press, budget) for budget in range(1, 170, 7)]
    for variant, (context, _) in zip(variants, pipe.compress_many(TEXT, variants), strict=True):
        assert context.n_entries == 6 * min(variant.budget, context.n_tokens)
    assert press.compression_ratio == 0


def test_a_sweep_prefills_and_scores_once_and_equals_separate_runs(pipe):
    scored, prefills = [], Prefills()

    @dataclass
    class Counting(kv.KnormPress):
        def score_layer(self, layer):
            scored.append(layer.site.index)
            return super().score_layer(layer)

    presses = [Counting(), kv.AdaKVPress(Counting()), kv.RandomPress(), kv.StreamingLLMPress(), kv.KVzipPress()]
    variants = [kv.Variant(), *(kv.Variant(press.with_ratio(r)) for press in presses for r in (0.3, 0.8))]
    results = pipe.compress_many(TEXT, variants, seed=3, progress=prefills)
    assert (scored, len(prefills)) == ([0, 1, 2], 1)
    for variant, (context, _) in zip(variants, results, strict=True):
        alone = pipe.compress(TEXT, press=variant.press, seed=3)
        assert all(torch.equal(context.layers[i].keys, alone.layers[i].keys) for i in range(3))


def test_streamed_chunks_join_to_the_answer(pipe):
    whole = pipe(TEXT, question="Who?", press=ada(), max_new_tokens=20)
    stream = pipe.stream(pipe.compress(TEXT, press=ada()), question="Who?", max_new_tokens=20)
    chunks = list(stream)
    assert len(chunks) > 1
    assert ("".join(chunks), stream.result) == (whole["answer"], whole)
    assert list(pipe.stream(TEXT, max_new_tokens=0)) == []
    with pytest.raises(ValueError, match="max_new_tokens"):
        pipe.stream(TEXT, max_new_tokens=-1)


def test_options_given_to_pipeline_are_defaults():
    pipe = tiny_pipeline(press=kv.KnormPress(0.5), max_new_tokens=4, do_sample=True, temperature=0.5)
    out = pipe(TEXT, question="Who?")
    assert (out["compression"]["kept_entries"] * 2, len(tokens(out))) == (out["compression"]["total_entries"], 4)
    assert tokens(pipe(TEXT, question="Who?", press=None, do_sample=False)) == generated(pipe, TEXT, "Who?", 4)
    assert pipe(pipe.compress(TEXT))["compression"] == out["compression"]
    with pytest.raises(TypeError, match="max_tokens"):
        tiny_pipeline(max_tokens=4)


@pytest.mark.parametrize("name", ["random", "snapkv", "streaming_llm", "tova", "expected_attention", "kvzip"])
@pytest.mark.parametrize("text", ["", "a", "short"])
def test_tiny_contexts_with_neither_bos_nor_template(name, text):
    pipe = tiny_pipeline(tokenizer=tiny_tokenizer(template=False, bos=False))
    out = pipe(text, question="Who?", press=kv.make_press(name, 0.5), max_new_tokens=3, ignore_eos=True)
    assert (out["compression"]["context_tokens"], len(tokens(out))) == (len(text), 3)
    assert tokens(pipe(text, question="Who?", max_new_tokens=3)) == generated(pipe, text, "Who?", 3)


def test_an_explicit_max_context_length_truncates_with_a_warning(pipe):
    with pytest.warns(UserWarning, match="truncated from 152 tokens"):
        context = pipe.compress(TEXT, max_context_length=20)
    assert list(context.token_ids) == prompt_ids(pipe, TEXT, "")[0][:20]


def reassigned():
    press = ada()
    press.compression_ratio = 1.5
    return press


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"questions": "Who?"}, "questions must be a list"),
        ({"question": ["Who?"]}, "question must be a string"),
        ({"question": "a", "questions": ["b"]}, "not both"),
        ({"max_new_tokens": -3}, "max_new_tokens must be at least 0"),
        ({"questions": ["a"], "max_new_tokens": [1, 2]}, "2 values for 1 questions"),
        ({"max_new_token": 3}, "did you mean 'max_new_tokens'"),
        ({"press": reassigned()}, r"compression_ratio .* not 1\.5"),
        ({"press": "snapkv"}, "press must be a press"),
        ({"press": ada(), "budget": 9}, "not both"),
        ({"compression_ratio": 0.5}, "did you mean 'ratio'"),
        ({"batch_size": 0}, "batch_size"),
        ({"prefill_chunk_size": 0}, "prefill_chunk_size"),
        ({"max_new_tokens": 2000}, r"152 tokens.*\(2000\) need 2164 positions.*has 2048.*max_context_length=36"),
        ({"question": "\ud83d"}, "lone surrogate"),
    ],
)
def test_bad_input_is_refused_before_any_model_work(pipe, options, message):
    prefills = Prefills()
    with pytest.raises((TypeError, ValueError), match=message):
        pipe([{"context": "Fine.", "max_new_tokens": 1}, TEXT], progress=prefills, **options)
    assert not prefills


@pytest.mark.parametrize("name", ["kvzip", "kvcompose", "fitted", "auto"])
def test_no_room_for_a_replay_is_refused_before_the_prefill(name):
    pipe, prefills = tiny_pipeline(tiny_model(max_position_embeddings=180)), Prefills()
    with pytest.raises(ValueError, match="max_context_length="):
        pipe.compress(TEXT, press=kv.make_press(name, None if name == "auto" else 0.5), progress=prefills)
    assert not prefills


@pytest.mark.parametrize("options", [{"press": ada()}, {"budget": 5}, {"max_context_length": 5}])
def test_prefill_options_are_refused_on_a_compressed_context(pipe, options):
    with pytest.raises(ValueError, match="already compressed"):
        pipe(pipe.compress(TEXT), **options)


def test_items_that_repeat_a_text_each_get_their_cache_and_their_progress(pipe):
    caches, prefills = [transformers.DynamicCache() for _ in range(2)], [Prefills(), Prefills()]
    pipe([{"context": TEXT, "cache": cache} for cache in caches], max_new_tokens=1)
    assert [cache.get_seq_length() for cache in caches] == [pipe.compress(TEXT).n_tokens] * 2
    pipe([{"context": TEXT, "progress": progress} for progress in prefills], max_new_tokens=1)
    assert [len(one) for one in prefills] == [1, 1]


def test_a_batch_too_large_for_memory_goes_on_in_halves(pipe, monkeypatch):
    expected, step, sizes = tokens(pipe(TEXT, questions=QUESTIONS * 2, max_new_tokens=4)), batch.Batch.step, []

    def limited(self, inputs):
        sizes.append(len(inputs))
        if len(inputs) > 3:
            raise torch.OutOfMemoryError
        return step(self, inputs)

    monkeypatch.setattr(batch.Batch, "step", limited)
    assert tokens(pipe(TEXT, questions=QUESTIONS * 2, max_new_tokens=4)) == expected
    assert sizes == [6] + [3] * 8
