"""Presses and codecs as a context remembers them: as copies, and as JSON. No code is stored."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from .codec import Codec


class Storable:
    """The base of all presses. A file can name only its subclasses, and those of `Codec`."""


@dataclass(frozen=True)
class StoredPress:
    """A press as a file or a pickle has it, until it is needed."""

    description: Any
    """From `describe`, at a ratio of 0; or just its class's name, if it cannot be described."""
    target_ratio: float | None
    has_ratio = True


def describe(value: Any, exact: bool = False) -> Any:
    """A press or a codec as JSON: its class's name and its arguments. With `exact` it may have no other attributes."""
    if isinstance(value, Storable | Codec) and is_dataclass(value):
        if exact and (others := vars(value).keys() - {field.name for field in fields(value)}):
            raise ValueError(f"has the attribute {min(others)}")
        given = (field.name for field in fields(value) if field.init)
        arguments = {name: describe(getattr(value, name, ...), exact) for name in given}
        return {"press": type(value).__name__, "arguments": arguments}
    if isinstance(value, list | tuple):
        return [describe(item, exact) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, int | float | str | None):
        raise ValueError(f"holds a {type(value).__name__}")
    return value


def snapshot(value: Any, with_state: bool = False) -> Any:
    """A copy of a press that reassigning its arguments does not reach; `with_state`, nor does filling its dicts."""
    if isinstance(value, Storable):
        value = copy.copy(value)
        vars(value).update({name: snapshot(item, with_state) for name, item in vars(value).items()})
    elif isinstance(value, list) or (with_state and isinstance(value, dict)):
        value = copy.copy(value)
        for key in range(len(value)) if isinstance(value, list) else value:
            value[key] = snapshot(value[key], with_state)
    return value


def rebuild(value: Any, path: str | os.PathLike[str], base: type = Storable) -> Any:
    if isinstance(value, list):
        return [rebuild(item, path, base) for item in value]
    if not isinstance(value, dict):
        return value
    # Of several classes with the name, ours comes before a user's, and a later one of theirs before an earlier.
    named = [kind for kind in _subclasses(base) if kind.__name__ == value["press"]]
    if not named:
        what = "codec" if base is Codec else "press"
        raise ValueError(f"{path} needs the {what} {value['press']}: import that class before loading it")
    kind = next((kind for kind in named if kind.__module__.startswith("kvpress_like.")), named[-1])
    return kind(**{key: rebuild(item, path, base) for key, item in value["arguments"].items()})


def rebuild_codec(value: Any, path: str | os.PathLike[str]) -> Codec:
    if not isinstance(value, dict) or not isinstance(value.get("arguments"), dict) or "press" not in value:
        raise ValueError(f"{path} is damaged: it does not name its codec")
    return rebuild(value, path, Codec)


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _subclasses(child)
