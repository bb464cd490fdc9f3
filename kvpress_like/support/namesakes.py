"""Lets a user's press have its own `scores`, `apply`, `kind`, ... beside our member of the same name.

kvpress's classes have few names, so a subclass written for them may use any other. Ours have many, and they are
public, so they cannot be renamed. So `press.scores` is the user's, if there is one, and `ours(press).scores` is ours,
unless the user's has the form of ours and is therefore an override. The package follows three rules:

- A press is adapted where it comes in: by `CompressionConfig.method`, by a wrapper's `Adapted` member, or by `ours`.
- In our methods `self` is that view already, except in those that a kvpress subclass reaches through `super()`:
  `KVPRESS_NAMES` and `__post_init__`. They write `ours(self)`.
- Keep and return the press itself, `theirs(self)`, and never a view.

A built-in press is its own view, and has none of this machinery.
"""

import copy
import enum
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field, fields, is_dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

Press = TypeVar("Press")

PACKAGE = __name__.partition(".")[0]
KVPRESS_ENTRY_POINTS = {"score", "compress", "forward_hook", "__call__"}
KVPRESS_NAMES = KVPRESS_ENTRY_POINTS | {
    *("post_init_from_model", "compression_ratio", "compression_ratios", "reset", "adapter_name", "num_restore_tokens"),
    *("get_query_statistics", "apply_avg_rope", "get_layer_budget", "is_lazy", "register_prompt_ids"),
    *("update_model_and_tokenizer", "compute_window_attention", "load_attention_pattern", "rerotate_keys", "vwl1norm"),
}
"""A subclass that defines one of these always overrides it."""
DOCUMENTED = {"validate", "score_layer", "press_layer", "press_context", "press_step", "chunkable", "score_reads_ratio"}
"""What docs/writing-a-press.md says to override, beside `own_needs`."""
_watched = ContextVar[tuple[str, list[str]] | None]("kvpress_like_watched", default=None)


def ours(press: Press) -> Press:
    """The press as this package sees it. Anything but a user's press comes back as it is."""
    view = getattr(type(press), "_kvpress_like_view", None)
    return press if view is None else view(press)


class Adapted(Generic[Press]):
    """A member of a wrapper, which gives the press or the presses of another member through `ours`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Press:
        held: Any = self if wrapper is None else getattr(wrapper, self.name)
        held = held() if inspect.ismethod(held) else held
        return [*map(ours, held)] if isinstance(held, list | tuple) else ours(held)  # type: ignore[return-value]


def at_ratio(press: Press, ratio: float) -> Press:
    """An adapted copy that removes this fraction."""
    return ours(ours(press).with_ratio(ratio))  # type: ignore[attr-defined]


def is_users(press: Any) -> bool:
    return not _is_ours(type(theirs(press)))


def declares(press: Any, name: str) -> bool:
    """Whether the user has defined this name, on the press or in one of its classes."""
    return is_users(press) and bool(_definitions(theirs(press), name, type(theirs(press)).__mro__))


@contextmanager
def watching(name: str) -> Iterator[list[str]]:
    """Gives a list that gets an item whenever this attribute of a user's press is read."""
    token = _watched.set((name, reads := list[str]()))
    try:
        yield reads
    finally:
        _watched.reset(token)


def theirs(press: Press) -> Press:
    """The press behind a view."""
    return object.__getattribute__(press, "press") if isinstance(press, View) else press


class View:
    """A user's press without its namesakes. Our methods run on the view, and the user's on the press."""

    def __init__(self, press: Any) -> None:
        object.__setattr__(self, "press", press)

    def __getattribute__(self, name: str) -> Any:
        press = object.__getattribute__(self, "press")
        cls = type(press)
        if name not in cls._kvpress_like_members:
            return getattr(press, name)  # `__dict__` and `__class__` too, for `vars`, `isinstance` and `super`
        mro = cls.__mro__
        home = next(base for base in mro if _is_ours(base) and name in vars(base))
        for owner, value in _definitions(press, name, mro[: mro.index(home)]):
            if _overrides(press, name, vars(home)[name], value, owner):
                return _bound(value, press, owner)
        return _bound(vars(home)[name], self, home)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(theirs(self), name, value)

    def __copy__(self) -> Any:
        return copy.copy(theirs(self))


def keep_apart(cls: Any) -> None:
    """Set up a new subclass of BasePress, before `dataclass` sees it."""
    if _is_ours(cls):
        return
    bases = list(filter(_is_ours, cls.__mro__))
    members = {name for base in bases for name, value in vars(base).items() if _may_clash(name, value)}
    members -= {one.name for base in bases if is_dataclass(base) for one in fields(base)}
    cls._kvpress_like_members = members
    cls._kvpress_like_view = type(cls.__name__, (View,), {})  # error messages name `type(self)`
    for name in inspect.get_annotations(cls).keys() & members - vars(cls).keys():
        setattr(cls, name, field())  # or `dataclass` would take ours for this field's default
    for name, method in (("__getattribute__", _get), ("__setattr__", _set)):
        if getattr(cls, name) is getattr(object, name):
            setattr(cls, name, method)


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == PACKAGE


def _may_clash(name: str, value: Any) -> bool:
    private_state = name.startswith("_") and not hasattr(value, "__get__")
    return not (name.startswith("__") or private_state or name in KVPRESS_NAMES)


def _get(press: Any, name: str) -> Any:
    """On the press itself, any definition of the user's comes first, even that of a mixin listed after our class."""
    cls, watched = type(press), _watched.get()
    if watched is not None and name == watched[0]:
        watched[1].append(name)
    if name not in cls._kvpress_like_members:
        return object.__getattribute__(press, name)
    for owner, value in _definitions(press, name, cls.__mro__):
        return _bound(value, press, owner)
    return getattr(ours(press), name)


def _set(press: Any, name: str, value: Any) -> None:
    """A read-only property of ours must not refuse the user's attribute."""
    cls = type(press)
    if name in cls._kvpress_like_members and _is_ours(next(base for base in cls.__mro__ if name in vars(base))):
        vars(press)[name] = value
    else:
        object.__setattr__(press, name, value)


def _definitions(press: Any, name: str, classes: Sequence[type]) -> list[tuple[type | None, Any]]:
    """The user's definitions of a name, nearest first, each with its class; None stands for the instance."""
    found = [(base, vars(base)[name]) for base in classes if name in vars(base) and not _is_ours(base)]
    return [(None, vars(press)[name]), *found] if name in vars(press) else [*found]


def _bound(value: Any, press: Any, owner: type | None) -> Any:
    return value.__get__(press, press.__class__) if owner is not None and hasattr(type(value), "__get__") else value


def _overrides(press: Any, name: str, member: Any, value: Any, owner: type | None) -> bool:
    """Whether the user's `value` is meant to take the place of our `member`."""
    if name in ("needs", "own_needs"):
        return isinstance(_bound(value, press, owner), enum.Flag)
    if inspect.isfunction(member) and inspect.isfunction(value) and _parameters(member) == _parameters(value):
        return True
    for_kvpress = any(_definitions(press, one, type(press).__mro__) for one in KVPRESS_ENTRY_POINTS)
    if not callable(member):
        if name in DOCUMENTED:
            return isinstance(value, bool | property)
        return owner is not None and type(value) is type(member) and not for_kvpress
    if isinstance(value, property):
        return False
    expected = inspect.signature(_bound(member, press, type(press))).parameters
    try:
        inspect.signature(_bound(value, press, owner)).bind(*expected)
    except (TypeError, ValueError):
        return False
    return name in DOCUMENTED or not for_kvpress


@lru_cache(maxsize=1024)
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)
