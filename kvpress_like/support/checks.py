"""Argument checks whose messages name the argument."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from types import UnionType
from typing import Any


def check_int(name: str, value: Any, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "[]") -> float:
    """`ends` says which bounds are allowed themselves, as in interval notation."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    excluded = (ends[0] == "(" and number == low) or (ends[1] == ")" and number == high)
    if excluded or not low <= number <= high:
        raise ValueError(f"{name} must be in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value}")
    return number


def check_size(name: str, value: Any) -> int:
    """Bytes, from a whole number or a size such as "20MB" or "1.5 GiB"."""
    from pydantic import ByteSize, TypeAdapter

    if isinstance(value, str):
        # ByteSize reads what it can, so "1,5MB" would be one byte.
        if not re.fullmatch(r"(?i)\s*(\d+|\d*\.?\d+\s*([kmgt]i?)?b)\s*", value):
            raise ValueError(f"{name} must be a number of bytes, or a size such as 20MB or 1.5GiB, not {value!r:.60}")
        value = int(TypeAdapter(ByteSize).validate_python(value))
    return check_int(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def check_type(name: str, value: Any, kind: type | UnionType, described: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {described}, not {value!r:.60}")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(str(name), known := list(known), n=1)
    close = close or [one for one in known if str(name).endswith(f"_{one}")]  # such as compression_ratio for ratio
    return f"; did you mean {close[0]!r}?" if close else ""
