"""The base classes of all presses. What the engine calls is in `compress/method.py`, and kvpress's protocol here."""

from __future__ import annotations

import copy
import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .compat.adapter import as_compress, as_score, through_compress, through_score
from .compat.cache.scope import forward_hook, pressing
from .compress.method import Method, overridable
from .kv.needs import Needs as Needs
from .layer import Layer
from .ratio import n_kept
from .selection import best
from .support.checks import check_number, check_type
from .support.namesakes import Adapted, ours, watching


@dataclass
class BasePress(Method):
    """A compression method. It decides what stays; the engine stores it.

    Override `press_layer`, `press_context` or `press_step`, and declare which in `own_needs`. kvpress's `compress`
    and `forward_hook` can be overridden instead.
    """

    heads_agree = True

    def apply(self, layer: Layer) -> Layer:
        return through_compress(self, layer) if self.overrides("compress") else super().apply(layer)

    @overridable
    def compress(
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """kvpress's form of `press_layer`: keys and values [B, H, N, d] in, the survivors out."""
        return as_compress(ours(self), module, hidden_states, keys, values, attentions, kwargs)

    @overridable
    def forward_hook(self, module: nn.Module, input: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """Runs after each attention block inside `with press(model)`."""
        return forward_hook(ours(self), module, kwargs, output)

    @overridable
    def __call__(self, model: nn.Module, tokenizer: Any = None) -> AbstractContextManager[None]:
        """`with press(model):` compresses the cache of the model's own calls inside the block.

        Presses that replay the context need a tokenizer; the default is the one in the model's folder.
        """
        return pressing(ours(self), model, tokenizer)


@dataclass
class ScorerPress(BasePress):
    """Each head keeps its highest-scoring entries. Override `score_layer`, or kvpress's six-argument `score`."""

    compression_ratio: float = 0.0

    heads_agree = True
    score_reads_ratio: ClassVar[bool] = False
    """If not, one scoring serves every ratio of a sweep. It is also noticed if your own scorer reads the ratio."""

    def validate(self) -> None:
        check_ratio(self.compression_ratio)

    def score_layer(self, layer: Layer) -> Tensor:
        """[H, N]; higher is kept. The layer's heads are even and not empty."""
        raise NotImplementedError(f"{type(self).__name__} must define score_layer or score")

    def scores(self, layer: Layer) -> Tensor:
        """[H, N] in at least float32, finite except for −inf on padding. Wrappers call this."""
        own = functools.partial(self._padded_scores, layer)
        if self.score_reads_ratio or self.overrides("score"):
            return layer.memo.get(self.settings(), own)

        def scored() -> tuple[Tensor, bool, float]:
            with watching("compression_ratio") as reads:  # a user's scorer need not say that it reads it
                scores = own()
            return scores, bool(reads), self.compression_ratio

        scores, by_ratio, ratio = layer.memo.get(self.settings("compression_ratio"), scored)
        return layer.memo.get(self.settings(), own) if by_ratio and ratio != self.compression_ratio else scores

    def _padded_scores(self, layer: Layer) -> Tensor:
        if not layer.even:
            heads = [self._padded_scores(head)[0] for head in layer.split_heads()]
            return pad_sequence(heads, batch_first=True, padding_value=-torch.inf)
        if not layer.width:
            return torch.zeros_like(layer.positions, dtype=torch.float32)
        scores = through_score(self, layer) if self.overrides("score") else self.score_layer(layer)
        if scores.shape != layer.positions.shape:
            expected, found = tuple(layer.positions.shape), tuple(scores.shape)
            raise ValueError(f"{type(self).__name__} gave scores of shape {found} for heads and entries {expected}")
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return layer.pooled(scores.nan_to_num(nan=torch.finfo(scores.dtype).min))

    def press_layer(self, layer: Layer) -> Layer:
        if self.compression_ratio == 0:
            return layer
        return layer.keep(best(ours(self).scores(layer), n_kept(layer.length, self.compression_ratio)))

    @overridable
    def score(
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        """kvpress's form of `score_layer`: [B, H, N]."""
        return as_score(ours(self), module, hidden_states, keys, values, attentions, kwargs)


@dataclass
class WrapperPress(BasePress):
    """Spends the scores of an inner scorer in another way. Its ratio is the inner press's."""

    press: ScorerPress

    inner = Adapted[ScorerPress]("press")

    def validate(self) -> None:
        check_type(f"{type(self).__name__}'s press", self.press, ScorerPress, "a ScorerPress")

    @property
    def compression_ratio(self) -> float:
        return self.press.compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, ratio: float) -> None:
        self.press.compression_ratio = ratio

    @property
    def has_ratio(self) -> bool:
        return True

    def with_ratio(self, ratio: float) -> Self:
        press = copy.copy(self)
        press.press = self.inner.with_ratio(ratio)
        return press


def check_ratio(value: Any, name: str = "compression_ratio") -> None:
    check_number(f"{name} (the fraction removed)", value, 0, 1, "[)")
