"""DuoAttention: retrieval heads keep everything, and streaming heads only the two ends."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvpress_like.layer import Layer
from kvpress_like.support.checks import check_int, check_number

from ..measured import MeasuredPress
from .artefact import Artefact, short_name
from .base import Learned, PathLike, shape_of
from .downloads import Unavailable, from_url
from .head_scores import from_booksum
from .shape import Shape

PATTERNS = "https://raw.githubusercontent.com/mit-han-lab/duo-attention/refs/heads/main/attn_patterns"
TABLE = "full_attention_heads.tsv"
RUN = "lr=0.02-reg=0.05-ctx=1000_{}-multi_passkey10"
PUBLISHED = {
    "Meta-Llama-3.1-8B-Instruct": RUN.format(128000),
    "Llama-2-7B-32K-Instruct": RUN.format(32000),
    "Llama-3-8B-Instruct-Gradient-1048k": RUN.format(32000),
    "Llama-3-8B-Instruct-Gradient-4194k": RUN.format(32000),
    "Mistral-7B-Instruct-v0.2": RUN.format(32000),
    "Mistral-7B-Instruct-v0.3": RUN.format(32000),
}
RENAMED = {"Llama-3.1-8B-Instruct": "Meta-Llama-3.1-8B-Instruct"}


@dataclass
class DuoAttentionPress(Learned, MeasuredPress):
    """The lowest-scoring heads of the model keep just their first and their newest tokens. arXiv 2410.10819.

    With `on_the_fly_scoring` the heads are scored by how far back their mean query looks: from BookSum on first use,
    unless `calibrate` has done so from another text.

    `head_compression_ratio` is the fraction of the heads that are cut. `path` names the calibration file or published
    artefact: see docs/presses.md#learned-presses.
    """

    head_compression_ratio: float = 0.0
    on_the_fly_scoring: bool = False
    path: PathLike | None = None
    head_scores: Any = field(default=None, init=False, repr=False, compare=False)
    """[L, H], higher for retrieval heads."""
    sink_size: Any = field(default=None, init=False, repr=False, compare=False)
    recent_size: Any = field(default=None, init=False, repr=False, compare=False)
    streaming_mask: Any = field(default=None, init=False, repr=False, compare=False)
    """[L, H], true for streaming heads."""

    holder = "head_scores"
    derived = ("streaming_mask", "_removed")
    published_form = f"a folder with config.json and {TABLE}"

    def validate(self) -> None:
        super().validate()
        check_number("head_compression_ratio (the fraction of heads that stream)", self.head_compression_ratio, 0, 1)

    @property
    def kind(self) -> str:
        return "duo_attention_on_the_fly" if self.on_the_fly_scoring else "duo_attention"

    @property
    def chunkable(self) -> bool:
        return True

    @staticmethod
    def load_attention_pattern(model: Any) -> tuple[int, int, np.ndarray]:
        """The sink size, the recent size and the heads' scores [L, H]. Override it to supply your own."""
        values = DuoAttentionPress().load(model)
        return values["sink_size"], values["recent_size"], values["head_scores"].numpy().copy()

    def load(self, model: Any) -> Any:
        overridden = self.load_attention_pattern is not DuoAttentionPress.load_attention_pattern
        if not overridden or self.on_the_fly_scoring or self.path is not None:
            return super().load(model)
        sink, recent, table = self.load_attention_pattern(model)
        pattern = Artefact({"head_scores": torch.as_tensor(table)}, {"sink_size": sink, "recent_size": recent})
        try:
            return self.unpack(pattern, shape_of(model))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}.load_attention_pattern does not fit the model: {error}") from None

    def post_init_from_model(self, model: Any) -> None:
        super().post_init_from_model(model)
        check_int("sink_size", self.sink_size)
        check_int("recent_size", self.recent_size)
        pressed = list(shape_of(model).pressed)
        scores = torch.as_tensor(self.head_scores).cpu()
        ranks = scores[pressed].flatten().argsort(stable=True).argsort()
        mask = torch.zeros_like(scores, dtype=torch.bool)
        mask[pressed] = (ranks < round(len(ranks) * self.head_compression_ratio)).view_as(scores[pressed])
        self.streaming_mask = mask

    def press_layer(self, layer: Layer) -> Layer:
        streaming = self.streaming_mask[layer.site.index, layer.heads]
        dropped = max(0.0, 1 - (self.sink_size + self.recent_size) / layer.n_seen)
        self.record(layer, dropped * int(streaming.sum()) / len(streaming))
        # By rank and not by position, so that it also follows another press, and itself after the next chunk.
        ranks = torch.arange(layer.width, device=layer.keys.device)
        ends = (ranks < self.sink_size) | (ranks >= layer.present.sum(1, keepdim=True) - self.recent_size)
        return layer.keep(ends | ~streaming.to(ends.device)[:, None])

    def obtain(self, model: Any, shape: Shape) -> dict[str, Any]:
        if not self.on_the_fly_scoring:
            return super().obtain(model, shape)
        try:
            return self.unpack(from_booksum(self, model), shape)
        except Unavailable as error:
            raise self.missing(model, error) from error

    def download(self, model_id: str, shape: Shape) -> Path:
        name = RENAMED.get(short_name(model_id), short_name(model_id))
        if name not in PUBLISHED:
            raise Unavailable("its authors published none for this model")
        from_url(f"{PATTERNS}/{name}/{PUBLISHED[name]}/config.json")
        return from_url(f"{PATTERNS}/{name}/{PUBLISHED[name]}/{TABLE}")

    def read_published(self, path: Path) -> Artefact:
        folder = path if path.is_dir() else path.parent
        settings = dict(json.loads((folder / "config.json").read_bytes()))
        table = np.loadtxt(path / TABLE if path.is_dir() else path, ndmin=2, encoding="utf-8-sig")
        return Artefact({"head_scores": torch.from_numpy(table).clamp(0, 1)}, settings)

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        sizes = {name: check_int(f"its {name}", artefact.settings.get(name)) for name in ("sink_size", "recent_size")}
        return {**sizes, "head_scores": artefact.tensor("head_scores", shape.n_layers, shape.n_heads)}
