"""The widths in which entries can be stored. It imports nothing heavy, so that a command can check its flags."""

from typing import Any

from ..support.checks import check_int

Bits = tuple[int, int]
"""The widths of keys and of values."""
HALF = 16  # the width that stands for half precision
WIDTHS = (*range(2, 9), HALF)


def fewer(first: Bits | None, second: Bits | None) -> Bits | None:
    """The narrower width for keys, and the narrower for values."""
    return (min(first[0], second[0]), min(first[1], second[1])) if first and second else first or second


def parse_bits(bits: Any) -> Bits | None:
    """From one width for keys and values, a pair of them, or either as text, such as "6,4"."""
    if bits is None:
        return None
    widths = list(bits) if isinstance(bits, list | tuple) else [bits]
    if isinstance(bits, str):
        widths = [int(part) if part.isdecimal() else part for part in map(str.strip, bits.strip("()[] ").split(","))]
    if len(widths) not in (1, 2):
        raise ValueError(f"bits must be one width, or two for keys and values such as (6, 4), not {bits!r}")
    for width in widths:
        if check_int("bits", width, None) not in WIDTHS:
            raise ValueError(f"bits must be 2 to 8, or 16 for half precision, not {width}")
    return int(widths[0]), int(widths[-1])
