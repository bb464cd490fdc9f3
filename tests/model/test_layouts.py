"""Layers that hold less than their heads attend to: latents, shared keys, and sliding windows that are pressed."""

import copy
import functools
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import kvpress_like as kv
from kvpress_like.backends.reference import ReferenceBackend
from kvpress_like.cli.common import press_options
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.inputs.prompts import ContextPrompt
from kvpress_like.model.cache import cache_in
from kvpress_like.presses.own import build_press
from kvpress_like.presses.registry import PRESSES, make_press

from ..compat.test_block import greedy
from ..compat.test_cache import ask
from ..tiny import QUESTIONS, TEXT, prompt_ids, tiny_model, tiny_pipeline
from .families import FAMILIES, LATENT, MIXED, SHARED
from .test_families import masked_logprobs, matches_generate

LONG = 100  # a window that is shorter than the context, and that a question does not pass
MODELS = {
    "deepseek_v3": LATENT,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "kv_lora_rank": 40},
    "minicpm3": LATENT | {"scale_emb": 1},
    "gemma3n_text": FAMILIES["gemma3n_text"] | {"sliding_window": LONG},
    "gemma4_text": SHARED | {"global_head_dim": 32, "sliding_window": LONG},
    "mistral": {"sliding_window": LONG},
    "gemma2": FAMILIES["gemma2"] | MIXED | {"sliding_window": LONG},
}
LATENTS = ["deepseek_v3", "deepseek_v2", "minicpm3"]
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
OTHER_LATENTS = {
    "glm4_moe_lite": EXPERTS,
    "youtu": {},
    "longcat_flash": EXPERTS
    | {"num_layers": 1, "num_hidden_layers": 2, "head_dim": 8, "zero_expert_num": 1, "num_experts_per_tok": 2}
    | {"expert_ffn_hidden_size": 16, "ffn_hidden_size": 32},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    | {"linear_head_dim": 8, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 3},
}
UNSTOPPED = {"max_new_tokens": 5, "eos_token_id": []}
SNAPKV = kv.SnapKVPress(0.5, window_size=8)
HEAD_WISE = kv.AdaKVPress(SNAPKV)
ANSWER = list(range(40, 60))
EXPANDED = "latents are expanded"

expanding = pytest.mark.filterwarnings(f"ignore:.*{EXPANDED}")


@functools.cache
def pipeline_of(name):
    return tiny_pipeline(tiny_model(name, **MODELS[name]))


def press_of(name):
    return SNAPKV if name in LATENTS else kv.SlidingWindowPress(HEAD_WISE)


def assert_equals_masking(pipe, context, text=TEXT):
    ids, rest = prompt_ids(pipe, text, QUESTIONS[2])
    [found] = pipe.engine.logprobs([(context, rest, ANSWER)])
    expected = masked_logprobs(pipe, context, ids + rest + ANSWER)[-len(ANSWER) - 1 : -1]
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=0)


def details(result):
    return [(one["token_ids"], one["logprobs"]) for one in result["details"]]


def close_to(expected):
    return [(ids, pytest.approx(logprobs, abs=2e-4)) for ids, logprobs in expected]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_with_no_press_it_holds_what_the_models_own_cache_does(name):
    pipe = pipeline_of(name)
    context = pipe.compress(TEXT)
    cache = cache_in(pipe.model(torch.tensor([context.token_ids]), use_cache=True))
    own = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers if layer.keys is not None)
    assert context.compression["cache_bytes"] == context.compression["full_bytes"] == own
    assert matches_generate(pipe)


@pytest.mark.parametrize("name", MODELS)
def test_a_press_equals_masking_what_it_evicts(name, monkeypatch):
    pipe = pipeline_of(name)
    context = pipe.compress(TEXT, press=press_of(name))
    assert 0.48 < context.nbytes / context.compression["full_bytes"] < 0.55
    assert_equals_masking(pipe, context)
    monkeypatch.setattr(pipe.engine, "backend", ReferenceBackend(pipe.engine.runner))
    assert_equals_masking(pipe, context)


@pytest.mark.parametrize("name", MODELS)
def test_eight_rows_equal_their_solo_runs_and_a_saved_context_answers_as_before(name, tmp_path):
    pipe, questions = pipeline_of(name), [TEXT[n : 4 * n + 1] for n in range(8)]
    context = pipe.compress(TEXT, press=press_of(name))
    together = close_to(details(pipe(context, questions=questions, **UNSTOPPED)))
    context.save(tmp_path / "context")
    loaded = kv.CompressedContext.load(tmp_path / "context")
    assert loaded.shared_layers == context.shared_layers
    assert details(pipe(loaded, questions=questions, batch_size=1, **UNSTOPPED)) == together


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "mistral"])
def test_a_row_under_a_decode_time_press_attends_as_a_plain_row_does(name):
    pipe = pipeline_of(name)
    context, idle = pipe.compress(TEXT, press=press_of(name)), kv.DecodingPress(kv.KnormPress(), 2, 4000)
    assert ask(pipe, context, press=idle) == pytest.approx(ask(pipe, context), abs=2e-4)
    busy = kv.DecodingPress(kv.KnormPress(), 2, 16)
    busy = busy if name in LATENTS else kv.SlidingWindowPress(busy)
    assert ask(pipe, context, press=busy) != pytest.approx(ask(pipe, context), abs=2e-2)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "mistral"])
@pytest.mark.parametrize("size", [10, 140])
def test_chunks_see_what_the_press_has_left(name, size):
    """The first `size` tokens are pressed, and the next chunk is read onto what is left of them."""

    @dataclass
    class Once(kv.KnormPress):
        heads_agree = True

        def press_layer(self, layer):
            return layer.keep(layer.positions % 3 != 1) if layer.n_seen == size else layer

    pipe, press, text = pipeline_of(name), Once(0.01), (TEXT * 2)[: 2 * size]
    press = press if name in LATENTS else kv.SlidingWindowPress(press)
    context = pipe.compress(text, press=press, prefill_chunk_size=size)
    ids, rest = prompt_ids(pipe, text, QUESTIONS[2])
    [(first, _)] = pipe.engine.compress(ContextPrompt(ids[:size], ""), [kv.Variant(press)], PrefillOptions())
    [found] = pipe.engine.logprobs([(context, rest, [40])])
    torch.testing.assert_close(found, masked_logprobs(pipe, first, ids + rest)[-1:], atol=3e-4, rtol=0)


# Latent attention

POOLING = """
block_keydiff cap chunk_keydiff chunkkv compactor critical_snapkv cur entropy_gated_chunkkv keydiff knorm kvgrad kvzip
kvzip_plus lagkv leverage_score non_causal_attention observed_attention pyramidkv random rerotation_snapkv snapkv
streaming_llm tova prefill_decoding_keydiff
"""


@pytest.mark.parametrize("name", POOLING.split())
def test_a_press_that_pools_its_scores_keeps_latents(name):
    pipe = pipeline_of("deepseek_v3")
    with warnings.catch_warnings(action="error"):
        context = pipe.compress(TEXT, press=make_press(name, 0.5))
    assert {entries.values.shape[1] for entries in context.layers.values()} == {LATENT["kv_lora_rank"]}
    assert 0.44 < context.n_entries / context.compression["total_entries"] < 0.56
    if "rerotation" not in name:
        assert_equals_masking(pipe, context)


@pytest.mark.parametrize("name", OTHER_LATENTS)
def test_other_models_built_like_deepseek_keep_latents(name):
    pipe = tiny_pipeline(tiny_model(name, **LATENT | OTHER_LATENTS[name]))
    context = pipe.compress(TEXT, press=SNAPKV)
    assert {len(entries.lengths) for entries in context.layers.values()} == {1}
    assert_equals_masking(pipe, context)


def test_the_presses_that_need_separate_heads_are_those_that_the_docs_name():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    listed = page.partition("separate heads are ")[2].partition(".")[0]
    kinds = {type(press) for make in PRESSES.values() if (press := make()) and press.needs_heads}
    wrappers = {kv.DecodingPress, kv.ComposedPress, kv.AutoPress}  # which need them if a press inside does
    assert {kind.__name__.removesuffix("Press") for kind in kinds - wrappers} == set(re.findall(r"[A-Z]\w+", listed))


def test_pooled_scores_are_the_mean_of_the_heads():
    scores = {}

    class Noting(kv.BasePress):
        def press_layer(self, layer):
            scores[layer.site.index] = -layer.keys.norm(dim=-1).mean(0)
            return layer

    pipe = pipeline_of("deepseek_v3")
    with pytest.warns(UserWarning, match=r"Noting needs each head's own .* 4\.7 times the memory"):
        pipe.compress(TEXT, press=Noting())
    context = pipe.compress(TEXT, press=kv.KnormPress(), budget=20)
    for index, own in list(scores.items())[1:]:  # in the first layer, equal tokens tie
        assert context.kept_positions(index)[0].tolist() == sorted(own.topk(20).indices.tolist())


def test_a_press_that_wrongly_declares_that_its_heads_agree_is_refused():
    class Wrong(kv.BasePress):
        heads_agree = True

        def press_layer(self, layer):
            return layer.keep(layer.keys[..., 0] > 0)

    with pytest.raises(ValueError, match="declares heads_agree"):
        pipeline_of("deepseek_v3").compress(TEXT, press=Wrong())


@expanding
def test_latent_and_expanded_contexts_share_a_sweep_and_a_batch():
    pipe = pipeline_of("deepseek_v3")
    contexts = [one for one, _ in pipe.compress_many(TEXT, [kv.Variant(one) for one in (SNAPKV, HEAD_WISE, None)])]
    assert [len(context.kept_positions(0)) for context in contexts] == [1, 4, 1]
    assert_equals_masking(pipe, contexts[1])
    together = pipe(contexts, question="Who?", **UNSTOPPED)
    for context, result in zip(contexts, together, strict=True):
        alone = pipe(context, question="Who?", **UNSTOPPED)
        assert result["details"]["logprobs"] == pytest.approx(alone["details"]["logprobs"], abs=2e-4)


def test_a_decode_time_press_that_needs_heads_expands_a_latent_context():
    pipe = pipeline_of("deepseek_v3")
    context = pipe.compress(TEXT, press=SNAPKV)
    with pytest.warns(UserWarning, match=EXPANDED):
        found = ask(pipe, context, press=kv.DecodingPress(kv.AdaKVPress(kv.KnormPress()), 2, 4000))
    assert found == pytest.approx(ask(pipe, context), abs=2e-4)


def test_an_adapter_on_the_expansion_is_absorbed():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["kv_b_proj"], init_lora_weights=False)
    pipe = tiny_pipeline(peft.get_peft_model(tiny_model("deepseek_v3", **LATENT), config).eval())
    assert len(pipe.compress(TEXT).kept_positions(0)) == 1
    assert matches_generate(pipe)


def test_a_hook_on_the_expansion_is_followed():
    pipe = tiny_pipeline(copy.deepcopy(pipeline_of("deepseek_v3").model))
    context, before = pipe.compress(TEXT), ask(pipe)
    block = pipe.model.model.layers[1].self_attn
    with block.kv_b_proj.register_forward_hook(lambda *_: None):
        assert ask(pipe, context) == pytest.approx(before, abs=2e-4)
    block.kv_b_proj.register_forward_hook(lambda module, args, output: output.tanh())
    with pytest.warns(UserWarning, match="a hook on kv_b_proj"):
        assert matches_generate(pipe)


@expanding
def test_a_replaced_expansion_is_followed():
    model = copy.deepcopy(pipeline_of("deepseek_v3").model)
    linear = model.model.layers[1].self_attn.kv_b_proj
    linear.forward = lambda x, own=linear.forward: 1.05 * own(x)
    pipe = tiny_pipeline(model)
    assert_equals_masking(pipe, pipe.compress(TEXT))


def test_latents_work_with_layers_on_disk(tmp_path):
    plain = pipeline_of("deepseek_v3")
    plain.model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "lm_head"], "disk")
    model = type(plain.model).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
    pipe = tiny_pipeline(model, device=None)
    assert pipe.engine.runner.holds_latents
    assert ask(pipe, press=SNAPKV) == pytest.approx(ask(plain, press=SNAPKV), abs=2e-4)


@expanding
def test_an_expansion_with_a_bias_is_not_absorbed():
    model = copy.deepcopy(pipeline_of("deepseek_v3").model)
    linear = model.model.layers[1].self_attn.kv_b_proj
    linear.bias = torch.nn.Parameter(torch.full([linear.out_features], 0.02))
    pipe = tiny_pipeline(model)
    assert [len(pipe.compress(TEXT).kept_positions(index)) for index in range(3)] == [1, 4, 1]
    assert matches_generate(pipe)


# Shared layers


def test_shared_layers_hold_nothing_and_share_their_tails():
    pipe = pipeline_of("gemma4_text")
    context = pipe.compress(TEXT, press=kv.KVzipPress(0.5))
    assert list(context.layers) == [0, 1]
    assert context.kept_positions(-1)[0].equal(context.kept_positions(1)[0])
    assert_equals_masking(pipe, context)
    tails = pipe.engine.scheduler().batch.tails
    tails.reserve({0: 5})
    assert len({tensor.data_ptr() for tensor in tails.places[0][0].tensors()}) == 4


# Sliding windows


@pytest.mark.parametrize("name", ["kvzip", "streaming_llm", "expected_attention", "observed_attention", "chunkkv"])
def test_any_kind_of_press_thins_a_window(name):
    pipe = pipeline_of("mistral")
    with warnings.catch_warnings(action="error"):
        context = pipe.compress(TEXT, press=make_press(name, 0.5, sliding_windows=True))
    assert 0.35 < context.n_entries / (3 * 2 * (LONG - 1)) < 0.55
    assert_equals_masking(pipe, context)


def test_a_press_sees_attention_through_the_window():
    class Checking(kv.BasePress):
        def press_layer(self, layer):
            last = layer.tokens[-1:]
            late = replace(last, positions=last.positions + 10, places=last.places + 10)
            [weights] = layer.attention(late)
            seen.append((weights[0, 0, 0] > 0).equal(layer.positions[0] > late.positions - LONG))
            return layer

    seen = []
    pipeline_of("mistral").compress(TEXT, press=kv.SlidingWindowPress(Checking()))
    assert seen == [True] * 3


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
@torch.no_grad()
def test_the_model_goes_on_from_a_cache_with_pressed_windows(name):
    pipe, cache = pipeline_of(name), DynamicCache()
    context = pipe.compress(TEXT, press=press_of(name), cache=cache)
    found = greedy(pipe.model, cache, prompt_ids(pipe, TEXT, QUESTIONS[0])[1], context.next_position)
    assert found == pytest.approx(ask(pipe, context)[:4], abs=2e-4)


@pytest.mark.parametrize("name", ["knorm", "kvpress_like:KnormPress"])
def test_the_commands_take_it_as_an_option_of_the_press(name):
    press = build_press(name, 0.25, **press_options(["sliding_windows=true"]))
    assert press == kv.SlidingWindowPress(kv.KnormPress(0.25))


def test_what_cannot_press_windows_is_refused_by_name():
    pipe, press = pipeline_of("gemma4_text"), kv.SlidingWindowPress(SNAPKV)
    with pytest.raises(ValueError, match="cannot hold SlidingWindowPress, which must be outermost"):
        pipe.compress(TEXT, press=kv.ComposedPress([press]))
    with pytest.raises(ValueError, match="SlidingWindowPress cannot hold QFilterPress"):
        kv.SlidingWindowPress(kv.AdaKVPress(kv.QFilterPress(0.5)))
    with pytest.raises(ValueError, match="SlidingWindowPress cannot hold FittedPress"):
        make_press("auto", sliding_windows=True)
    with pytest.raises(ValueError, match="SlidingWindowPress cannot be used here"):
        pipe.compress(TEXT, press=press, cache=DynamicCache())
    with pytest.raises(ValueError, match="cannot be used in a `with` block"), press(pipe.model):
        pass
    with pytest.raises(TypeError, match="sliding_windows must be True or False"):
        make_press("snapkv", sliding_windows="no")
