"""The names that `kvpress-like calibrate` takes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvpress_like.press import BasePress, ScorerPress
from kvpress_like.support.checks import suggest

from .learned.duo import DuoAttentionPress
from .learned.fastkvzip import FastKVzipPress
from .learned.kvzap import KVzapPress
from .learned.lukv import LUKVPress
from .learned.qfilter import QFilterPress
from .learned.statistics import ExpectedAttentionStatsPress
from .registry import PRESSES

KINDS: dict[str, Callable[[], BasePress]] = {
    "qfilter": QFilterPress,
    "expected_attention_stats": ExpectedAttentionStatsPress,
    "kvzap_mlp": KVzapPress,
    "kvzap_linear": lambda: KVzapPress(model_type="linear"),
    "fastkvzip": FastKVzipPress,
    "duo_attention": DuoAttentionPress,
    "duo_attention_on_the_fly": lambda: DuoAttentionPress(on_the_fly_scoring=True),
    "lukv": LUKVPress,
}


def presses_named(name: str) -> list[BasePress]:
    """For a kind of artefact, a name of the registry, `lukv_` and a scorer's name, or `all`."""
    typed = _plain(name)
    if typed == "all":
        return [make() for make in KINDS.values()]
    known = _by_plain_name({**PRESSES, **KINDS, "kvzap": KVzapPress})
    if typed in known and (press := known[typed]()) is not None:
        return [press]
    if typed.startswith("lukv"):
        scorers = {cls.__name__: cls for cls in _descendants(ScorerPress)}
        if (scorer := _by_plain_name(scorers).get(typed.removeprefix("lukv"))) is not None:
            return [LUKVPress(scorer())]
    raise ValueError(f"cannot calibrate {name!r}{suggest(name.lower(), KINDS) or '; choose from ' + ', '.join(KINDS)}")


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield from (child, *_descendants(child))


def _by_plain_name(makers: Mapping[str, Any]) -> dict[str, Any]:
    return {_plain(name): make for name, make in makers.items()}


def _plain(name: str) -> str:
    """So that a class's name, in any letter case, is the name of its press."""
    return "".join(filter(str.isalnum, name.lower())).removesuffix("press")
