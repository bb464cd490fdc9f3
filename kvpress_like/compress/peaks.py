"""The most memory that making a context takes, beside the weights.

It is worked out from the shapes of the tensors. So it is known beforehand, and the same on every run, whatever else the
process does. docs/results.md sets it beside the measured growth of a process.
"""

from ..backends.reference.partial import BLOCK_ELEMENTS
from ..kv.config import CompressionConfig
from ..kv.needs import Needs
from ..model.activations import activation_bytes, compute_size
from ..model.runner import Runner
from .ceiling import Ceiling
from .pressing import n_queries


def peaks(
    runner: Runner, sized: CompressionConfig, n_tokens: int, n_new: int, chunk_size: int | None
) -> dict[str, int]:
    """For a context of `n_tokens`, of which the last `n_new` are read now. `sized` is from `ceiling.sized`."""
    chunk, n_kept = min(n_new, chunk_size or n_new), min(n_tokens, sized.final_budget(n_tokens) or n_tokens)
    n_seen = min(n_kept, n_tokens - chunk) + chunk  # by the last chunk, in each head
    kept = Ceiling(runner, sized).unpressed_bytes(n_kept, 0)
    layer = n_seen * max((s.n_heads * (s.key_size + s.value_size) for s in runner.specs), default=0)
    held = kept if sized.layerwise else Ceiling(runner, CompressionConfig()).unpressed_bytes(n_seen, 0)
    prefill = held + layer * compute_size(runner) + activation_bytes(runner, chunk)
    if sized.press is None or (n_kept == n_tokens and sized.method.has_ratio):
        return {"prefill_peak_bytes": prefill, "press_peak_bytes": 0}
    n_rows = n_seen if sized.needs & Needs.CONTEXT or (count := n_queries(sized.method)) is None else count
    logits = n_rows * n_seen * max((spec.n_heads * spec.group for spec in runner.specs), default=0)
    scoring = 4 * (layer + min(logits, BLOCK_ELEMENTS[runner.device.type == "cpu"]))
    working = scoring + sized.method.working_bytes(runner, chunk or n_seen, n_kept / max(1, n_tokens))
    beside = held + kept if sized.needs & Needs.CONTEXT else prefill
    return {"prefill_peak_bytes": prefill, "press_peak_bytes": beside + working}
