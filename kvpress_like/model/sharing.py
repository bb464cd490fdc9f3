"""Several short texts in one forward call. Each attends by its own callback, which sees only its own tokens."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..internals.pytorch import tree_map
from .attention import Call, MixerState, current_pass, running

SHORT_TOKENS = 256  # a longer text gains little from company
SHARED_TOKENS = 1024  # of one call
TOKEN_DIMS = {"hidden_states": -2, "position_embeddings": -2, "position_ids": -1, "cache_position": -1}

Attend = Callable[[int, Call], Tensor]
"""Takes a layer's place in `Runner.specs` and its call, and gives its output as [H, G, T, dv]."""


@dataclass(frozen=True, eq=False)
class TokenRun:
    """Tokens to read, from position id `first`."""

    tokens: Sequence[int] | Tensor
    first: int
    rope_length: int
    attend: Attend
    state: MixerState


offer_to_share: ContextVar[Callable[[Any, TokenRun], Tensor] | None] = ContextVar("kvpress_like_offer", default=None)
"""Takes a runner and a short text, and gives the text's final hidden states once others have been read with it."""


def attend_apart(texts: Sequence[TokenRun]) -> Attend:
    """For a call with these texts end to end."""
    ends = accumulate(len(text.tokens) for text in texts)
    spans = [(end - len(text.tokens), len(text.tokens)) for text, end in zip(texts, ends, strict=True)]

    def attend(index: int, call: Call) -> Tensor:
        shared, outputs, finished = current_pass(), [], []
        for text, span in zip(texts, spans, strict=True):
            with running(own := replace(shared, rope_lengths=[(span[1], text.rope_length)], states=[text.state])):
                outputs.append(text.attend(index, _part(call, *span)))
            finished.append(own.finished)
        shared.finished = all(finished)
        return torch.cat(outputs, 2)

    return attend if len(texts) > 1 else texts[0].attend


def _part(call: Call, first: int, length: int) -> Call:
    """Copies, so that no context holds on to the keys of another."""

    def cut(tensors: Any, dim: int = -2) -> Any:
        return tree_map(lambda one: one if one is None else one.narrow(dim, first, length).clone(), tensors)

    def keywords(given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: cut(one, TOKEN_DIMS[name]) if name in TOKEN_DIMS else one for name, one in given.items()}

    query, key, value, latents = cut((call.query, call.key, call.value, call.latents))
    return Call(call.module, query, key, value, None, keywords(call.kwargs), keywords(call.block_kwargs), None, latents)
