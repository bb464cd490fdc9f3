"""Cutting the cache back to a target every so many steps."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from kvpress_like.compress.method import Step
from kvpress_like.compress.pressing import n_queries
from kvpress_like.layer import Layer, Tokens
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.ratio import n_kept, ratio_for
from kvpress_like.support.checks import check_int
from kvpress_like.support.namesakes import at_ratio, ours

from ..nesting import check_inner, survivors


@dataclass
class DecodingPress(BasePress):
    """Every `compression_interval` steps of an answer, cuts the cache to `target_size` entries per head on average.

    A step is one model call, so the question is one step. The prefill is left alone.

    If `base_press` reads queries, it is given those of up to `hidden_states_buffer_size` earlier steps.
    """

    base_press: BasePress
    compression_interval: int = 512
    target_size: int = 2048
    hidden_states_buffer_size: int = 256

    heads_agree = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if ratio := getattr(self.base_press, "compression_ratio", 0):
            warnings.warn(f"{type(self).__name__} ignores its base press's compression_ratio ({ratio})", stacklevel=3)

    def validate(self) -> None:
        base = ours(self.base_press)
        check_inner(self, base, Needs.CONTEXT | Needs.STEPS | Needs.NEW_POSITIONS)
        if not base.has_ratio or not base.chunkable:
            reason = "it needs a whole prefill" if base.has_ratio else "it has no ratio to set"
            raise ValueError(f"{type(self).__name__} cannot hold {type(base).__name__}: {reason}")
        check_int("compression_interval", self.compression_interval, 1)
        check_int("target_size", self.target_size, 1)
        check_int("hidden_states_buffer_size", self.hidden_states_buffer_size)

    @property
    def needs(self) -> Needs:
        return Needs.STEPS | super().needs & Needs.HOOK

    @property
    def chunkable(self) -> bool:
        return True

    def reset(self) -> None:
        """There is nothing to clear: each answer has counters and a buffer of its own."""

    def target(self, layer: Layer | Step) -> int:
        """The mean entries a head that are to stay."""
        return self.target_size

    def is_due(self, layer: Layer | Step, steps: int) -> bool:
        return steps >= self.compression_interval or len(layer.tokens) >= self.target(layer)

    def wakes(self, step: Step, state: dict[str, Any]) -> bool:
        return self.is_due(step, state.get("steps", 0) + step.n_calls)

    def apply(self, layer: Layer) -> Layer:
        return layer

    def press_layer(self, layer: Layer) -> Layer:
        return survivors(at_ratio(self.base_press, ratio_for(layer.length, self.target(layer))), layer)

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        steps = state["steps"] = state.get("steps", 0) + (len(layer.calls) or 1)
        n_prompt = state.setdefault("n_prompt", layer.n_seen - sum(layer.calls[1:]))
        *earlier, latest = layer.tokens_by_call()
        buffer: list[Tokens] = [*state.get("buffer", ()), *earlier] if n_queries(self) != 0 else []
        del buffer[: max(0, len(buffer) - self.hidden_states_buffer_size)]
        if not self.is_due(replace(layer, new=latest), steps):
            state["buffer"] = [*buffer, Tokens.join([latest])]  # a copy, since a view would hold the whole batch's
            return layer
        state.update(steps=0, buffer=[])
        if layer.length <= self.target(layer):
            return layer
        shown = replace(layer, new=Tokens.join([*buffer, latest]), n_prompt=n_prompt, calls=())
        return replace(self.evict(shown, steps), new=layer.new, calls=layer.calls)

    def evict(self, layer: Layer, steps: int) -> Layer:
        """Press a layer that is over its target. Its tokens are the buffer's."""
        return super().apply(layer)


@dataclass
class CompressionRatioDecodingPress(DecodingPress):
    """DecodingPress with a target that grows: a fixed share of all the tokens read so far.

    `target_compression_ratio` is the fraction of those tokens to remove.
    """

    target_size: int = field(default=1, init=False, repr=False)
    target_compression_ratio: float = 0.5

    def validate(self) -> None:
        super().validate()
        check_ratio(self.target_compression_ratio, "target_compression_ratio")

    def target(self, layer: Layer | Step) -> int:
        return n_kept(layer.n_seen, self.target_compression_ratio)
