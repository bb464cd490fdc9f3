"""Every model family, RoPE that follows the length, offloading, adapters, and what is refused."""

import contextlib
import copy
import warnings

import pytest
import torch
import transformers
from transformers import DynamicCache

import kvpress_like as kv
from kvpress_like.model.cache import cache_in

from ..compat.test_block import PRESSES, call, greedy, state_of
from ..compat.test_cache import ask
from ..tiny import QUESTIONS, TEXT, generated, prompt_ids, tiny_model, tiny_pipeline, tiny_tokenizer
from .families import FAMILIES, HYBRIDS, SLIDING, WINDOW, family_model, longrope

pytestmark = pytest.mark.filterwarnings("ignore:.*(answers one row at a time|latents are expanded)")
UNSTOPPED = {"max_new_tokens": 6, "eos_token_id": []}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param, tiny_pipeline(family_model(request.param))


def matches_generate(pipe, text=TEXT):
    found = [details["token_ids"] for details in pipe(text, questions=QUESTIONS[1:], **UNSTOPPED)["details"]]
    return found == [generated(pipe, text, question, 6, eos_token_id=None) for question in QUESTIONS[1:]]


def masked_logprobs(pipe, context, ids):
    """The model's own uncached pass over the whole text, in which later tokens cannot see what was evicted."""
    model, length, handles = pipe.model, context.n_tokens, []

    def hide(spec):
        held = context.kept_positions(spec.index if spec.index in context.layers else spec.source)
        seen = torch.ones(spec.n_heads, len(ids), len(ids), dtype=torch.bool).tril().triu(1 - (spec.window or len(ids)))
        seen[:, length:, :length] &= torch.stack([torch.isin(torch.arange(length), head) for head in held])[:, None]
        mask = torch.where(seen, 0.0, -1e30).repeat_interleave(spec.group, 0)[None].to(model.dtype)
        return lambda module, args, kwargs: (args, kwargs | {"attention_mask": mask})

    for spec in (spec for spec in pipe.engine.runner.info.specs if not spec.chunked):
        handles.append(model.get_submodule(spec.name).register_forward_pre_hook(hide(spec), with_kwargs=True))
    try:
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
    finally:
        for handle in handles:
            handle.remove()


def test_with_no_press_tokens_are_generate_s(family):
    name, pipe = family
    assert pipe.compress(TEXT).n_tokens > 2 * WINDOW
    assert matches_generate(pipe)
    assert pipe.engine.unsupported_reason is None or name == "falcon"  # in older Transformers


def test_chunks_and_drafts_change_nothing(family):
    name, pipe = family
    if pipe.engine.unsupported_reason is not None:
        with pytest.raises(ValueError, match="prefill_chunk_size cannot be used"):
            pipe(TEXT, prefill_chunk_size=40)
    else:
        drafts = 0 if name in HYBRIDS else 3
        assert ask(pipe, prefill_chunk_size=40, prompt_lookup_num_tokens=drafts) == pytest.approx(ask(pipe), abs=1e-4)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "press",
    [kv.SnapKVPress(0.5, window_size=8), kv.AdaKVPress(kv.ExpectedAttentionPress(0.5))],
    ids=["snapkv", "adakv_expected_attention"],
)
def test_a_press_equals_masking_what_it_evicts(family, press, cache):
    _, pipe = family
    if not pipe.engine.runner.specs:  # Falcon, in older Transformers
        with pytest.raises(ValueError, match="FalconForCausalLM cannot be pressed"):
            pipe.compress(TEXT, press=press)
        return
    context = pipe.compress(TEXT, press=press, cache=DynamicCache() if cache else None)
    state = pipe.engine.runner.state_bytes
    assert context.latent_size or context.nbytes - state < 0.6 * (context.compression["full_bytes"] - state)
    (ids, rest), answer = prompt_ids(pipe, TEXT, QUESTIONS[2]), [40, 50, 60]
    [found] = pipe.engine.logprobs([(context, rest, answer)])
    torch.testing.assert_close(found, masked_logprobs(pipe, context, ids + rest + answer)[-4:-1], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [None, "even", "head-wise", "rerotating"])
@torch.no_grad()
def test_the_model_goes_on_from_a_cache_that_the_pipeline_filled(family, name):
    (kind, pipe), cache, press = family, DynamicCache(), name and PRESSES[name]()
    if (name and not pipe.engine.runner.specs) or (kind, name) == ("llama4_text", "rerotating"):
        pytest.skip("the model refuses this press")
    context = pipe.compress(TEXT, press=press, cache=cache)
    rest = prompt_ids(pipe, TEXT, QUESTIONS[0])[1]
    singly = len(rest) - 1 if kind == "jamba" else 0  # Transformers' Jamba drops its state if given several tokens
    for i in range(singly):
        greedy(pipe.model, cache, rest[i : i + 1], context.next_position + i, count=1)
    found = greedy(pipe.model, cache, rest[singly:], context.next_position + singly)
    assert found == pytest.approx(ask(pipe, context)[:4], abs=2e-4)


def test_in_bfloat16_a_family_runs_the_same_way_and_rounds_no_worse_than_its_own_pass(family):
    _, exact = family
    half = tiny_pipeline(copy.deepcopy(exact.model).bfloat16())
    assert half.engine.runner.info.unpressable_reason == exact.engine.runner.info.unpressable_reason
    assert (half.engine.unsupported_reason is None) == (exact.engine.unsupported_reason is None)
    press = kv.AdaKVPress(kv.SnapKVPress(0.5, window_size=8)) if half.engine.runner.specs else None
    wide = tiny_pipeline(copy.deepcopy(half.model).float())
    for context in (half.compress(TEXT), half.compress(TEXT, press=press)):
        (ids, rest), answer = prompt_ids(half, TEXT, QUESTIONS[2]), list(range(40, 72))
        [found] = half.engine.logprobs([(context, rest, answer)])
        own, right = (masked_logprobs(one, context, ids + rest + answer)[-33:-1] for one in (half, wide))
        # Medians, since a router's near tie moves single tokens a long way.
        error, rounding = ((one - right).abs().mean(1).median() for one in (found, own))
        assert error < 3 * rounding < (right - right.roll(1, 0)).abs().mean()


def test_a_cache_layer_with_both_attention_and_a_recurrent_state_is_pressed_head_by_head():
    pipe, press = tiny_pipeline(family_model("falcon_h1")), PRESSES["head-wise"]()
    context, (ids, rest) = pipe.compress(TEXT, press=press), prompt_ids(pipe, TEXT, QUESTIONS[0])
    with torch.no_grad():
        with press(pipe.model):
            cache = cache_in(call(pipe.model, ids, None))
        cache.reorder_cache(torch.tensor([0]))
        assert greedy(pipe.model, cache, rest) == pytest.approx(ask(pipe, context)[:4], abs=2e-4)
        cache.reset()
        assert greedy(pipe.model, cache, ids + rest) == pytest.approx(ask(pipe)[:4], abs=2e-4)


@pytest.mark.parametrize("name", ["phi", "gpt_neox", "deepseek_v3", "gemma3_text", "smollm3", "qwen3_5_text"])
def test_rope_is_found_as_the_layer_applies_it(name):
    """Attention depends on distances alone, so moving all keys and the question along must change nothing."""

    class Shifting(kv.BasePress):
        own_needs = kv.Needs.LAYERS | kv.Needs.NEW_POSITIONS

        def press_layer(self, layer):
            return layer.moved(layer.places + 100, layer.next_position + 100)

    pipe = tiny_pipeline(family_model(name))
    assert ask(pipe, press=Shifting()) == pytest.approx(ask(pipe), abs=1e-3)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "jamba", "llama4_text"])
def test_a_replay_goes_on_from_the_recurrent_state_and_the_attention_chunk(name, cache):
    pipe, outputs = tiny_pipeline(family_model(name)), []

    class Replaying(kv.BasePress):
        own_needs = kv.Needs.CONTEXT

        def press_context(self, prefill):
            outputs.extend(prefill.replay([40, 50, 60], lambda seen: None, output=True) for _ in range(2))
            return prefill

    context = pipe.compress(TEXT, press=Replaying(), cache=DynamicCache() if cache else None)
    with torch.no_grad():
        expected = pipe.model.model(torch.tensor([[*context.token_ids, 40, 50, 60]]))[0][:, -3:]
    torch.testing.assert_close(torch.stack(outputs), expected.expand(2, -1, -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["phi3", "gemma4_text", "deepseek_v3", "gpt_oss", "llama4_text", "qwen3_next"])
@torch.no_grad()
def test_a_head_wise_cache_works_after_the_block(name):
    pipe, press = tiny_pipeline(family_model(name)), PRESSES["head-wise"]()
    context, rest = prompt_ids(pipe, TEXT, QUESTIONS[0])
    with press(pipe.model):
        cache = cache_in(call(pipe.model, context, None))
    assert greedy(pipe.model, cache, rest) == pytest.approx(ask(pipe, press=press, cache=DynamicCache())[:4], abs=1e-4)


@pytest.mark.parametrize("name", SLIDING)
def test_a_model_with_only_windows_says_that_nothing_is_pressed(name):
    pipe = tiny_pipeline(tiny_model(name, **SLIDING[name]))
    assert matches_generate(pipe)
    with pytest.warns(UserWarning, match="no press has any effect"):
        assert pipe.compress(TEXT, press=kv.KnormPress(0.5)).n_entries == 3 * 2 * (WINDOW - 1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("falcon", {"alibi": True}), ("bloom", {}), ("mpt", {}), ("mamba", {"state_size": 4})],
)
def test_a_model_that_cannot_be_pressed_answers_and_refuses_a_press(name, settings):
    pipe = tiny_pipeline(tiny_model(name, **settings))
    assert matches_generate(pipe)
    message = f"{type(pipe.model).__name__} cannot be pressed"
    with pytest.raises(ValueError, match=message):
        pipe(TEXT, press=kv.KnormPress(0.5))
    with pytest.raises(ValueError, match=message), kv.KnormPress(0.5)(pipe.model):
        pass


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(ValueError, match="OpenAIGPTLMHeadModel is not supported"):
        tiny_pipeline(tiny_model("openai-gpt"))


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", longrope(96)),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 96}),
    ],
)
def test_rope_that_follows_the_length(name, settings):
    pipe, short = tiny_pipeline(tiny_model(name, **settings)), TEXT[:30]

    def logprobs(inputs, **options):
        results = pipe(inputs, question="Who?", **UNSTOPPED, **options)
        return [logprob for result in results for logprob in result["details"]["logprobs"]]

    alone = logprobs([short]) + logprobs([TEXT])
    for options in ({"batch_size": 2}, {"prefill_chunk_size": 32}):
        assert logprobs([short, TEXT], **options) == pytest.approx(alone, abs=1e-4)
    items = [{"context": text, "cache": DynamicCache()} for text in (short, TEXT)]
    assert logprobs(items, batch_size=2) == pytest.approx(alone, abs=1e-4)
    for text, expected in ((short, alone[:6]), (TEXT, alone[6:])):
        fresh, (context, rest) = tiny_model(name, **settings), prompt_ids(pipe, text, "Who?")
        with torch.no_grad():
            cache = cache_in(call(fresh, context, None))
            assert greedy(fresh, cache, rest, count=6) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("offloaded", ["cpu", "disk"])
def test_device_map(name, offloaded, tmp_path):
    import accelerate

    plain = tiny_pipeline(family_model(name))
    plain.model.save_pretrained(tmp_path / "model")
    main = torch.device("cpu") if offloaded == "cpu" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], main)
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "lm_head"], offloaded)
    if offloaded == "cpu":  # accelerate takes the device object for an accelerator, and brings each layer to it in turn
        model = accelerate.dispatch_model(type(plain.model).from_pretrained(tmp_path / "model"), places, main)
    else:
        model = type(plain.model).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
    assert model.model.layers[1].self_attn.o_proj.weight.is_meta
    pipe = transformers.pipeline(kv.TASK, model=model, tokenizer=tiny_tokenizer())
    assert pipe.engine.unsupported_reason is None
    before, press = state_of(model), kv.AdaKVPress(kv.CriticalKVPress(kv.SnapKVPress(0.5)))
    for one in (None, press, kv.KVzipPress(0.5)):
        expected = pytest.approx(ask(plain, press=one), abs=1e-4)
        assert ask(pipe, press=one) == expected
    assert ask(pipe, press=one, cache=DynamicCache()) == expected
    context, rest = prompt_ids(pipe, TEXT, QUESTIONS[0])
    with torch.no_grad():
        with press(model):
            cache = cache_in(call(model, context, None))
        assert greedy(model, cache, rest) == pytest.approx(ask(plain, press=press)[:4], abs=1e-4)
    assert state_of(model) == before


def test_a_peft_adapter_is_followed():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config).eval()
    pipe, press, answers = tiny_pipeline(model), PRESSES["head-wise"](), []
    context, rest = prompt_ids(pipe, TEXT, QUESTIONS[0])
    for switch in (contextlib.nullcontext, model.disable_adapter):
        with switch(), torch.no_grad():
            assert matches_generate(pipe)
            answers.append(ask(pipe, press=press))
            with press(model):
                found = greedy(model, cache_in(model(torch.tensor([context]))), rest)
            assert found == pytest.approx(answers[-1][:4], abs=1e-4)
    assert answers[0] != pytest.approx(answers[1], abs=1e-3)


@pytest.mark.parametrize("cache", [False, True])
def test_longrope_follows_the_whole_prompt(cache):
    pipe = tiny_pipeline(tiny_model("phi3", **longrope(96)))
    text, questions = TEXT[:60], [TEXT[60:110], *([] if cache else ["Who?"])]
    context, *rests = (len(prompt_ids(pipe, text, q)[i]) for i, q in ((0, ""), (1, questions[0]), (1, "Who?")))
    assert context + rests[1] + 6 <= 96 < context + rests[0]
    with warnings.catch_warnings(action="error"):
        result = pipe(text, questions=questions, cache=DynamicCache() if cache else None, **UNSTOPPED)
    expected = [generated(pipe, text, question, 6, eos_token_id=None) for question in questions]
    assert [details["token_ids"] for details in result["details"]] == expected
    with pytest.warns(UserWarning, match="read with the short ones"):
        pipe(pipe.compress(text), question=questions[0], **UNSTOPPED)
