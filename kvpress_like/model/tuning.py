"""Changes to a shadow's modules that save memory or time and leave the results as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .shadow import current_pass

SLICE = {True: 1024, False: 8192}  # tokens that an MLP or a norm takes at once, on a CPU and elsewhere
FEW_ROWS = 96  # above this, the BLAS behind `F.linear` is the fastest
TUNED_BYTES = 2**26  # a smaller model sits in the processor's cache, where the path hardly matters
PACKED_BYTES = 2**31  # packed weights are a second copy, so only models up to this size get them


def slice_long_inputs(shadow: nn.Module) -> None:
    """Run MLPs and norms on slices of a long input: their intermediates are most of a prefill's peak memory."""
    for module in shadow.modules():
        name, children = type(module).__name__, list(module.children())
        dense = all(not list(child.parameters()) or hasattr(child, "out_features") for child in children)
        if (name.endswith("MLP") and children and dense) or (name.endswith("RMSNorm") and not children):
            module.forward = _sliced(module.forward, skippable=bool(children))


def _sliced(forward: Callable[..., Any], skippable: bool) -> Callable[..., Any]:
    def sliced(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].dim() != 3:
            return forward(*args, **kwargs)
        x = args[0]
        if skippable and current_pass().finished:
            return forward(x[:, :1]).expand(-1, x.shape[1], -1)
        step = SLICE[x.is_cpu]
        if x.shape[1] <= step or x.requires_grad:
            return forward(x)
        output = None
        for first in range(0, x.shape[1], step):
            part = forward(x[:, first : first + step])
            output = part.new_empty(*x.shape[:2], part.shape[2]) if output is None else output
            output[:, first : first + step] = part
        return output

    return sliced


def tune_cpu_linears(shadow: nn.Module) -> None:
    """Give float32 linear layers the fastest product for a decode step's few rows."""
    linears = [
        module
        for module in shadow.modules()
        if type(module) is nn.Linear and "forward" not in vars(module) and type(module.weight) is nn.Parameter
        if module.weight.is_cpu and module.weight.dtype == torch.float32
    ]
    size = sum(module.weight.nbytes for module in linears)
    if size >= TUNED_BYTES and torch.backends.mkldnn.is_available():
        for module in linears:
            vars(module)["forward"] = _FewRows(module.weight, module.bias, pack=size <= PACKED_BYTES)


class _FewRows:
    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self.weight, self.bias, self.pack = weight, bias, pack
        self.packed: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // x.shape[-1]
        if rows > FEW_ROWS or not torch.is_inference_mode_enabled():  # only decoding runs in inference mode
            return nn.functional.linear(x, self.weight, self.bias)
        if self.pack and self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), 16)
        if self.packed is None and 1 < rows <= 16:
            output = (self.weight @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
            return output if self.bias is None else output + self.bias
        weight = self.weight if self.packed is None else self.packed
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, self.bias, "none", [], "")
