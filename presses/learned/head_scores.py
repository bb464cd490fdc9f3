"""DuoAttention's table of heads, which the press can also make for itself."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoTokenizer

from kvpress_like.compat.cache.engine import CompatibleEngine
from kvpress_like.layer import Layer

from .artefact import Artefact
from .base import shape_of
from .downloads import Unavailable, booksum
from .passages import Recipe, show
from .shape import Shape

STREAMING = {"sink_size": 128, "recent_size": 256}
REACH = 500  # positions over which a head's mean query looks back


class HeadScores(Recipe):
    """A table [L, H] for DuoAttention: the sum over passages, scaled so that the highest score is 1."""

    def __init__(self, press: Any, shape: Shape, n_tokens: int) -> None:
        super().__init__(press, shape, n_tokens)
        self.scores = torch.zeros(shape.n_layers, shape.n_heads, dtype=torch.float32)

    def finish(self, progress: Callable[[int, int], None]) -> Artefact:
        return Artefact({"head_scores": self.scores / self.scores.max().clamp(min=1e-30)}, STREAMING)


class MeanQueryReach(HeadScores):
    """kvpress's scoring on the fly: how far back the mean query attends among copies of the mean key."""

    def see_layer(self, layer: Layer) -> None:
        rope, places = layer.site.rope, torch.arange(REACH, device=layer.keys.device)
        query = rope.rotate(layer.plain_queries(layer.tokens).float().mean(2, keepdim=True), places[-1:])
        keys = rope.rotate(layer.plain_keys().float().mean(1, keepdim=True).repeat(1, REACH, 1), places)
        attention = layer.site.params.logits(query, keys).softmax(-1)
        self.scores[layer.site.index] += attention.cumsum(-1).mean((1, 2, 3)).cpu()


def from_booksum(press: Any, model: Any) -> Artefact:
    """DuoAttention's table as kvpress makes it on the fly. A press is given no tokenizer, so it loads the model's."""
    if not model.config.name_or_path:
        raise Unavailable("the model has no name to load its tokenizer by")
    chapters = booksum(50)
    engine = CompatibleEngine(model, AutoTokenizer.from_pretrained(model.config.name_or_path), shape_of(model).device())
    recipe = MeanQueryReach(press, shape_of(model), 0)
    for chapter in chapters:
        show(engine, engine.tokenizer.encode(chapter, verbose=False)[: engine.runner.position_limit], [recipe], False)
    return recipe.finish(lambda done, total: None)
