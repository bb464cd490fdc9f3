"""Expected attention from stored query statistics."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kvpress_like.compat.helpers import overridden
from kvpress_like.layer import Layer
from kvpress_like.press import Needs
from kvpress_like.support.checks import check_int, check_type

from ..scorers.expected import ExpectedAttentionPress, in_future
from .artefact import Artefact
from .base import WEIGHTS, Learned, PathLike, shape_of
from .downloads import from_hub
from .shape import Shape


@dataclass
class ExpectedAttentionStatsPress(Learned, ExpectedAttentionPress):
    """ExpectedAttentionPress with the queries' mean and covariance measured beforehand. arXiv 2510.00636.

    `sample_seq_len`, `num_samples` and `dataset_name` choose among the published statistics. `stats_folder` is
    kvpress's name for `path`.
    """

    sample_seq_len: int = 1000
    num_samples: int = 100
    dataset_name: str = "kmfoda/booksum"
    stats_folder: PathLike | None = None
    path: PathLike | None = None
    mu: Any = field(default=None, init=False, repr=False, compare=False)
    """[L, H·G, d], before RoPE."""
    cov: Any = field(default=None, init=False, repr=False, compare=False)
    """[L, H·G, d, d]."""

    own_needs = Needs.LAYERS
    holder = "mu"
    _amplitude = 1.0

    def validate(self) -> None:
        super().validate()
        check_int("sample_seq_len", self.sample_seq_len, 1)
        check_int("num_samples", self.num_samples, 1)
        check_type("dataset_name", self.dataset_name, str, "the name of a dataset")
        if self.path is not None and self.stats_folder is not None:
            raise ValueError("give path or stats_folder, not both")

    @property
    def kind(self) -> str:
        return "expected_attention_stats"

    @property
    def given_path(self) -> PathLike | None:
        return self.stats_folder if self.path is None else self.path

    def post_init_from_model(self, model: Any) -> None:
        super().post_init_from_model(model)
        self._amplitude = shape_of(model).amplitude

    def query_moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        def own(table: Tensor) -> Tensor:
            return table[layer.site.index].unflatten(0, (-1, layer.site.group))[layer.heads].to(layer.keys.device)

        return own(self.mu).float() * self._amplitude, own(self.cov).float() * self._amplitude**2

    def future_moments(self, layer: Layer) -> tuple[Tensor, Tensor | None]:
        if overridden(self, ExpectedAttentionStatsPress, "get_query_statistics", "apply_avg_rope"):
            return super().future_moments(layer)
        (mean, covariance), count = self.query_moments(layer), self.n_future_positions
        return in_future(layer, mean, count), in_future(layer, in_future(layer, covariance, count).mT, count)

    def get_query_statistics(self, module: nn.Module, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        mean, covariance = (
            table[module.layer_idx].to(hidden_states.device).expand(len(hidden_states), *table.shape[1:])
            for table in (self.mu, self.cov)
        )
        return self.apply_avg_rope(module, mean, covariance if self.use_covariance else None, hidden_states.shape[1])

    def origin(self, model_id: str) -> Hashable:
        parts = model_id, self.dataset_name, self.num_samples, self.sample_seq_len, self.n_sink
        return "alessiodevoto/exp_att_stats_" + "_".join(map(str, parts)).replace("/", "_")

    def download(self, model_id: str, shape: Shape) -> Path:
        return from_hub(str(self.origin(model_id)), WEIGHTS)

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        sizes = shape.n_layers, shape.n_heads * shape.group, shape.key_size
        mean, covariance = artefact.tensor("query_mean", *sizes), artefact.tensor("query_cov", *sizes, shape.key_size)
        return {"mu": mean.to(shape.device()), "cov": covariance.to(shape.device())}
