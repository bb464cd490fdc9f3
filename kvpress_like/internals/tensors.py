"""PyTorch's private names for what a module's tensors consist of."""

from typing import Any

from torch import Tensor, nn


def plain_parts(tensor: Any) -> dict[str, Tensor]:
    """The ordinary tensors that hold a tensor's data, by their paths in it. A quantised one has several."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {"": tensor.detach() if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor).detach()}
    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    parts = ((name, plain_parts(one)) for name, one in inner.items() if isinstance(one, Tensor))
    return {f".{name}{path}": part for name, found in parts for path, part in found.items()}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Those of its own that a checkpoint holds."""
    return {n: one for n, one in module.named_buffers(recurse=False) if n not in module._non_persistent_buffers_set}
