"""Q-Filters: one direction for each head, along which its queries lie."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from kvpress_like.layer import Layer
from kvpress_like.press import ScorerPress

from .artefact import Artefact, short_name
from .base import WEIGHTS, Learned, PathLike
from .downloads import from_hub
from .shape import Shape


@dataclass
class QFilterPress(Learned, ScorerPress):
    """Keeps the keys that point along the main direction of the head's queries. arXiv 2503.02812.

    `path` names the calibration file or published artefact: see docs/presses.md#learned-presses.
    """

    path: PathLike | None = None
    q_filters: Any = field(default=None, init=False, repr=False, compare=False)
    """[L, H, d]. Each points against the queries."""

    holder = "q_filters"

    @property
    def kind(self) -> str:
        return "qfilter"

    def score_layer(self, layer: Layer) -> Tensor:
        filters = self.q_filters[layer.site.index, layer.heads].to(layer.keys.device)
        return -(layer.keys.float() @ filters.float()[..., None])[..., 0]

    def download(self, model_id: str, shape: Shape) -> Path:
        name = short_name(model_id)
        name = name if "Meta-Llama-3.1-405B" in name else name.replace("Meta-Llama", "Llama")
        return from_hub(f"nthngdy/{name}_qfilt", WEIGHTS)

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        filters = artefact.tensor("q_filters", shape.n_layers, shape.n_heads, shape.key_size)
        return {"q_filters": filters.to(shape.device(), shape.dtype)}
