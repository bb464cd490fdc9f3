"""Plain text, cut into passages whose last part is scored for perplexity."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from kvpress_like.inputs.excerpt import excerpt

from ..config import EvalConfig
from .sample import Sample

TASK = "perplexity"
DEFAULT_CONTINUATION = 256


def is_text(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".txt", ".md"))


def passages(text: str, config: EvalConfig, tokenizer: Any, length: int, most: int | None) -> Iterator[Sample]:
    """One after another from the text's start, each of `length` tokens. A shorter rest is left out."""
    n_scored = config.continuation_length or min(DEFAULT_CONTINUATION, length // 2)
    if not 0 < n_scored <= length:
        raise ValueError(f"A passage of {length} tokens cannot end with a continuation of {n_scored}.")
    size = length - 1  # A start token may come first.
    start = excerpt(tokenizer, text, most * length) if most else text
    ids = tokenizer.encode(start, add_special_tokens=False, verbose=False)
    if len(ids) < size:
        raise ValueError(f"The text has {len(ids)} tokens, fewer than a passage of {length}: lower --context-length.")

    def decode(first: int, end: int) -> str:
        """Without the halves of characters at its ends."""
        return tokenizer.decode(ids[first:end], clean_up_tokenization_spaces=False).strip("\ufffd")

    for number, first in enumerate(islice(range(0, len(ids) - size + 1, size), most)):
        whole, context = decode(first, first + size), decode(first, first + max(size - n_scored, 0))
        columns = {"context_length": length}
        yield Sample(f"{TASK}/{length}/{number}", TASK, context, "", [], "", 0, columns, (), whole[len(context) :])
