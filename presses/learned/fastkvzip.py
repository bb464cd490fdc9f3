"""Fast KVzip: a gate for each layer predicts KVzip's scores from the hidden state."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.support.checks import check_int, check_number

from ..reconstruction.kvzip import select_globally
from .artefact import Artefact, short_name
from .base import Learned, PathLike
from .downloads import from_hub
from .shape import Shape
from .surrogate import check_depth, restore, with_scores

SCORE = "fastkvzip"  # the mark that carries scores to the selection, and on to later chunks
LONG_CONTEXT = 32000  # from here on `window_size` protects the end, in place of `window_ratio`


class Gate(nn.Module):
    """A tiny attention in which a token competes with learned sinks for its own query."""

    def __init__(self, hidden_size: int, heads: int, group: int, width: int = 16, sinks: int = 16) -> None:
        super().__init__()
        self.q_proj = nn.Linear(hidden_size, heads * group * width)
        self.k_proj = nn.Linear(hidden_size, heads * width, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.k_base = nn.Parameter(torch.zeros(heads, 1, sinks, width))
        self.b = nn.Parameter(torch.zeros(heads, 1, group))

    def forward(self, hidden: Tensor) -> Tensor:
        """Hidden states [T, D] give scores [T, H] in (0, 1), in float32. As in kvpress, [B, T, D] give [B, H, T]."""
        if hidden.dim() == 3:
            return self._scores(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2]).mT
        return self._scores(hidden)

    def _scores(self, hidden: Tensor) -> Tensor:
        heads, _, _, width = self.k_base.shape
        queries = self.q_norm(self.q_proj(hidden).unflatten(1, (heads, -1, width))).float() * width**-0.5
        keys = self.k_norm(self.k_proj(hidden).unflatten(1, (heads, 1, width))).float()
        own = (queries * keys).sum(-1) + self.b[:, 0]
        sinks = torch.einsum("thge,hse->thgs", queries, self.k_base[:, 0].float())
        return (own - sinks.logsumexp(-1)).sigmoid().mean(-1)


class FastKVzipGate(Gate):
    """The gate under kvpress's name and arguments: `nhead` KV heads with `ngroup` query heads each."""

    def __init__(
        self,
        index: int,
        input_dim: int,
        nhead: int,
        ngroup: int,
        dtype: torch.dtype | None = None,
        output_dim: int = 16,
        sink: int = 16,
    ) -> None:
        super().__init__(input_dim, nhead, ngroup, output_dim, sink)
        self.index = index
        self.to(dtype=dtype)


@dataclass
class FastKVzipPress(Learned, BasePress):
    """KVzip's selection over all layers and heads, from predicted scores and so with no replay. arXiv 2601.17668.

    The first `n_sink` tokens rank highest, and so do the last: a fraction `window_ratio` of the context, or
    `window_size` tokens once it has 32,000. With `layerwise` every layer gets the same ratio. `path` names the
    calibration file or published artefact: see docs/presses.md#learned-presses.
    """

    compression_ratio: float = 0.0
    layerwise: bool = False
    n_sink: int = 4
    window_size: int = 4096
    window_ratio: float = 0.02
    path: PathLike | None = None
    gates: Any = field(default=None, init=False, repr=False, compare=False)

    own_needs = Needs.LAYERS | Needs.QUERIES | Needs.CONTEXT
    entry_bytes = 4
    heads_agree = True
    holder = "gates"
    published_form = "a .pt file of gates"

    def validate(self) -> None:
        super().validate()
        check_ratio(self.compression_ratio)
        check_int("n_sink", self.n_sink)
        check_int("window_size", self.window_size)
        check_number("window_ratio", self.window_ratio, 0, 1)

    @property
    def kind(self) -> str:
        return "fastkvzip"

    def press_layer(self, layer: Layer) -> Layer:
        return with_scores(layer, self.gates[layer.site.index], SCORE)

    def press_context(self, prefill: Prefill) -> Prefill:
        if self.compression_ratio == 0:
            return prefill
        length = len(prefill.token_ids)
        window = max(1, int(length * self.window_ratio)) if length < LONG_CONTEXT else self.window_size
        scores = {}
        for i in prefill.runner.pressed:
            layer = prefill.layer(i)
            protected = (layer.positions < self.n_sink) | (layer.positions >= length - window)
            scores[i] = layer.marks[SCORE].masked_fill(protected, 1).masked_fill(~layer.present, -torch.inf)
        masks = select_globally(prefill, scores, self.compression_ratio, self.layerwise)
        return prefill.with_layers({i: prefill.layer(i).keep(mask).pack() for i, mask in masks.items()})

    def download(self, model_id: str, shape: Shape) -> Path:
        return from_hub("Jang-Hyun/Fast-KVzip", f"{short_name(model_id).lower()}/q{shape.group}_dim16_sink16.pt")

    def read_published(self, path: Path) -> Artefact:
        try:
            with torch.serialization.safe_globals(_float_arrays()):
                states = torch.load(path, map_location="cpu", weights_only=True)["module"]
        except pickle.UnpicklingError:  # its message advises an unrestricted load
            raise ValueError("it is damaged, or holds more than tensors and float arrays") from None
        named = ((f"layers.{i}.{name}", one) for i, state in enumerate(states) for name, one in dict(state).items())
        return Artefact({name: torch.as_tensor(one).detach() for name, one in named})

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        check_depth(artefact, shape)
        *_, sinks, width = artefact.tensor("layers.0.k_base", shape.n_heads, 1, None, None).shape
        with torch.device("meta"):
            gates = [Gate(shape.hidden_size, shape.n_heads, shape.group, width, sinks) for _ in range(shape.n_layers)]
        for i, gate in enumerate(gates):
            restore(gate, artefact, shape, i)
        return {"gates": gates}


def _float_arrays() -> list[Any]:
    """What unpickling NumPy's float arrays and scalars calls, under the module names of NumPy 1 and 2."""
    builders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named = [(one, f"numpy.{core}.multiarray.{one.__name__}") for one in builders for core in ("core", "_core")]
    needed = [*named, np.ndarray, np.dtype, *(type(np.dtype(kind)) for kind in ("f2", "f4", "f8"))]
    # Leaving `safe_globals` withdraws what it was given, even if the user had allowed it before.
    allowed = torch.serialization.get_safe_globals()
    return [one for one in needed if one not in allowed]
