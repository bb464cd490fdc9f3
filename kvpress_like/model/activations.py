"""About how much memory a forward call takes beside the weights and the cache."""

from .runner import Runner
from .tuning import SLICE

N_STATES = 9  # tensors of the hidden states' size that are alive at once in a layer
N_SAVED = 10, 4  # and those that a layer keeps for a backward pass: of that size, and of its MLP's


def compute_size(runner: Runner) -> int:
    """The bytes of a number that the model computes with."""
    return 4 if runner.widen is not None else max((spec.dtype.itemsize for spec in runner.specs), default=4)


def activation_bytes(runner: Runner, n_tokens: int) -> int:
    hidden, inner = _widths(runner)
    sliced = min(n_tokens, SLICE[runner.device.type == "cpu"])
    return compute_size(runner) * (n_tokens * N_STATES * hidden + sliced * 3 * inner)


def gradient_bytes(runner: Runner, n_tokens: int) -> int:
    """Of a call that a backward pass follows."""
    token = sum(count * width for count, width in zip(N_SAVED, _widths(runner), strict=True))
    return compute_size(runner) * n_tokens * len(runner.specs) * token


def _widths(runner: Runner) -> tuple[int, int]:
    hidden = max([runner.config.hidden_size, *(s.n_heads * s.group * s.key_size for s in runner.info.specs)])
    inner = getattr(runner.config, "intermediate_size", None)
    return hidden, inner if isinstance(inner, int) else 4 * runner.config.hidden_size
