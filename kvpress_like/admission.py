"""Deciding whether a model can run in the ragged batch. One that cannot takes the Transformers `Cache` path."""

import torch

from .attention.causal import attend_causally
from .decoding.ragged import twin_forward
from .decoding.tails import Span, Tails
from .model.runner import Runner
from .model.shadow import Call, shadow_of

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
N_CONTEXT, N_OWN = 4, 3


def obstacle(runner: Runner) -> str | None:
    """Why the model cannot run in the ragged batch, or None if it can."""
    if others := set(getattr(runner.config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        return f"it has {' and '.join(sorted(others))} layers"
    if not runner.specs:
        return "its attention does not go through Transformers' AttentionInterface"
    if len(runner.order) < len(runner.specs):
        return "its layers call attention more than once"
    if getattr(runner.config, "attn_temperature_tuning", False):
        return "its attention reads the cache's length"
    vocab = runner.config.vocab_size
    ids = [(vocab // 3 + 7 * i) % vocab for i in range(N_CONTEXT + N_OWN)]
    with torch.no_grad():
        theirs = shadow_of(runner.model, None)(input_ids=torch.tensor([ids], device=runner.device), use_cache=True)
        expected = theirs.logits[0, N_CONTEXT:].float().repeat(2, 1)
        try:
            found = _two_rows(runner, ids).float()
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"a trial step failed with {error!r}"
    finite = expected.isfinite()
    error = (found - expected).where(finite, 0).norm(dim=-1) / expected.where(finite, 0).norm(dim=-1).clamp(min=1e-9)
    # In half precision a router's near tie can move single tokens a long way.
    wrong = error.max() > 1e-3 if runner.specs[0].dtype.itemsize >= 4 else error.median() > 0.1
    return "a trial step gave other logits than the model's own" if wrong or error.isnan().any() else None


def _two_rows(runner: Runner, ids: list[int]) -> torch.Tensor:
    """Two rows side by side on one context: any state outside attention would leak from the first to the second."""
    layers = runner.empty()

    def attend(index: int, call: Call) -> torch.Tensor:
        queries, keys, values = call.tensors()
        layers[index] = layers[index].extended(keys, values, 0)
        return attend_causally(queries, layers[index], runner.form(index, call))

    runner.read(ids[:N_CONTEXT], 0, 0, attend)
    tails = Tails(runner.specs)
    tails.reserve({0: N_OWN, 1: N_OWN})
    spans = [Span(layers, *tails.places[row], 0, ids[N_CONTEXT:], N_CONTEXT, N_OWN) for row in (0, 1)]
    return twin_forward(runner, spans)
