"""A press as the engine calls it. `BasePress` adds kvpress's protocol to this."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from torch import nn

from ..kv.needs import Needs
from ..kv.stored import Storable
from ..layer import Layer
from ..model.runner import Runner
from ..prefill import Prefill
from ..support.namesakes import Adapted, declares, keep_apart, ours, theirs

Function = TypeVar("Function")
_OURS: set[Any] = set()


def overridable(method: Function) -> Function:
    """Marks our version of one of kvpress's methods: see `Method.overrides`."""
    _OURS.add(method)
    return method


class Step(NamedTuple):
    """What is known of a layer before a decode call: `length`, `n_seen` and `tokens` are as the `Layer` will have."""

    length: float
    n_seen: int
    tokens: Sequence[int]
    n_calls: int
    """The model calls since the press was last woken, this one included."""


@dataclass
class Method(Storable):
    """The engine and the wrappers call a press only through these members."""

    own_needs: ClassVar[Needs] = Needs.LAYERS
    method_version: ClassVar[int] = 1
    """Goes up when the same arguments give other results, so that an evaluation never mixes the two."""
    entry_bytes: ClassVar[int] = 0
    """The bytes that it adds to each entry, as a bias and marks. A ceiling plans with them."""
    heads_agree: ClassVar[bool] = True
    """Declares that this class's own `press_` methods only evict, and the same tokens from heads with the same scores.

    It does not pass to the methods that a subclass overrides.
    """
    _kvpress_like_view = None  # a user's subclass has one: see `namesakes`

    members = Adapted[list["Method"]]("inner_presses")
    """The presses inside it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_apart(cls)

    def __post_init__(self) -> None:
        ours(self).validate()

    def validate(self) -> None:
        """Refuse bad arguments. Runs on construction, and before each use, since arguments can be reassigned."""

    def inner_presses(self) -> list[Method]:
        values = (getattr(theirs(self), field.name, None) for field in fields(self))
        items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        return [item for item in items if isinstance(item, Method)]

    def family(self) -> list[Method]:
        """This press and all those inside it."""
        return [self, *(one for press in self.members for one in press.family())]

    def validate_all(self) -> None:
        self.validate()
        for press in self.members:
            if press.needs & Needs.WINDOWS:
                raise ValueError(f"{type(self).__name__} cannot hold {type(press).__name__}, which must be outermost")
            press.validate_all()

    @property
    def needs(self) -> Needs:
        """Its own needs and those of the presses inside it."""
        needs = functools.reduce(operator.or_, (press.needs for press in self.members), self.own_needs)
        if self.overrides("forward_hook") or self.overrides("__call__"):
            needs |= Needs.HOOK
        if self.overrides("compress") or self.overrides("score"):
            needs |= Needs.LAYERS | Needs.QUERIES
        if self._kvpress_like_view is not None and not declares(self, "own_needs"):
            needs |= Needs.CONTEXT if declares(self, "press_context") else Needs.NOTHING
            needs |= Needs.STEPS if declares(self, "press_step") else Needs.NOTHING
        return needs

    @property
    def needs_heads(self) -> bool:
        """Whether it needs each head's own keys and values, so that a model's latents have to be expanded."""
        names = "apply", "press_layer", "press_context", "press_step"
        homes = (next(home for home in self.__class__.__mro__ if name in vars(home)) for name in names)
        agree = all(vars(home).get("heads_agree") for home in homes) and not self.overrides("compress")
        return not agree or any(press.needs_heads for press in self.members)

    def overrides(self, name: str) -> bool:
        """Whether this press brings its own version of one of kvpress's methods."""
        method = getattr(self, name, None)
        function = getattr(method, "__func__", method)
        return method is not None and not (isinstance(function, FunctionType) and function in _OURS)

    @overridable
    def post_init_from_model(self, model: nn.Module) -> None:
        """Load what depends on the model. Runs before each use."""
        for press in ours(self).members:
            press.post_init_from_model(model)

    @property
    def has_ratio(self) -> bool:
        """Whether `with_ratio` works, and with it budgets and sweeps over ratios."""
        return "compression_ratio" in vars(self)

    @property
    def target_ratio(self) -> float:
        """The ratio that `with_ratio` sets. Only for a press that `has_ratio`."""
        return self.compression_ratio  # type: ignore[attr-defined]

    def with_ratio(self, ratio: float) -> Self:
        """A copy that removes this fraction."""
        if not self.has_ratio:
            raise ValueError(f"{type(self).__name__} has no compression_ratio to set, so it takes no ratio or budget")
        press = copy.copy(self)
        vars(press)["compression_ratio"] = ratio
        return press

    @property
    def chunkable(self) -> bool:
        """Whether it can run after each chunk: it has a ratio to set, or applying it again removes nothing more."""
        return self.has_ratio and all(press.chunkable for press in self.members)

    @property
    def query_window(self) -> int | None:
        """How many of the latest tokens it reads itself; None for all that are new."""
        return None if self.own_needs & Needs.QUERIES else 0

    @property
    def control_tokens(self) -> tuple[str, ...]:
        """Special tokens that this press expects in the context's text."""
        return tuple(token for press in self.members for token in press.control_tokens)

    def prepare(self, token_ids: Sequence[int]) -> tuple[Method, Sequence[int]]:
        """The press to run on this context, and the ids to prefill."""
        return theirs(self), token_ids

    def check_room(self, prefill: Prefill) -> None:
        """Refuse a context that leaves too few positions for a replay. Runs before the prefill, so without layers."""
        for press in self.members:
            press.check_room(prefill)

    def working_bytes(self, runner: Runner, n_tokens: int, share: float) -> int:
        """About the most memory that it needs beside the entries, to keep this `share` of so many new tokens."""
        return max((press.working_bytes(runner, n_tokens, share) for press in self.members), default=0)

    def settings(self, *without: str) -> Hashable:
        """Equal for presses that would compute the same, whatever the arguments named in `without`."""
        return self.__class__, *((name, _key(value)) for name, value in vars(self).items() if name not in without)

    def noted(self, layer: Layer) -> Layer:
        """With the marks that this press and those inside it will need once the layer's tokens are gone."""
        for press in self.members:
            layer = press.noted(layer)
        return layer

    def apply(self, layer: Layer) -> Layer:
        """Press one layer of a prefill. The engine and wrappers call this, and presses override `press_layer`."""
        return self.press_layer(layer) if self.own_needs & Needs.LAYERS else layer

    def press_layer(self, layer: Layer) -> Layer:
        raise NotImplementedError(f"{type(self).__name__} must define press_layer or compress")

    def press_context(self, prefill: Prefill) -> Prefill:
        """Press all layers at once, after the prefill."""
        return prefill

    def press_step(self, layer: Layer, state: dict[str, Any]) -> Layer:
        """Press a layer after a decode call, whose tokens are its last entries. `state` is one answer's and layer's."""
        return layer

    def wakes(self, step: Step, state: dict[str, Any]) -> bool:
        """Whether `press_step` must follow this call. The calls that it sleeps through run on the fast path."""
        return True


class Staged:
    """A press that hands each call on a Transformers `Cache` to some of the presses inside it."""

    def stages(self, prefilling: bool) -> Sequence[Method]:
        """The members whose `forward_hook` is given the call."""
        raise NotImplementedError


def _key(value: Any) -> Hashable:
    if isinstance(value, Method):
        return ours(value).settings()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value if isinstance(value, int | float | str | None) else ("object", id(value))
