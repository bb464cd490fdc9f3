"""Reading a user's text, and giving up at the first sign that it is none."""

import io
from functools import partial
from typing import BinaryIO

import regex

CHUNK = 2**20  # characters
ADVICE = "If it holds text, save it as plain text in UTF-8"


def read_utf8(stream: BinaryIO, name: object) -> str:
    """All of it, a chunk at a time, so that a video or a disk image is refused by its first megabyte."""
    chunks, text = [], io.TextIOWrapper(stream, encoding="utf-8-sig")
    try:
        for chunk in iter(partial(text.read, CHUNK), ""):
            if "\0" in chunk:
                raise ValueError(f"{name} is not UTF-8 text: it has NUL bytes, as a binary or UTF-16 does. {ADVICE}")
            chunks.append(chunk)
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. {ADVICE}") from None
    finally:
        text.detach()
    return "".join(chunks)


def is_blank(text: str) -> bool:
    """Whether it has only spaces, control characters and marks of no width."""
    return not regex.search(r"[^\s\p{Cc}\p{Cf}]", text)
