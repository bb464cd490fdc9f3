"""Making the learned presses' artefacts for any model, from any text."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvpress_like.compress.method import Method
from kvpress_like.engine.engine import Engine
from kvpress_like.prefill import Progress
from kvpress_like.press import BasePress
from kvpress_like.support.checks import check_int, check_type
from kvpress_like.support.namesakes import ours

from ..artefact import Artefact, folder_for, write
from ..base import Learned, PathLike, shape_of
from ..duo import DuoAttentionPress
from ..fastkvzip import FastKVzipPress
from ..head_scores import MeanQueryReach
from ..kvzap import KVzapPress
from ..lukv import LUKVPress
from ..passages import SHORTEST, Recipe, cut, show
from ..qfilter import QFilterPress
from ..restorekv import RestoreKVPress
from ..statistics import ExpectedAttentionStatsPress
from .budgets import BudgetCurves, RetrievalHeads
from .destinations import check_replaceable, destinations
from .networks import Gates, KVzapNetworks
from .queries import QFilters, QueryStatistics

__all__ = ["calibrate"]

MAX_TOKENS = 16384
RECIPES: dict[type, type[Recipe]] = {
    DuoAttentionPress: RetrievalHeads,
    ExpectedAttentionStatsPress: QueryStatistics,
    FastKVzipPress: Gates,
    KVzapPress: KVzapNetworks,
    LUKVPress: BudgetCurves,
    QFilterPress: QFilters,
}


def calibrate(
    pipe: Any,
    presses: BasePress | Sequence[BasePress],
    text: str,
    output: PathLike | None = None,
    max_tokens: int = MAX_TOKENS,
    progress: Progress = lambda stage, done, total: None,
) -> dict[str, Path]:
    """Make the artefacts of these presses, or of the learned presses inside them, in one reading of the text.

    Without `output` they go to the store, where the presses find them. Gives the file of each kind of artefact.
    """
    learned = plan([presses] if isinstance(presses, BasePress) else presses, output, max_tokens)
    check_type("text", text, str, "a string")
    engine: Engine = pipe.engine
    engine.refresh()
    paths = destinations(f"{folder_for(engine.identity)}/" if output is None else output, list(learned))
    shape, passages = shape_of(engine.model), cut(engine, text, max_tokens)
    if not shape.pressed:
        raise ValueError("every layer of this model has a sliding window, so there is nothing to calibrate")
    n_tokens = sum(map(len, passages))
    recipes = [recipe_for(press)(press, shape, n_tokens) for press in learned.values()]
    for press in learned.values():
        for inner in press.members:
            inner.post_init_from_model(engine.model)
    for done, passage in enumerate(passages):
        progress("reading", done, len(passages))
        show(engine, passage, recipes)
    progress("reading", len(passages), len(passages))
    origin = {"tokens": n_tokens, "text_sha256": hashlib.sha256(text.encode(errors="replace")).hexdigest()}
    for kind, recipe, path in zip(learned, recipes, paths, strict=True):
        artefact = recipe.finish(functools.partial(progress, kind))
        if not all(tensor.isfinite().all() for tensor in artefact.tensors.values()):
            raise ValueError(f"calibrating {kind} gave values that are not finite: try the model in float32")
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, Artefact(artefact.tensors, {**artefact.settings, **origin}), kind, engine.identity)
        progress(kind, shape.n_layers, shape.n_layers)
    return dict(zip(learned, paths, strict=True))


def plan(presses: Sequence[BasePress], output: PathLike | None, max_tokens: int) -> dict[str, Any]:
    """The presses to calibrate, by kind. Refuses all that can be refused before a model is loaded."""
    check_int("max_tokens", max_tokens, SHORTEST)
    learned: dict[str, Any] = {}
    for press in presses:
        check_type("each press", press, BasePress, "a press such as QFilterPress()")
        (press := ours(press)).validate_all()
        if not (found := _outermost_learned(press)):
            raise ValueError(f"{type(press).__name__} needs no calibration")
        for one in found:
            recipe_for(one)
            learned.setdefault(one.kind, one)
    if not learned:
        raise ValueError("name at least one press to calibrate")
    if output is not None:
        for kind, path in zip(learned, destinations(output, list(learned)), strict=True):
            check_replaceable(path, kind)
    return learned


def recipe_for(press: Any) -> type[Recipe]:
    if isinstance(press, RestoreKVPress):
        raise ValueError(
            f"RestoreKVPress cannot be calibrated: its adapter is trained. It loads {press.published_form}"
        )
    if isinstance(press, DuoAttentionPress) and press.on_the_fly_scoring:
        return MeanQueryReach
    return next(recipe for cls, recipe in RECIPES.items() if isinstance(press, cls))


def _outermost_learned(press: Method) -> list[Any]:
    if isinstance(press, Learned):
        return [press]
    return [one for inner in press.members for one in _outermost_learned(inner)]
