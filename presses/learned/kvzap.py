"""KVzap: a small network for each layer predicts KVzip+'s scores from the hidden state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress

from .artefact import Artefact, short_name
from .base import WEIGHTS, Learned, PathLike
from .downloads import from_hub
from .shape import Shape
from .surrogate import check_depth, entry_scores, restore, with_scores


def predictor(input_dim: int, output_dim: int, hidden_dim: int | None) -> nn.Module:
    """One layer's network: linear without a `hidden_dim`."""
    if hidden_dim is None:
        return nn.Linear(input_dim, output_dim)
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim))


class KVzapConfig(PreTrainedConfig):
    """The shape of a KVzapModel."""

    model_type = "kvzap"
    has_no_defaults_at_init = True

    def __init__(
        self, *, input_dim: int, output_dim: int, n_modules: int, hidden_dim: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim, self.output_dim, self.n_modules, self.hidden_dim = input_dim, output_dim, n_modules, hidden_dim


class KVzapModel(PreTrainedModel):
    """The networks of all layers, in the form that NVIDIA publishes."""

    config_class = KVzapConfig

    def __init__(self, config: KVzapConfig) -> None:
        super().__init__(config)
        sizes = config.input_dim, config.output_dim, config.hidden_dim
        self.layers = nn.ModuleList(predictor(*sizes) for _ in range(config.n_modules))
        self.post_init()

    def forward(self, x: Tensor) -> Tensor:
        """Hidden states [T, L, D] give log-scores [T, L, H]."""
        return torch.stack([network(x[:, i]) for i, network in enumerate(self.layers)], 1)


@dataclass
class KVzapPress(Learned, ScorerPress):
    """Keeps the tokens with the highest predicted log KVzip+ score; often used inside DMSPress. arXiv 2601.07891.

    `model_type` is the predictor: "mlp" or "linear". `path` names the calibration file or published artefact: see
    docs/presses.md#learned-presses.
    """

    model_type: str = "mlp"
    path: PathLike | None = None
    kvzap_model: Any = field(default=None, init=False, repr=False, compare=False)

    own_needs = Needs.LAYERS | Needs.QUERIES
    entry_bytes = 4
    holder = "kvzap_model"

    def validate(self) -> None:
        super().validate()
        if self.model_type not in ("linear", "mlp"):
            raise ValueError(f"model_type must be 'linear' or 'mlp', not {self.model_type!r}")

    @property
    def kind(self) -> str:
        return f"kvzap_{self.model_type}"

    def noted(self, layer: Layer) -> Layer:
        return with_scores(layer, self.kvzap_model.layers[layer.site.index], self.kind)

    def score_layer(self, layer: Layer) -> Tensor:
        return entry_scores(layer, self.kvzap_model.layers[layer.site.index], self.kind)

    def download(self, model_id: str, shape: Shape) -> Path:
        return from_hub(f"nvidia/KVzap-{self.model_type}-{short_name(model_id)}", WEIGHTS)

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        check_depth(artefact, shape)
        found = "linear" if "layers.0.weight" in artefact.tensors else "mlp"
        if found != self.model_type:
            raise ValueError(f"it holds the networks of model_type={found!r}, not {self.model_type!r}")
        width = None if found == "linear" else len(artefact.tensor("layers.0.0.bias", None))
        sizes: dict[str, Any] = {"input_dim": shape.hidden_size, "output_dim": shape.n_heads, "hidden_dim": width}
        with torch.device("meta"):
            model = KVzapModel(KVzapConfig(**sizes, n_modules=shape.n_layers))
        for i, network in enumerate(model.layers):
            restore(network, artefact, shape, i)
        return {"kvzap_model": model.eval()}
