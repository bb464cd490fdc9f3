"""A context belongs to one model, however that is loaded."""

import warnings
from dataclasses import replace

import peft
import pytest
import torch
from optimum import quanto

import kvpress_like as kv
from kvpress_like.model.identity.fingerprint import identify
from kvpress_like.presses.learned import artefact

from ..tiny import TEXT, tiny_model, tiny_pipeline


def quantised(model, folder):
    quanto.quantize(model, weights=quanto.qint8, exclude="lm_head")
    quanto.freeze(model)
    return model


def offloaded(model, folder):
    model.save_pretrained(folder)
    places = dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "model.layers"], "disk")
    return type(model).from_pretrained(folder, device_map=places, offload_folder=folder)


FORMS = {
    "float32": lambda model, folder: model,
    "bfloat16": lambda model, folder: model.bfloat16(),
    "float16": lambda model, folder: model.half(),
    "quantised": quantised,
    "offloaded": offloaded,
}


def checkpoint(other_layers=False):
    model = tiny_model()
    if other_layers:  # with the same embeddings and norms, so that only the quantised or offloaded weights tell
        model.model.layers = tiny_model(seed=1).model.layers
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 3e-7  # any large model has weights that float16 rounds
    return model


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    return {
        (name, other): identify(form(checkpoint(other), tmp_path_factory.mktemp("model")))
        for name, form in FORMS.items()
        for other in (False, True)
    }


@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", FORMS)
def test_a_model_is_itself_in_any_form_and_no_other(identities, first, second):
    assert identities[first, False].difference(identities[second, False]) is None
    assert identities[first, False].difference(identities[second, True]) == "its weights differ"


def test_a_light_fine_tune_is_another_model():
    tuned = checkpoint()
    with torch.no_grad():
        tuned.model.layers[2].self_attn.v_proj.weight.add_(0.003)
    assert identify(checkpoint()).difference(identify(tuned)) == "its weights differ"


def test_quantised_and_offloaded_models_have_their_own_digests_and_calibration_folders(tmp_path):
    for form in (quantised, offloaded):
        a, b = (replace(identify(form(tiny_model(seed=n), tmp_path / str(n))), name="m") for n in (0, 1))
        assert a.weights == b.weights
        assert a.digest != b.digest and artefact.folder_for(a) != artefact.folder_for(b)


def format_1(identity):
    return replace(identity, samples={}, estimates={}, adapters=None, whole=None)


def test_format_1_knows_a_checkpoint_in_float16():
    old = format_1(identify(checkpoint().bfloat16()))
    same, other = (identify(checkpoint(other).bfloat16().half()) for other in (False, True))
    assert old.weights != same.weights
    assert (old.difference(same), old.difference(other)) == (None, "its weights differ")


def test_format_1_warns_where_it_cannot_tell(pipe):
    context = pipe.compress(TEXT)
    old = replace(context, model=format_1(context.model), source="old.safetensors")
    with pytest.warns(UserWarning, match="old.safetensors has format 1, which cannot tell"):
        tiny_pipeline(quantised(tiny_model(), None))(old, max_new_tokens=1)


@pytest.mark.parametrize(
    ("switch", "message"),
    [
        (lambda model: model.set_adapter("second"), "was 'default', and is now 'second'"),
        (lambda model: model.base_model.disable_adapter_layers(), "was 'default', and is now none"),
        (lambda model: model.model.model.layers[0].self_attn.k_proj.set_scale("default", 2), "'default' has changed"),
        (lambda model: model.model.model.layers[0].self_attn.k_proj.set_scale("default", 1.001), "has changed"),
        (lambda model: model.model.model.layers[1].self_attn.k_proj.lora_B.default.weight.data[20].add_(1), "changed"),
        (lambda model: model.merge_adapter(), "weights differ"),
    ],
)
def test_another_adapter_is_refused(switch, message, tmp_path):
    config = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(**config))
    model.add_adapter("second", peft.LoraConfig(**config))
    pipe = tiny_pipeline(model.eval())
    pipe.compress(TEXT).save(tmp_path / "saved")
    contexts = pipe.compress(TEXT), kv.CompressedContext.load(tmp_path / "saved")
    with warnings.catch_warnings(action="error"):
        pipe(list(contexts), max_new_tokens=1)
    switch(model)
    for context in contexts:
        with pytest.raises(ValueError, match=f"another model.*{message}"):
            pipe(context, max_new_tokens=1)


def test_a_model_whose_adapter_is_off_is_the_base_model(pipe):
    config = peft.LoraConfig(target_modules=["k_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model, context = peft.get_peft_model(tiny_model(), config).eval(), pipe.compress(TEXT[:20])
    tuned = tiny_pipeline(model)
    with pytest.raises(ValueError, match="adapter was none, and is now 'default'"):
        tuned(context)
    with model.disable_adapter():
        assert tuned(context, max_new_tokens=3)["answer"] == pipe(context, max_new_tokens=3)["answer"]
        assert tuned.engine.identity.digest == pipe.engine.identity.digest


def moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    return tiny_model("qwen3_moe", attention_bias=True, num_hidden_layers=2, **experts)


def nudge(name, at):
    """One value, by less than bfloat16 can tell."""
    return lambda model: model.get_parameter(name).data[at].add_(1e-5)


def swap_rows(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.data[[20, 21]] = weight.data[[21, 20]]


CHANGES = {
    "expert": nudge("model.layers.0.mlp.experts.down_proj", (3, 9, 2)),
    "router": nudge("model.layers.0.mlp.gate.weight", (1, 30)),
    "bias": nudge("model.layers.1.self_attn.k_proj.bias", 17),
    "norm": nudge("model.layers.0.input_layernorm.weight", 50),
    "embedding": nudge("model.embed_tokens.weight", (100, 3)),
    "last embedding": nudge("model.embed_tokens.weight", (-1, 3)),
    "swapped rows": swap_rows,
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "epsilon": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.1),
    "experts a token": lambda model: setattr(model.model.layers[0].mlp.gate, "top_k", 1),
}


@pytest.fixture(scope="module")
def moe_pipe():
    return tiny_pipeline(moe())


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_place_refuses_saved_and_live_contexts_and_a_running_chat(moe_pipe, name, tmp_path):
    pipe, one = moe_pipe, {"max_new_tokens": 1}
    context, chat, digest = pipe.compress(TEXT[:20]), pipe.chat(**one), pipe.engine.identity.digest
    context.save(tmp_path / "saved")
    saved = kv.CompressedContext.load(tmp_path / "saved")
    pipe(saved, **one)
    CHANGES[name](pipe.model)
    for call in (lambda: pipe(context, **one), lambda: pipe(saved, **one), lambda: chat.ask("Who?")):
        with pytest.raises(ValueError, match=r"another model.*allow_other_weights"):
            call()
    assert pipe.engine.identity.digest != digest


def test_each_call_refuses_other_weights_unless_they_are_allowed(pipe):
    context, other = pipe.compress(TEXT[:20]), tiny_pipeline(tiny_model(seed=1), max_new_tokens=1)
    calls = [
        lambda **given: other(context, **given)["compression"]["context_tokens"],
        lambda **given: other(context, max_cache_bytes="1MB", **given)["compression"]["context_tokens"],
        lambda **given: other.compress(context, kv.KnormPress(0.5), **given).n_tokens,
        lambda **given: other.extend(context, "x", **given).n_tokens - 1,
        lambda **given: other.join([context], **given).n_tokens,
        lambda **given: other.chat(context, **given).ask("Who?")["compression"]["context_tokens"],
        lambda **given: len(other.score(context, ["x"], **given)) * context.n_tokens,
    ]
    for call in calls:
        assert call(allow_other_weights=True) == context.n_tokens
        with pytest.raises(ValueError, match="its weights differ"):
            call()
    with pytest.raises(ValueError, match="its layers differ"):
        tiny_pipeline(tiny_model(num_hidden_layers=2))(context, allow_other_weights=True)


def test_only_settings_that_bear_on_the_entries_count():
    own = identify(tiny_model())
    assert own.difference(identify(tiny_model(hidden_act="gelu"))) == "its hidden_act is silu, not gelu"
    idle = identify(tiny_model(max_position_embeddings=99, eos_token_id=1, attention_dropout=0.1, use_cache=False))
    assert (own.difference(idle), own.digest) == (None, idle.digest)


def test_a_model_is_itself_after_a_cast_there_and_back_and_with_one_more_token():
    own, grown = identify(tiny_model()), tiny_model()
    grown.resize_token_embeddings(grown.config.vocab_size + 1)
    for model in (tiny_model().bfloat16().float(), tiny_model().half().float(), tiny_model().double(), grown):
        assert own.difference(identify(model)) is None


def test_quantised_weights_are_compared_exactly_with_their_like_and_by_their_bits_with_others():
    one, tuned = tiny_model(), tiny_model()
    one.model.layers[1].mlp.up_proj.weight.data[40, 3] += 0.05
    for layer in tuned.model.layers:
        for linear in (module for module in layer.modules() if isinstance(module, torch.nn.Linear)):
            linear.weight.data += 0.04 * torch.randn(linear.weight.shape, generator=torch.Generator().manual_seed(0))
    base, changed = (identify(quantised(model, None)) for model in (tiny_model(), one))
    assert (base.difference(changed), base.digest == changed.digest) == ("its weights differ", False)
    assert identify(tiny_model()).difference(identify(quantised(tuned, None))) == "its weights differ"


def test_a_context_without_checksums_knows_its_model_and_other_experts():
    old, tuned = replace(identify(moe()), whole=None), moe()
    tuned.model.layers[0].mlp.experts.down_proj.data.mul_(2)
    assert [old.difference(identify(model)) for model in (moe(), moe().bfloat16(), moe().half())] == [None] * 3
    assert old.difference(identify(tuned)) == "its weights differ"
