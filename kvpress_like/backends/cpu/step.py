"""A decode call on a CPU: the whole step in one kernel, or its products and attention under Transformers' modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kv.entries import Entries
from ...model.attention import AttentionParams
from ...model.layers.probe import MODEL_ERRORS
from ...model.parity import relative_errors
from ...model.runner import Runner
from ...model.shadow import foreign_code
from ...support.errors import attempt
from ..base import Backend, through_modules
from ..reference.causal import attend_causally
from ..sources import Sources
from ..tails import Span, Tails
from . import llama
from .attention import CpuAttention, attend_in_panels, suits_panels
from .jobs import FEW_TOKENS
from .linear import STEPPING, runs_on_amx, tune_linears
from .native import Kernels
from .widening import widen

WIDE, WHOLE = "float32 arithmetic", "the whole step in one call"
TOLERANCE = {4: 1e-3, 2: 2e-2}  # by the bytes of an entry, whose rounding may fall either way


class CpuBackend(Backend):
    name, stages = "cpu", ("native products and attention", WIDE, WHOLE)

    def __init__(self, runner: Runner, kernels: Kernels) -> None:
        super().__init__(runner)
        self.kernels = kernels
        # Once glibc has freed a large block, it keeps twice as much for reuse. Otherwise it gives a layer's
        # intermediates back to the system, and the next layer pays a page fault for each 4 kB of its own.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        tune = partial(tune_linears, kernels=kernels)
        if runner.batched:
            self.sources = Sources(runner.specs, runner.device)
        if kernels.dtype == torch.float32:
            runner.retune(tune)
        elif why := self._widened(tune):
            runner.retune(tune)
            self.fallbacks[WIDE] = why
        if (why := llama.unsupported_reason(runner) or self.fallbacks.get(WIDE)) is None:
            self.whole = llama.LlamaStep(runner, kernels)
            found, expected = self._check_logits(self.whole), self._check_logits(self._through_modules)
            if relative_errors(found, expected).max() > TOLERANCE[kernels.dtype.itemsize]:
                why = "its logits differ from the model's"
        if why:
            self.fallbacks[WHOLE] = why

    def step(self, spans: Sequence[Span]) -> Tensor:
        attention = CpuAttention(self.kernels, self.sources, spans)
        whole = WHOLE not in self.fallbacks and len(attention.tokens) <= FEW_TOKENS
        # A weight can move between two chunks of a stream. The modules then read it afresh.
        return self.whole(attention) if whole and not self.whole.has_moved else self._through_modules(attention)

    def own_attention(self, queries: Tensor, entries: Entries, params: AttentionParams) -> Tensor | None:
        # A float32 model keeps PyTorch's, since near ties between entries turn on rounding.
        if self.runner.widen is None or not suits_panels(queries, entries, params):
            return None
        if runs_on_amx(self.kernels.dtype):  # PyTorch's attention uses the tiles, which have no float32
            return attend_causally(queries.bfloat16(), entries.to(queries.device, torch.bfloat16), params).float()
        return attend_in_panels(self.kernels, queries, entries, params.scaling)

    def _through_modules(self, attention: CpuAttention) -> Tensor:
        token = STEPPING.set(True)
        try:
            return through_modules(self.runner, attention.spans, attention)
        finally:
            STEPPING.reset(token)

    def _widened(self, tune: Any) -> str | None:
        """Make the model compute in float32, or say why it must keep its own dtype between the products."""
        runner = self.runner
        if not runner.batched:
            return "the model runs on a Transformers Cache"
        if any(type(weight) is not nn.Parameter or weight.is_meta for weight in runner.model.parameters()):
            return "its weights are quantised or offloaded"
        if foreign := foreign_code(runner.model):
            return f"{foreign}, which may count on the model's dtype"
        runner.retune(tune, widen)
        with attempt(*MODEL_ERRORS) as outcome:
            self._check_logits(self._through_modules)
        return outcome.failure

    @torch.inference_mode()
    def _check_logits(self, forward: Any) -> Tensor:
        tails, vocabulary = Tails(self.runner.specs), self.runner.config.vocab_size
        tails.reserve({0: 3})
        span = Span([self.runner.empty()], *tails.places[0], 0, [vocabulary // n for n in (2, 3, 5)], 7, 3)
        return forward(CpuAttention(self.kernels, self.sources, [span]))
