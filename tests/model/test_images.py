"""Images in chat messages, on a tiny model of each family."""

import copy
import dataclasses
import pickle

import pytest
import torch
import transformers
from transformers import DynamicCache

import kvpress_like as kv
from kvpress_like.model import cache as caches
from kvpress_like.model.vision import tower as vision

from ..tiny import QUESTIONS, TEXT, tiny_pipeline
from .vision import FAMILIES, RELATIVES, generated, own_inputs, picture, turn, vision_model, vision_pipeline

UNSTOPPED = {"max_new_tokens": 6, "eos_token_id": []}
PAGE, TALL = picture(), picture(1, (32, 56))
CONTEXT = [turn("Two pages: ", PAGE, "and", TALL)]
CHATS = {
    "image_last": [turn(QUESTIONS[0], PAGE)],
    "between_texts": [turn("One: ", PAGE, " Two:\n", TALL, " Which?")],
    "earlier_turn": [turn("Be brief.", role="system"), turn(PAGE, "Who?"), turn("Ann", role="assistant"), turn("Why?")],
}


@pytest.fixture(scope="module", params=FAMILIES)
def pipe(request):
    return vision_pipeline(request.param)


@pytest.fixture(scope="module")
def llava():
    return vision_pipeline("llava")


@pytest.fixture
def towers(monkeypatch):
    """The images that a vision tower has run on."""
    seen, features = [], vision.VisionTower.features

    def counted(self, image):
        seen.extend([image] if image.features is None else [])
        return features(self, image)

    monkeypatch.setattr(vision.VisionTower, "features", counted)
    return seen


def head_wise():
    return kv.AdaKVPress(kv.SnapKVPress(0.5, window_size=8))


def answered(details):
    return details["token_ids"], pytest.approx(details["logprobs"], abs=2e-4)


def ask(pipe, context, **options):
    details = pipe(context, question=QUESTIONS[0], **UNSTOPPED, **options)["details"]
    return details["token_ids"], details["logprobs"]


def same(found, expected):
    return found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=2e-4)


@pytest.mark.parametrize("name", CHATS)
def test_with_no_press_tokens_are_generate_s(pipe, name):
    assert pipe.engine.unsupported_reason is None
    assert answered(pipe(CHATS[name], **UNSTOPPED)["details"]) == generated(pipe, CHATS[name])


def test_a_llama_behind_a_vision_tower_answers_a_text_by_the_whole_step_kernel(llava):
    assert not llava.backend.fallbacks
    assert answered(llava([turn("Who?")], **UNSTOPPED)["details"]) == generated(llava, [turn("Who?")])


@pytest.mark.parametrize("family", RELATIVES)
def test_a_related_model_type_gives_generate_s_tokens(family):
    pipe, chat = vision_pipeline(family), CHATS["between_texts"]
    assert answered(pipe(chat, **UNSTOPPED)["details"]) == generated(pipe, chat)


@torch.no_grad()
def test_a_context_is_no_larger_than_the_model_s_own_cache(pipe):
    context, inputs = pipe.compress(CONTEXT), own_inputs(pipe, [turn("Two pages: ", PAGE, "and", TALL, "Who?")])
    assert list(context.token_ids) == inputs["input_ids"][0, : context.n_tokens].tolist()
    cut = {
        name: one[:, : context.n_tokens] if "ids" in name or name == "attention_mask" else one
        for name, one in inputs.items()
    }
    own = caches.cache_in(pipe.model(**cut, use_cache=True))
    assert context.compression["cache_bytes"] <= 1.05 * sum(one.keys.nbytes + one.values.nbytes for one in own.layers)


@torch.no_grad()
def masked_logprobs(pipe, context, messages, answer):
    """The model's own uncached pass over images, question and answer, in which the last two miss what was evicted."""
    model, inputs, length = copy.deepcopy(pipe.model), dict(own_inputs(pipe, messages)), context.n_tokens
    model.set_attn_implementation("eager")  # so that each layer is given its mask
    for name, more in {"input_ids": answer, "attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.tensor(more).expand(1, len(answer))], 1)

    def hide(spec):
        def hook(module, args, kwargs):
            mask = kwargs["attention_mask"].repeat(1, spec.n_heads, 1, 1)
            for head, held in enumerate(context.kept_positions(spec.index)):
                mask[0, head, length:, :length].masked_fill_(~torch.isin(torch.arange(length), held), -1e30)
            return args, kwargs | {"attention_mask": mask.repeat_interleave(spec.group, 1)}

        return hook

    for spec in (spec for spec in pipe.engine.runner.specs if spec.window is None):
        model.get_submodule(spec.name).register_forward_pre_hook(hide(spec), with_kwargs=True)
    return model(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("press", [head_wise(), kv.KVzipPress(0.5, chunk_size=50)], ids=["adakv_snapkv", "kvzip"])
def test_a_press_equals_masking_what_it_evicts(pipe, press):
    context, answer = pipe.compress(CONTEXT, press=press), [40, 50, 60]
    assert context.nbytes < 0.6 * context.compression["full_bytes"]
    [found] = pipe.engine.logprobs([(context, pipe.engine.prompts.question("Who?", context), answer)])
    expected = masked_logprobs(pipe, context, [turn("Two pages: ", PAGE, "and", TALL, "Who?")], answer)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_eight_rows_equal_their_solo_runs(pipe, towers):
    """The two pictures have one size, so their ids are equal as numbers."""
    chats = [[turn(picture(i % 2), f"{QUESTIONS[i % 3]} {i}")] for i in range(8)]
    options = {"press": head_wise(), **UNSTOPPED}
    together = pipe(chats, batch_size=8, **options)
    assert len(towers) == 2
    for chat, result in zip(chats, together, strict=True):
        solo = pipe(chat, **options)["details"]
        assert answered(result["details"]) == (solo["token_ids"], solo["logprobs"])


def test_a_saved_page_answers_as_before_without_the_vision_tower(pipe, towers, tmp_path):
    context = pipe.compress(CONTEXT, press=head_wise())
    context.save(tmp_path / "page")
    before, loaded = ask(pipe, context), ask(pipe, kv.CompressedContext.load(tmp_path / "page"))
    assert loaded == before and [image.features for image in towers] == [None, None]
    assert same(before, ask(pipe, CONTEXT, press=head_wise()))


def test_chunks_drafts_and_a_filled_cache_change_nothing(pipe, towers):
    plain = ask(pipe, CONTEXT)
    assert same(ask(pipe, CONTEXT, prefill_chunk_size=13, prompt_lookup_num_tokens=3), plain)
    assert len(towers) == 4
    assert same(ask(pipe, CONTEXT, cache=DynamicCache()), plain)
    assert not same(ask(pipe, [turn("Two pages: ", picture(2), "and", TALL)]), plain)


def test_chunks_under_a_budget_keep_to_it(pipe):
    context = pipe.compress(
        CONTEXT, press=kv.AdaKVPress(kv.SnapKVPress(window_size=4)), budget=16, prefill_chunk_size=20
    )
    assert sum(context.layers[2].lengths) == 2 * 16
    assert context.next_position == pipe.compress(CONTEXT).next_position


def test_a_press_that_acts_while_answering_and_evicts_nothing_changes_nothing(pipe):
    press = kv.DecodingPress(kv.KnormPress(), compression_interval=2, target_size=1000)
    assert same(ask(pipe, CONTEXT, press=press), ask(pipe, CONTEXT))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_in_bfloat16_the_answer_is_near_that_of_float32(family):
    pipe, half = vision_pipeline(family), vision_pipeline(family, torch.bfloat16)
    rows = [(one, one.compress(chat)) for one, chat in ((half, CONTEXT), (pipe, CONTEXT), (pipe, [turn(picture(2))]))]
    found, right, other = (
        one.engine.logprobs([(context, one.engine.prompts.question("", context), [40, 50])])[0] for one, context in rows
    )
    assert (found - right).abs().mean() < 0.25 * (other - right).abs().mean()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("gemma3", name) for name in ("kvgrad", "fitted")),
        *(("qwen3_vl", name) for name in ("kvcompose", "fitted", "expected_attention", "compactor")),
    ],
)
def test_presses_that_replay_or_undo_rope_work(family, name, towers):
    context = vision_pipeline(family).compress([turn(PAGE)], press=kv.make_press(name, 0.5))
    assert len(towers) == 1
    assert 0.3 < context.n_entries / context.compression["total_entries"] < 0.7


def test_a_replay_reads_the_image_and_not_its_placeholders(llava):
    @dataclasses.dataclass
    class Repeating(kv.BasePress):
        own_needs = kv.Needs.CONTEXT

        def press_context(self, prefill):
            prefill.replay(prefill.token_ids, lambda seen: values.append(seen.values))
            torch.testing.assert_close(values[0].flatten(0, 1), prefill.layers[0].values)
            return prefill

    values = []
    llava.compress([turn(PAGE)], press=Repeating())
    assert len(values) == 3


def test_what_cannot_read_images_is_refused_before_the_vision_tower(llava, towers):
    class Hooked(kv.KnormPress):
        def forward_hook(self, module, input, kwargs, output):
            return output

    rerotating = kv.KeyRerotationPress(kv.KnormPress(0.5))
    with pytest.raises(ValueError, match=r"AutoPress .* takes no images"):
        llava.compress(CONTEXT, press=kv.AutoPress())
    with pytest.raises(ValueError, match="images cannot be used here: Hooked overrides forward_hook"):
        llava.compress(CONTEXT, press=Hooked(0.5))
    with pytest.raises(ValueError, match="KeyRerotationPress moves keys"):
        vision_pipeline("qwen2_5_vl").compress(CONTEXT, press=rerotating)
    with pytest.raises(ValueError, match=r"more than 50 tokens \(max_context_length\).* not truncated"):
        llava.compress(CONTEXT, max_context_length=50)
    with pytest.raises(ValueError, match=r"more than 2048 tokens \(the model's positions\)"):
        llava.compress([turn(*[PAGE] * 60, b"never read")])
    with pytest.raises(ValueError, match="cannot hold an image"):
        llava([turn("Draw."), turn(PAGE, role="assistant")])
    assert not towers
    context = llava.compress(CONTEXT, press=rerotating)
    assert context.next_position == context.n_tokens // 2


def test_a_grid_of_positions_is_refused_under_sliding_windows():
    model, processor = vision_model("qwen2_5_vl")
    config = copy.deepcopy(model.config)
    layers = ["sliding_attention"] * config.text_config.num_hidden_layers
    config.text_config.update({"use_sliding_window": True, "sliding_window": 16, "layer_types": layers})
    pipe = tiny_pipeline(type(model)(config).eval(), processor.tokenizer, processor=processor)
    assert pipe.compress(TEXT).n_tokens > 16
    with pytest.raises(ValueError, match="takes no images with use_sliding_window"):
        pipe.compress(CONTEXT)


def test_an_image_token_in_a_text_stays_text(llava):
    image_id = llava.model.config.image_token_id
    assert llava.compress([turn(PAGE, "a <image> b")]).token_ids.count(image_id) == 36
    with pytest.raises(ValueError, match="have 1 images, and the prompt has <image> 2 times"):
        llava.compress([turn(PAGE, "a <image> b")], allow_special_tokens=True)


def test_a_model_without_images_takes_text_parts_and_says_why_it_takes_no_image():
    pipe = tiny_pipeline()
    assert pipe([turn("Who", "is it?")]) == pipe([{"role": "user", "content": "Who\nis it?"}])
    with pytest.raises(ValueError, match="part 0 of message 0 is an image, but LlamaForCausalLM takes no images"):
        pipe([turn(PAGE, "Who?")])
    with pytest.warns(UserWarning, match="processor has no effect"):
        tiny_pipeline(processor=vision_model("llava")[1])
    model, processor = vision_model("gemma3")
    without = tiny_pipeline(model, copy.deepcopy(processor.tokenizer))
    assert without(TEXT, question="Who?")["answer"]
    with pytest.raises(ValueError, match=r"pass processor=\.\.\."):
        without([turn(PAGE, "Who?")])


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_model_s_folder_brings_its_processor(family, tmp_path):
    for part in vision_model(family):
        part.save_pretrained(tmp_path)
    pipe = transformers.pipeline(kv.TASK, model=str(tmp_path), device="cpu")
    assert same(ask(pickle.loads(pickle.dumps(pipe)), CONTEXT), ask(vision_pipeline(family), CONTEXT))


def test_a_changed_or_replaced_processor_is_followed():
    pipe, chat, stages = pickle.loads(pickle.dumps(vision_pipeline("idefics3"))), [turn(PAGE, "Who?")], set()
    tiled = pipe.compress(chat, progress=lambda stage, done, total: stages.add(stage)).n_tokens
    pipe.processor.image_processor.do_image_splitting = False
    assert pipe.compress(chat).n_tokens < tiled and stages == {"images", "prefill"}
    assert answered(pipe(chat, **UNSTOPPED)["details"]) == generated(pipe, chat)
    pipe.processor = vision_model("idefics3")[1]
    assert pipe.compress(chat).n_tokens == tiled


def test_the_model_s_own_generate_takes_images_under_a_press():
    pipe, chat = vision_pipeline("qwen3_vl"), [turn(PAGE, "Who?")]
    plain = generated(pipe, chat)
    with kv.SnapKVPress(0.0)(pipe.model):
        assert same(generated(pipe, chat), plain)
    with head_wise()(pipe.model):
        assert not same(generated(pipe, chat), plain)
    refusals = {"With images, use the": kv.KVzipPress(0.5), "moves keys": kv.KeyRerotationPress(kv.KnormPress(0.5))}
    for message, press in refusals.items():
        with pytest.raises(ValueError, match=message), press(pipe.model, pipe.tokenizer):
            generated(pipe, chat)
