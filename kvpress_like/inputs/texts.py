"""Noting which tokens a user's text has become."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..kv.texts import Text
from .tokens import Tokenizing

SEAM = 8  # tokens, after which the next ones are decoded as they are in the whole


def noted(
    tokens: Tokenizing, texts: Sequence[Text], before: Sequence[int], ids: Sequence[int], text: str
) -> list[Text]:
    """The `texts` among the tokens `before`, and then `text`, whose start has become `ids`. Plain texts run on."""
    new = Text(len(before), len(before) + len(ids), getattr(text, "documents", ()))
    if not ids:
        return [*texts]
    if not texts or (last := texts[-1]).stop != new.start or last.documents or new.documents:
        return [*texts, _aligned(new, tokens.decode(ids), text)]
    seam, whole = before[max(last.start, last.stop - SEAM) :], Text(last.start, new.stop)
    if last.written is not None or not (tokens.decode(seam) + text).startswith(tokens.decode([*seam, *ids])):
        whole = _aligned(whole, tokens.decode([*before[last.start :], *ids]), as_written(tokens, last, before) + text)
    return [*texts[:-1], whole]


def as_written(tokens: Tokenizing, text: Text, ids: Sequence[int]) -> str:
    return tokens.decode(ids[text.start : text.stop]) if text.written is None else text.written


def _aligned(text: Text, spelled: str, written: str) -> Text:
    """Word for word, since normalising changes the letters and the spaces but leaves the words apart."""
    if written.startswith(spelled):
        return text
    shifts, end = [(0, 0)], 0
    for ours, theirs in zip(re.finditer(r"\S+", spelled), re.finditer(r"(\S+)\s*", written), strict=False):
        for pair in zip(ours.span(), theirs.span(1), strict=True):
            shifts += [pair] if pair[1] - pair[0] != shifts[-1][1] - shifts[-1][0] else []
        end = theirs.end()
    return replace(text, written=written[:end], shifts=shifts[1:])
