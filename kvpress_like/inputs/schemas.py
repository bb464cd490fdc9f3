"""The limits of a JSON schema. Its compiler is native code, which a deep one crashes and a large one holds up."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 128
"""Objects and lists inside each other. A `$ref` holds what it names."""
MAX_RECURSIVE_DEPTH = 800
"""The depths of all `$ref`s together. No walk through a recursive schema goes deeper, in whatever order it is made."""
MAX_VALUES, MAX_EXPANDED, MAX_CHARACTERS = 20_000, 1_000_000, 200_000
MAX_NAMES = {"properties": 2000, "required": 2000, "patternProperties": 64}
MAX_PATTERN, MAX_REPEATS = 10_000, 1_000_000
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\{(?:\d*,)?(\d+),?\}|.", re.DOTALL)


def check_schema(schema: Mapping[str, Any]) -> None:
    """Refuse a schema that is past a limit, in a time that the limits bound."""
    names, refs, n_characters, rebased = Counter[str](), list[tuple[str, int]](), 0, False
    for count, (key, value, depth) in enumerate(_values(schema), 1):
        n_characters += len(key) + (len(value) if isinstance(value, str) else 0)
        _at_most(count, MAX_VALUES, "values")
        _at_most(n_characters, MAX_CHARACTERS, "characters")
        if key in MAX_NAMES and isinstance(value, Mapping | list):
            names[key] += len(value)
            _at_most(names[key], MAX_NAMES[key], f"names under {key}")
        if key in ("minItems", "minLength", "minProperties") and isinstance(value, int | float):
            _at_most(value, MAX_REPEATS, f"repeats in {key}")
        for pattern in value if key == "patternProperties" and isinstance(value, Mapping) else ():
            _check_pattern(str(pattern))
        if isinstance(value, str):
            _check_pattern(value if key == "pattern" else "")
            refs += [(value, depth)] if key == "$ref" else []
            rebased |= (key == "$id" and depth > 1) or (key == "$schema" and "draft-04" in value)
    if _expands_without_end(schema) or rebased:
        deepest = refs if rebased else dict(sorted(refs)).items()  # under an `$id`, one `$ref` can name several things
        _at_most(sum(depth for _, depth in deepest), MAX_RECURSIVE_DEPTH, "levels in all its recursive $refs")
    try:
        json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None


def resolved(ref: Any, root: Mapping[str, Any]) -> Any:
    """What a `$ref` such as `#/$defs/name` names; None for any other kind."""
    if isinstance(ref, str) and f"{ref}/".startswith("#/"):
        with suppress(LookupError, TypeError, ValueError):
            found: Any = root
            for step in unquote(ref).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            return found
    return None


def _children(value: Any) -> Any:
    return value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()


def _values(value: Any, depth: int = 1) -> Iterator[tuple[str, Any, int]]:
    for key, child in _children(value):
        _at_most(depth, MAX_DEPTH, "levels")
        yield key if isinstance(key, str) else "", child, depth
        yield from _values(child, depth + 1)


def _expands_without_end(schema: Mapping[str, Any]) -> bool:
    """Checks the schema with its `$ref`s written out. True if one of them leads back, or cannot be followed."""
    measured: dict[int, tuple[int, int] | None] = {}
    endless = False

    def measure(value: Any, depth: int) -> tuple[int, int]:
        nonlocal endless
        if not isinstance(value, Mapping | list | tuple):
            return 0, 1
        _at_most(depth, MAX_DEPTH, "levels, with its $refs followed")
        if id(value) not in measured:
            measured[id(value)], parts = None, [(0, 0)]
            for key, child in _children(value):
                if key == "$ref" and isinstance(child, str):
                    endless |= (child := resolved(child, schema)) is None
                parts.append(measure(child, depth + 1))
            measured[id(value)] = 1 + max(height for height, _ in parts), 1 + sum(size for _, size in parts)
        endless |= measured[id(value)] is None
        height, size = measured[id(value)] or (0, 1)
        _at_most(height, MAX_DEPTH, "levels, with its $refs followed")
        _at_most(size, MAX_EXPANDED, "values, with its $refs written out")
        return height, size

    measure(schema, 1)
    return endless


def _check_pattern(pattern: str) -> None:
    _at_most(len(pattern), MAX_PATTERN, "characters in a pattern")
    groups, last = [1], 1  # the most repeats in each open group, and in the latest part
    for part in _PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            groups.append(1)
        elif part[0] == ")" and len(groups) > 1:
            last = groups.pop()
        else:
            last = last * int(part[1][:12]) if part[1] else 1
        groups[-1] = max(groups[-1], last)
        _at_most(last, MAX_REPEATS, "repeats in a pattern")


def _at_most(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the schema is too large: it has more than {limit:,} {what}")
