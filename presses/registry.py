"""Presses by name. The names are those of kvpress's evaluation."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from kvpress_like.checks import suggest
from kvpress_like.press import BasePress

from .budgets.adakv import AdaKVPress
from .reconstruction.kvzip import KVzipPress
from .scorers.attention import SnapKVPress, TOVAPress
from .scorers.baselines import RandomPress, StreamingLLMPress
from .scorers.expected import ExpectedAttentionPress
from .scorers.keys import KeyDiffPress, KnormPress

PRESSES: dict[str, Callable[[], BasePress | None]] = {
    "adakv_snapkv": lambda: AdaKVPress(SnapKVPress()),
    "expected_attention": lambda: AdaKVPress(ExpectedAttentionPress(epsilon=1e-2)),
    "keydiff": KeyDiffPress,
    "knorm": KnormPress,
    "kvzip": KVzipPress,
    "kvzip_plus": lambda: KVzipPress(kvzip_plus_normalization=True),
    "no_press": lambda: None,
    "random": RandomPress,
    "snapkv": SnapKVPress,
    "streaming_llm": StreamingLLMPress,
    "tova": TOVAPress,
}


def canonical_name(name: str) -> str:
    """The registry's spelling of a name, whatever its letter case and hyphens."""
    names = {known.lower(): known for known in PRESSES}
    typed = name.strip().lower().replace("-", "_")
    if typed not in names:
        raise ValueError(f"unknown press {name!r}{suggest(typed, names) or '; `kvpress-like presses` lists them'}")
    return names[typed]


def make_press(name: str, compression_ratio: float | None = None, **options: Any) -> BasePress | None:
    """A new press; None for "no_press". Each option goes to the outermost press that has an argument of its name."""
    press = PRESSES[canonical_name(name)]()
    if press is None:
        if compression_ratio or options:
            raise ValueError("no_press takes no ratio and no options")
        return None
    for option, value in options.items():
        owners = {field.name: one for one in reversed(_family(press)) for field in fields(one) if field.init}
        if option not in owners:
            raise ValueError(f"the press {name!r} has no option {option!r}{suggest(option, owners)}")
        setattr(owners[option], option, value)
    if compression_ratio is not None:
        press = press.with_ratio(compression_ratio)
    press.validate_all()
    return press


def _family(press: BasePress) -> list[BasePress]:
    return [press, *(one for inner in press.inner_presses() for one in _family(inner))]
