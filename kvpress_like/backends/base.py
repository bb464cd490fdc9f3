"""What every backend provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..kv.context import CompressedContext
from ..kv.entries import Entries
from ..model.attention import AttentionParams, MixerState
from ..model.runner import Runner
from .tails import Span

StepAttention = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""The attention of one decode call. It takes a layer's number, queries [H, G, T, d], and keys and values [H, T, d],
adds the keys and values to the sequences' tails, and gives [H, G, T, dv]. The layer is as `Runner.specs` has it."""


class UnavailableError(Exception):
    """Raised, with the reason, by a backend that cannot run a model."""


@dataclass(frozen=True)
class BackendStatus:
    """Which code runs the decode steps. `str()` gives it in one line."""

    name: str
    """`"reference"`, `"cpu"` or `"cuda"`."""
    stages: tuple[str, ...]
    """The parts of it that are in use, such as `"CUDA graphs"`."""
    fallbacks: Mapping[str, str]
    """For each faster way that is not in use, the reason."""

    def __str__(self) -> str:
        unused = (f"; without {what}: {why}" for what, why in self.fallbacks.items())
        return f"{self.name} ({', '.join(self.stages)}){''.join(unused)}"


class Backend(ABC):
    """Runs the decode calls of one model. Threads may share it."""

    name: str
    stages: tuple[str, ...]
    open_expanded: Callable[[], "Backend"]
    """Set by `choose_backend`. It makes the backend that `expanded` gives, on first use."""

    def __init__(self, runner: Runner, fallbacks: Mapping[str, str] | None = None) -> None:
        self.runner, self.fallbacks = runner, dict(fallbacks or {})
        if runner.info.unsupported_reason is not None:
            self.fallbacks["batched decoding"] = runner.info.unsupported_reason

    @abstractmethod
    def step(self, spans: Sequence[Span]) -> Tensor:
        """One model call over the spans' tokens, those on one context side by side. Gives the logits that they want."""

    def own_attention(self, queries: Tensor, entries: Entries, params: AttentionParams) -> Tensor | None:
        """The result of `attention.attend`, where this backend has a faster way to it than PyTorch's."""
        return None

    def expanded(self) -> "Backend":
        """The backend for contexts that hold each head's keys and values: this one, unless it holds latents."""
        return self.open_expanded() if self.runner.holds_latents else self

    def for_context(self, context: CompressedContext) -> "Backend":
        """The backend that decodes this context."""
        spec = next((spec for spec in self.runner.specs if spec.holds_latents), None)
        entries = None if spec is None else context.layers.first.get(spec.index)
        return self if spec is not None and entries is not None and spec.fits(entries) else self.expanded()

    def with_windows(self) -> "Backend":
        """The same, for a press that is also given the layers with a sliding window."""
        backend = copy.copy(self)
        backend.runner = self.runner.with_windows()
        return backend

    @property
    def status(self) -> BackendStatus:
        in_use = tuple(stage for stage in self.stages if stage not in self.fallbacks)
        return BackendStatus(self.name, in_use, dict(self.fallbacks))


def end_to_end(spans: Sequence[Span]) -> tuple[list[int], list[int], list[int]]:
    """The spans' token ids, their positions, and the places of those whose logits are wanted."""
    ids, positions, wanted = list[int](), list[int](), list[int]()
    for span in spans:
        ids += span.tokens
        positions += range(span.position, span.position + len(span.tokens))
        wanted += range(len(ids) - span.n_logits, len(ids))
    return ids, positions, wanted


def through_modules(runner: Runner, spans: Sequence[Span], attention: StepAttention) -> Tensor:
    """A step through Transformers' own modules, with this attention."""
    ids, positions, wanted = end_to_end(spans)
    return runner.logits(
        ids,
        positions,
        wanted if len(wanted) < len(ids) else None,
        [(len(span.tokens), span.rope_length) for span in spans],
        lambda layer, call: runner.step_attention(layer, call, attention),
        [MixerState(len(span.tokens), span.state, span.new_state) for span in spans],
    )
