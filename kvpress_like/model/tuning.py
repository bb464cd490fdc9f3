"""Changes to a shadow's modules that save memory or time and leave the results as they are."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..support.pausing import pause
from .attention import current_pass

# Tokens that an MLP or a norm takes at once, on a CPU and elsewhere. On a CPU, larger slices cost page faults.
SLICE = {True: 512, False: 8192}


def slice_long_inputs(shadow: nn.Module) -> None:
    """Run MLPs and norms on slices of a long input: their intermediates are most of a prefill's peak memory."""
    for module in shadow.modules():
        name, children = type(module).__name__, list(module.children())
        dense = all(not list(child.parameters()) or hasattr(child, "out_features") for child in children)
        if (name.endswith("MLP") and children and dense) or (name.endswith("RMSNorm") and not children):
            module.forward = in_slices(module.forward, skippable=bool(children))


def in_slices(forward: Callable[..., Any], skippable: bool) -> Callable[..., Any]:
    def sliced(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].dim() != 3:
            return forward(*args, **kwargs)
        x = args[0]
        if skippable and current_pass().finished:
            return forward(x[:, :1]).repeat(1, x.shape[1], 1)
        step = SLICE[x.is_cpu]
        if x.shape[1] <= step or x.requires_grad:
            return forward(x)
        output = None
        for first in range(0, x.shape[1], step):
            pause()
            part = forward(x[:, first : first + step])
            output = part.new_empty(*x.shape[:2], part.shape[2]) if output is None else output
            output[:, first : first + step] = part
        return output

    return sliced
