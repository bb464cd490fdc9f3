"""Between text and token ids, so that a user's text stays text and pieces of a text spell the whole."""

import copy
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken

# A control token in a user's text is written as this and its bytes in hex. So is this itself, should a text hold it.
_ESCAPE = "Xescaped5c1e9d0b"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+)x")
_ANCHORS = ("\n", "0", "§")  # what a piece is tokenized after, where the start of a text would gain a space


def added_tokens(tokenizer: Any) -> Mapping[int, AddedToken] | None:
    """None for `MistralCommonBackend`, which has neither these nor a Jinja template."""
    with suppress(AttributeError, NotImplementedError):
        if isinstance(added := tokenizer.added_tokens_decoder, Mapping):
            return added
    return None


def decode_runs(tokenizer: Any, ids: Sequence[int], special_ids: Container[int]) -> str:
    """For `MistralCommonBackend`, which gives SentencePiece's raw pieces when told to keep special tokens."""
    runs = ((special, list(run)) for special, run in groupby(ids, special_ids.__contains__))
    return "".join(
        "".join(tokenizer.convert_ids_to_tokens(run))
        if special
        else tokenizer.decode(run, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for special, run in runs
    )


class Tokenizing:
    def __init__(self, tokenizer: Any, markup: str) -> None:
        """An added token that occurs in `markup` is a control token, even if it is not flagged as special."""
        self.tokenizer, added, ids = tokenizer, added_tokens(tokenizer), tokenizer.all_special_ids
        self._by_runs = added is None
        if added is None:
            names = tokenizer.convert_ids_to_tokens(ids)
            added = {i: AddedToken(name, special=True) for i, name in zip(ids, names, strict=True)}
        self.special_ids = frozenset({i for i, token in added.items() if token.special} | {*ids})
        written = {i for i, token in added.items() if token.content.strip() and token.content in markup}
        marked = {i: token for i, token in added.items() if i in self.special_ids or i in written}
        self.control_ids = {token.content: i for i, token in marked.items()}
        self._controls = {token.content: token for token in marked.values()}
        choices = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._control, self._unsafe = re.compile(f"({choices})"), re.compile(f"{choices}|{_ESCAPE}")
        alone = self._ids("a")
        self._anchors = () if self._ids("\na")[-len(alone) :] == alone else _ANCHORS
        name, number = next(iter(self.control_ids.items()), ("", None))
        joined = self._ids(f"{name}a")
        self._reads_controls = number is None or number in joined
        self._restarts = not self._reads_controls or joined[1:] == alone
        """Whether the text after a control token is tokenized as the start of a text is."""

    def escape(self, text: str, allowed: bool | Sequence[str] = False) -> str:
        """A user's text, marked so that `encode` keeps the control tokens in it as text."""
        passed = self._controls if allowed is True else allowed or ()
        return self._unsafe.sub(lambda m: m[0] if m[0] in passed else f"{_ESCAPE}{m[0].encode().hex()}x", text)

    def encode(self, text: str, first: bool = False, after: str = "") -> list[int]:
        """The ids of template text and escaped text, with nothing added.

        Unless it is `first` in the prompt, it goes on from other text: from `after`, where that is known.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}"
            ) from None
        for anchor in () if first else filter(None, (after, *self._anchors)):
            head, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        if self._by_runs:
            return decode_runs(self.tokenizer, ids, self.special_ids)
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def pieces(self, text: str) -> list[str]:
        """Text and control tokens by turns, with text at both ends."""
        return self._control.split(text)

    def last_control(self, text: str) -> tuple[int, str]:
        """Where the last control token of a text ends, and that token. What follows one is tokenized on its own."""
        for size in (256, len(text)):
            if len(pieces := self.pieces(text[-size:])) > 1:
                return len(text) - len(pieces[-1]), pieces[-2]
        return 0, ""

    def _encode(self, text: str) -> list[int]:
        if self._reads_controls and _ESCAPE not in text:
            return self._ids(text)
        pieces, ids = self.pieces(text), []
        controls = [None, *(self._controls[piece] for piece in pieces[1::2]), None]
        for piece, before, after in zip(pieces[::2], controls, controls[1:], strict=False):
            piece = piece.lstrip() if before and before.rstrip else piece
            piece = piece.rstrip() if after and after.lstrip else piece
            piece = _ESCAPED.sub(lambda m: bytes.fromhex(m[1]).decode(), piece)
            anchor = self._anchors[0] if before and self._anchors and not self._restarts else ""
            ids += self._ids(anchor + piece, self._plain)[len(self._ids(anchor)) :]
            ids += [self.control_ids[after.content]] if after else []
        return ids

    def _ids(self, text: str, tokenizer: Any = None) -> list[int]:
        tokenizer = self.tokenizer if tokenizer is None else tokenizer
        return tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []

    @cached_property
    def _plain(self) -> Any:
        """A tokenizer that knows no control token. It is a copy, since switching modes is not safe under threads."""
        if not self._reads_controls and all(token.special for token in self._controls.values()):
            return self.tokenizer
        plain = copy.deepcopy(self.tokenizer)
        unflagged = [t for t in self._controls.values() if not t.special]
        plain.add_tokens([AddedToken(t.content, special=True, normalized=t.normalized) for t in unflagged], True)
        plain.split_special_tokens = True
        plain.encode("")  # settles the backend's mode before threads share it
        return plain
