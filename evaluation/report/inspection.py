"""One page on what a compressed context holds: which tokens, in which heads, for how many bytes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rich.filesize import decimal

from kvpress_like.inputs.tokens import Tokenizing
from kvpress_like.kv.codes import Codes
from kvpress_like.kv.context import CompressedContext
from kvpress_like.kv.state import state_bytes
from kvpress_like.support.files import check_destination, check_replaceable

from ..store import write_atomically
from .page import template

_LONGEST_CHARACTER = 4  # in tokens


def check_output(path: Path) -> None:
    check_destination(path)
    check_replaceable(path, "a page of inspect", lambda old: b"\n<title>Inside a context: " in old.read_bytes())


def _pieces(tokens: Tokenizing, ids: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Each token's text, with its range. The tokens of one character come together."""
    before = start = 0
    for end in range(1, len(ids) + 1):
        text = tokens.decode(ids[before:end])  # After the piece before it, a word keeps its leading space.
        if not text.endswith("\ufffd") or end - start >= 2 * _LONGEST_CHARACTER or end == len(ids):
            yield text[len(tokens.decode(ids[before:start])) :], start, end
            before, start = start, end


def _bytes(context: CompressedContext) -> Counter[str]:
    """They add up to `context.nbytes`."""
    parts: Counter[str] = Counter()
    for entries in (part for number in context.layers for part in context.layers.parts(number)):
        for name, side in (("Keys", entries.keys), ("Values", entries.values)):
            parts[name] += (data := side.data if isinstance(side, Codes) else side).nbytes
            parts["Scales, means and exact first entries"] += side.nbytes - data.nbytes
        for name, part in (("Positions", entries.positions), ("Biases", entries.bias)):
            parts[name] += 0 if part is None else part.nbytes
        parts["The codec's tensors"] += getattr(entries, "code_bytes", 0)
        parts["The press's marks"] += sum(mark.nbytes for mark in entries.marks.values())
    return parts + Counter({"Recurrent state": state_bytes(context.state)})


def write_inspection(
    context: CompressedContext,
    tokenizer: Any,
    name: str,
    output: Path,
    question: str | None = None,
    recalled: Sequence[range] = (),
) -> None:
    counts, layers = torch.zeros(context.n_tokens, dtype=torch.long), []
    for number, entries in context.layers.items():
        for positions in context.kept_positions(number):  # A press may add entries after the last token.
            counts[positions[positions < context.n_tokens]] += 1
        layers.append({"number": number, "lengths": entries.lengths, "nbytes": entries.nbytes})
    kept = counts.tolist()
    pieces = _pieces(Tokenizing(tokenizer, ""), context.token_ids)
    page = template("inspection.html.j2").render(
        name=name,
        question=question,
        recalled={at for span in recalled for at in span},
        context=context,
        press=context.config and context.config.description,
        sizes=context.compression,
        tokens=[(text, start, fmean(kept[start:end])) for text, start, end in pieces],
        n_heads=sum(len(entries.lengths) for entries in context.layers.values()),
        layers=layers,
        longest=max((entries.width for entries in context.layers.values()), default=0),
        parts=_bytes(context),
        decimal=decimal,
    )
    check_output(output)
    write_atomically(output, page)
