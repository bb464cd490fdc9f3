"""Tiny random vision-language models, each with its family's own processor and a template like its own."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import processors

import kvpress_like as kv
from kvpress_like.model.vision.processor import without_videos

from ..tiny import EOS, tiny_model, tiny_tokenizer
from .families import HYBRID, LINEAR, MIXED


def template(turn, image, text="{{ part.text }}", start="", answer="<|im_start|>assistant\n"):
    parts = "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}" + text + "{% endif %}"
    messages = "{% for m in messages %}" + turn.replace("PARTS", parts + "{% endfor %}") + "{% endfor %}"
    return start + messages + "{% if add_generation_prompt %}" + answer + "{% endif %}"


TURN = "<|im_start|>{{ m.role }}\nPARTS<|im_end|>{{ '\\n' }}"
SMOL = template(
    "{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}PARTS<end_of_utterance>\n",
    "<image>",
    start="<|endoftext|>",
    answer="Assistant:",
)
LLAVA = template(  # all images first, and no first token
    "{{ m.role | upper }}: {% for _ in m.content | selectattr('type', 'eq', 'image') %}<image>\n{% endfor %}PARTS",
    "",
    "{{ part.text }} ",
    answer="ASSISTANT:",
)
GEMMA = template(TURN, "<start_of_image>", "{{ part.text | trim }}", "<|endoftext|>")
QWEN = template(TURN, "<|vision_start|><|image_pad|><|vision_end|>")

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
FAMILIES = ("idefics3", "llava", "gemma3", "qwen2_5_vl", "qwen3_vl")
RELATIVES = ("smolvlm", "qwen2_vl", "qwen3_vl_moe", "qwen3_5")


def _tokenizer(*tokens, **named):
    tokenizer = tiny_tokenizer(template=False)
    tokenizer.add_special_tokens({"extra_special_tokens": [*tokens, *named.values()]})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token")},
        extra_special_tokens=named,
    )


def _text(tokenizer, family="llama", **settings):
    return tiny_model(family, vocab_size=len(tokenizer), head_dim=32, **settings).config.to_dict()


def _smolvlm(family):
    if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("in this release of Transformers, SmolVLM's processor needs torchvision")
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<image>", *cells)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=SMOL)
    return processor, {"text_config": _text(tokenizer), "vision_config": TOWER | {"image_size": 24}, "pad_token_id": 2}


def _llava(family):
    tokenizer = _tokenizer("<image>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", LLAVA, num_additional_image_tokens=1)
    tower = TOWER | {"image_size": 24, "model_type": "clip_vision_model"}
    return processor, {"text_config": _text(tokenizer), "vision_config": tower}


def _gemma(family):
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    processor = transformers.Gemma3Processor(images, tokenizer, GEMMA, image_seq_length=36)  # more than the window
    text = _text(tokenizer, "gemma3_text", query_pre_attn_scalar=16, **MIXED)
    return processor, {"text_config": text, "vision_config": TOWER | {"image_size": 24}, "mm_tokens_per_image": 36}


def _qwen(family):
    tokenizer = _tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 3000})
    kind = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    processor = without_videos(kind)(images, tokenizer, chat_template=QWEN)
    shared = ("vocab_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shared += ("max_position_embeddings", "initializer_range", "head_dim", "bos_token_id", "eos_token_id")
    text = {name: _text(tokenizer)[name] for name in shared} | {"hidden_size": 128, "rope_parameters": dict(GRID)}
    tower = QWEN_TOWER | {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 128},
        "qwen2_5_vl": {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]},
    }.get(family, {"out_hidden_size": 128, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]})
    if family == "qwen3_5":
        text |= HYBRID | LINEAR | {"head_dim": 32, "partial_rotary_factor": 1.0}
    if family.endswith("moe"):
        text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    return processor, {"text_config": text, "vision_config": tower, "video_token_id": len(tokenizer) - 1}


@functools.cache
def vision_model(family):
    """The model and its processor. They are shared between tests, which must not change them."""
    build = {"idefics3": _smolvlm, "smolvlm": _smolvlm, "llava": _llava, "gemma3": _gemma}.get(family, _qwen)
    processor, settings = build(family)
    config = transformers.AutoConfig.for_model(family, **settings, eos_token_id=EOS)
    tokenizer = processor.tokenizer
    config.image_token_id = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "image_token", processor.image_token))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for weight in model.parameters():  # large enough that attention, and what an image shows, matter
            if weight.dim() > 1:
                weight.normal_(0, 1.2 / weight.shape[-1] ** 0.5 if weight.dim() == 2 else 0.15)
    return model, processor


@functools.cache
def vision_pipeline(family, dtype=torch.float32):
    model, processor = vision_model(family)
    model = copy.deepcopy(model).to(dtype)
    return transformers.pipeline(kv.TASK, model=model, tokenizer=processor.tokenizer, processor=processor, device="cpu")


def picture(seed=0, size=(64, 40)):
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def turn(*parts, role="user"):
    """A message of strings and images."""
    return {
        "role": role,
        "content": [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
        ],
    }


def own_inputs(pipe, messages):
    return pipe.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def generated(pipe, messages, count=6):
    """The tokens of Transformers' own greedy `generate`, and their log-probabilities."""
    inputs = own_inputs(pipe, messages).to(pipe.model.dtype)
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = pipe.model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, **wanted)
    tokens = output.sequences[0, -count:].tolist()
    return tokens, [float(step[0].log_softmax(-1)[token]) for step, token in zip(output.logits, tokens, strict=True)]
