"""The press that a request gets. It can give a registry name, a size and bits, and nothing else."""

from typing import Any

from ..config import chosen_config, with_default_ratio
from ..kv.bits import parse_bits
from ..kv.config import CompressionConfig
from ..press import BasePress
from ..presses.identity import press_identity
from ..presses.registry import canonical_name, make_press
from ..support.checks import check_size
from ..support.namesakes import ours
from .settings import Settings


def choose(
    settings: Settings,
    name: str | None,
    ratio: float | None,
    budget: int | None,
    max_cache_bytes: int | str | None = None,
    bits: Any = None,
) -> tuple[CompressionConfig, str]:
    """The config, and a description that is equal for equal configs, in any process."""
    if (ratio, budget, max_cache_bytes).count(None) < 2:
        raise ValueError("give ratio or budget or max_cache_bytes, and only one of them")
    size = settings.max_cache_bytes if max_cache_bytes is None else check_size("max_cache_bytes", max_cache_bytes)
    if (most := settings.max_cache_bytes) and ((ratio, budget) != (None, None) or (size or 0) > most):
        raise ValueError(f"this server has a ceiling of {most} bytes: give a lower max_cache_bytes, or no size")
    bits = parse_bits(bits) or settings.bits
    sizes = {"ratio": ratio, "budget": budget, "max_cache_bytes": size}
    sized = any(one is not None for one in sizes.values())
    if name in (None, settings.press_name):
        press = settings.press
    else:
        name = canonical_name(name)  # so a client can name no file or module
        press = settings.press if name == settings.press_name else _named(name, ratio)
    if name == "no_press" and (ratio or (budget, size) != (None, None)):
        raise ValueError("no_press takes no ratio, budget or max_cache_bytes")
    if not sized and press is settings.press and name in (None, settings.press_name):
        sizes = {"ratio": settings.ratio, "budget": settings.budget}
    elif sized and press is not None and (press is settings.press or ours(press).has_ratio):
        press = ours(press).with_ratio(0.0)
    config = chosen_config({"press": press, "bits": bits, **sizes})
    return config, repr((press_identity(config.press), config.budget, size, bits, config.chosen))


def _named(name: str, ratio: float | None) -> BasePress | None:
    press = make_press(name, ratio)
    if press is None:
        return None
    # `post_init_from_model` is where presses download, and a client must not be able to start that.
    if any(one.overrides("post_init_from_model") for one in press.family()):
        raise ValueError(f"{name} loads files or changes the model, so it needs a server started with --press {name}")
    return with_default_ratio(press)
