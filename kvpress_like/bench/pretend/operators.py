"""Counting what runs on a card, backward passes included. An operator is at least one launch."""

from typing import Any

import torch

from ...internals.pytorch import TorchDispatchMode
from .cards import CPU, Cards, fault, place, tensors_in

WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount", "isin"}
WAITING |= {"_linalg_check_errors", "cholesky_inverse", "_linalg_eigh", "_linalg_svd", "repeat_interleave"}
FLOAT_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "avg_pool2d", "convolution"}
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh", "_local_scalar_dense"}


class Operators(TorchDispatchMode):
    def __init__(self, cards: Cards) -> None:
        super().__init__()
        self.cards = cards

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cards, name, kwargs = self.cards, func.overloadpacket.__name__, kwargs or {}
        if cards.target.type != "cuda":
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and func.namespace == "aten":  # it hands over composite operators whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        inputs = tensors_in(*args, *kwargs.values())
        masked = name in ("index", "index_put", "index_put_") and any(
            i.dtype == torch.bool for i in tensors_in(args[1])
        )
        if (name in WAITING or masked) and any(place(one) != CPU for one in inputs):
            cards.wait()
        if name in FLOAT_ONLY and not inputs[0].is_floating_point():
            fault(f"CUDA has no {name} for {inputs[0].dtype}")
        if not func.is_view and name not in FREE:
            cards.operators[name] += 1
        return cards.tag(self.run(func, args, kwargs), inputs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten.histc.default:  # only CUDA's takes integers
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)
