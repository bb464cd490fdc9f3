"""As much of a text as a number of tokens needs. Tokenizing takes a second and 130 MB a megabyte, so it comes after."""

from collections.abc import Mapping, Sequence
from typing import Any

from .reasoning import reasoning_end

Messages = Sequence[Mapping[str, Any]]

SLICE = 2**14  # the characters that are counted at a time
SEAM = 16  # the tokens that cutting a text may add, at most


def excerpt(tokenizer: Any, text: str, n_tokens: int, last: bool = False) -> str:
    """A start of the text (or an end, if `last`) that has more than `n_tokens`, or else all of it."""
    if len(text) <= 4 * n_tokens:
        return text
    count = 0
    for size in range(SLICE, len(text), SLICE):
        start = len(text) - size if last else size - SLICE
        piece = text[start : start + SLICE].encode(errors="replace").decode()
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False)) - SEAM
        if count > n_tokens:
            return text[-size:] if last else text[:size]
    return text


def chat_excerpt(tokenizer: Any, messages: Messages, n_tokens: int) -> Messages:
    """The same of a chat. Earlier reasoning does not count, since the template may drop it."""
    starts = [reasoning_end(m["content"]) if m["role"] == "assistant" else 0 for m in messages[: n_tokens + 1]]
    text = "\n".join(message["content"][start:] for message, start in zip(messages, starts, strict=False))
    size = len(excerpt(tokenizer, text, n_tokens))
    if size == len(text) and len(starts) == len(messages):
        return messages
    last = 0
    while size > (own := len(messages[last]["content"]) - starts[last]):
        last, size = last + 1, size - own - 1
    return cut_chat(messages, last, messages[last]["content"][: starts[last] + size])


def cut_chat(messages: Messages, last: int, content: str) -> Messages:
    """The chat up to a message, which gets this content. A user's turn keeps an empty reply: roles must alternate."""
    reply = [m for m in messages[last + 1 : last + 2] if m["role"] == "assistant" != messages[last]["role"]]
    return [*messages[:last], {**messages[last], "content": content}, *({**m, "content": ""} for m in reply)]
