"""Named shapes, built with random weights and a made-up tokenizer, so that speed can be measured with no download."""

from collections.abc import Iterable
from itertools import chain, count, islice
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
SHAPES = {
    "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "llama-3.2-1b": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    "llama-3.2-3b": ("llama", 128256, 3072, 8192, 28, 24, 8, 128, True),
    "qwen3-8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, 64, True),
    "tiny": ("llama", 2048, 64, 96, 2, 4, 2, 64, False),
}
POSITIONS = 2**21  # random weights are as good at one position as at another


def random_model(shape: str, device: str, dtype: str, attention: str | None, **changes: Any) -> Any:
    if shape not in SHAPES:
        raise ValueError(f"unknown shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    settings = dict(zip(KEYS, SHAPES[shape], strict=True)) | changes
    config = transformers.AutoConfig.for_model(**settings, max_position_embeddings=POSITIONS)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), attn_implementation=attention
        )
    return model.eval()


def word_tokenizer(size: int, texts: Iterable[str] = ()) -> Any:
    """A token for each word of the texts, which gives about as many tokens as a real tokenizer does."""
    splitter = pre_tokenizers.Whitespace()
    words = dict.fromkeys(["<unk>", *(word for text in texts for word, _ in splitter.pre_tokenize_str(text))])
    tokens = islice(chain(words, (f"<{n}>" for n in count())), size)
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = splitter
    template = "<unk>{% for message in messages %}{{ message.content + '\\n' }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<unk>", chat_template=template
    )


def bytes_read_a_step(model: Any) -> int:
    """All weights but an input embedding that is not also the output's. Of a mixture's experts, it counts all."""
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings()
    unread = 0 if output is not None and output.weight is embedding else embedding.nbytes
    return sum(weight.nbytes for weight in model.parameters()) - unread
