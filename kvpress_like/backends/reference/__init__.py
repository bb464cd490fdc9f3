"""Plain PyTorch, for any device. The other backends are tested against it."""

from collections.abc import Sequence

from torch import Tensor

from ...kv.entries import Entries
from ...model.attention import AttentionParams, sdpa_suits
from ..base import Backend, through_modules
from ..tails import Span
from .causal import attend_causally
from .step import ReferenceAttention


class ReferenceBackend(Backend):
    name, stages = "reference", ("plain PyTorch",)

    def step(self, spans: Sequence[Span]) -> Tensor:
        return through_modules(self.runner, spans, ReferenceAttention(spans))

    def own_attention(self, queries: Tensor, entries: Entries, params: AttentionParams) -> Tensor | None:
        """On Apple's GPUs, in blocks: `sdpa` could hold all N × N logits there, and in float32 twice the bytes."""
        return attend_causally(queries, entries, params) if queries.is_mps and not sdpa_suits(queries) else None
