"""Which press and which size a call means: those given, those that a context remembers, or the default."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .compress.ceiling import LEAST_BUDGET, LEAST_TAIL, Ceiling
from .compress.limits import REPLAY_ROOM, has_unseen_images
from .compress.recall.index import LONGEST
from .compress.recall.recalled import LITTLE_LOST, allowance
from .engine.params import SAMPLING
from .kv.bits import fewer, parse_bits
from .kv.config import CompressionConfig
from .kv.context import CompressedContext
from .kv.stored import StoredPress, rebuild
from .model.runner import Runner
from .press import BasePress, Needs, check_ratio
from .presses import AdaKVPress, BitsCodec, FittedPress, KeyRerotationPress, KVzipPress, SnapKVPress
from .support.defaults import DEFAULT_RATIO, RECALL_TOKENS
from .support.namesakes import ours

SIZES = ("ratio", "budget", "max_cache_bytes")
FORMS = ("bits", "codec")
FITTING = FittedPress()
"""The default. docs/results.md has the measurement."""
EVICTING = KVzipPress()
"""For what cannot be fitted, and for a chat or an answer that outgrows its size: see docs/presses.md."""
CHEAP = AdaKVPress(SnapKVPress())
"""For a long text, one that leaves no positions to read it again at, and images that are gone."""
MOVING = KeyRerotationPress(SnapKVPress())
"""For a text, a chat or an answer beyond the model's positions."""
LONG_TEXT = 2**14  # tokens
RECALL_SHARE = 4  # by default, passages get at most a quarter of a ceiling
MUCH_LOST = 1 / 8  # and none of it while a press that replays the text keeps this share of the entries


def merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `defaults`, less the defaults that it makes meaningless."""
    dropped: set[str] = set()
    if given.get("do_sample") is False:
        dropped |= SAMPLING.keys()
    if "press" in given and not _has_ratio(given["press"]):
        dropped |= {"ratio", "budget"}
    elif "press" in given and ours(given["press"]).target_ratio:
        dropped.add("ratio")
    if given.get("recall") == 0:
        dropped.add("retriever")
    elif given.get("retriever") is not None and defaults.get("recall") == 0:
        dropped.add("recall")
    if any(given.get(name) is not None for name in FORMS):
        dropped |= {*FORMS}
    if any(given.get(name) is not None for name in SIZES):
        dropped |= {*SIZES}
    if "question" in given or "questions" in given:
        dropped |= {"question", "questions"}
    return {name: value for name, value in defaults.items() if name not in dropped} | dict(given)


def chosen_config(given: Mapping[str, Any]) -> CompressionConfig:
    """From the options of a call. If a size comes with no press, `resolve` has the last word on the press."""
    press, (ratio, budget, size), chosen = given.get("press"), map(given.get, SIZES), tuple[str, ...]()
    bits, codec = _form(given)
    if press is None and (ratio or (budget, size) != (None, None)):
        free_bits = size is not None and bits is None and given.get("cache") is None
        press, chosen = EVICTING, ("press", "bits") if free_bits else ("press",)
    if ratio is not None:
        check_ratio(ratio, "ratio")
        if (budget, size) != (None, None):
            raise ValueError(f"give ratio or {'budget' if size is None else 'max_cache_bytes'}, not both")
        if isinstance(press, BasePress) and _has_ratio(press) and ours(press).target_ratio:
            raise ValueError(f"give ratio ({ratio}) or the press's compression_ratio, not both")
        press = ours(press).with_ratio(ratio) if isinstance(press, BasePress) else press
    return CompressionConfig(press, budget, size, bits, codec, chosen=chosen)


def _form(given: Mapping[str, Any]) -> tuple[Any, Any]:
    """The bits and the codec. The built-in codec is given by its bits, and has kernels of its own."""
    bits, codec = map(given.get, FORMS)
    return (codec.bits, None) if type(codec) is BitsCodec and bits is None else (bits, codec)


def resolve(
    runner: Runner,
    config: CompressionConfig,
    token_ids: Sequence[int],
    context: CompressedContext | None = None,
    n_opening: int | None = None,
    n_more: int = 0,
    recall: int | None = 0,
) -> CompressionConfig:
    """Settle what the user has left to us, for a model and a text. Every way in calls this, and nothing below decides.

    The tokens follow the `context`, if there is one. It keeps the press that has acted on it, where that can go on.
    Of a conversation, the first `n_opening` tokens decide, so that all its turns agree. Under a ceiling, a question
    and its answer add `n_more` tokens, and ask to `recall` so many; None leaves that to us.
    """
    config, n_tokens = replace(config, reserved=0), len(token_ids) + (context.n_tokens if context else 0)
    if "press" in config.chosen:
        n_more = n_more if config.max_cache_bytes else 0
        config = _with_press(config, _default_press(runner, config, token_ids, context, n_opening, n_more))
        if context and has_unseen_images(runner, config, context):
            config = _with_press(config, _cheap(runner))
    return replace(config, reserved=_reserved(runner, config, n_tokens, context, recall))


def takes_any_length(runner: Runner, config: CompressionConfig) -> bool:
    """Whether `resolve` will move the keys of a text that outgrows the model's positions."""
    movable = runner.batched and all(spec.rope.known for spec in runner.specs)
    return movable and "press" in config.chosen and config.max_cache_bytes is not None


def _default_press(
    runner: Runner,
    config: CompressionConfig,
    token_ids: Sequence[int],
    context: CompressedContext | None,
    n_opening: int | None,
    n_more: int,
) -> BasePress:
    ids = [*context.token_ids, *token_ids] if context else token_ids
    count, free = len(ids) if n_opening is None else n_opening, (runner.position_limit or math.inf) - len(ids) - n_more
    if free < 0 and takes_any_length(runner, config) and not runner.has_grid(ids):
        return MOVING
    if free < REPLAY_ROOM or len(token_ids) > LONG_TEXT:
        return _cheap(runner)
    if context and context.chosen and context.kept < 1:
        return _revived(context)
    if count > LONG_TEXT:
        return _cheap(runner)
    suits = runner.batched and not (runner.holds_latents or runner.after_images(ids))
    if suits and config.max_cache_bytes is not None:
        ceiling = Ceiling(runner, _with_press(config, FITTING)).rounding(count)
        roomy = ceiling.budget(count, ceiling.tail(count)) >= 2 * LEAST_BUDGET  # its entries take more bytes
        suits = roomy and not ceiling.holds(count)
    return FITTING if suits else EVICTING


def _reserved(
    runner: Runner, config: CompressionConfig, n_tokens: int, context: CompressedContext | None, recall: int | None
) -> int:
    """The tokens of a ceiling that go to passages. A small one, or one that loses little, is better all entries."""
    if config.max_cache_bytes is None or recall == 0 or (recall is None and "press" not in config.chosen):
        return 0
    ceiling = Ceiling(runner, config)
    tail, size = ceiling.tail(n_tokens), ceiling.tokens(n_tokens)
    fits, kept = ceiling.rounding(n_tokens).budget(n_tokens, tail) / max(1, n_tokens), context.kept if context else 1
    if recall is not None:
        return max(0, min(recall, (size - LEAST_BUDGET - LEAST_TAIL) // 2)) if min(fits, kept) < 1 else 0
    lost_before = context is not None and kept < fits / 2 and allowance(context, None)  # under a smaller size
    lossy = lost_before or fits < (MUCH_LOST if config.needs & Needs.CONTEXT else LITTLE_LOST[False])
    return count if lossy and (count := min(RECALL_TOKENS, size // RECALL_SHARE)) >= LONGEST else 0


def with_default_ratio(press: Any) -> Any:
    """For a press that a command, a request or an evaluation names without any size."""
    return ours(press).with_ratio(ours(press).target_ratio or DEFAULT_RATIO) if _has_ratio(press) else press


def _cheap(runner: Runner) -> BasePress:
    return CHEAP.press if runner.holds_latents else CHEAP


def _with_press(config: CompressionConfig, press: BasePress) -> CompressionConfig:
    return replace(config, press=ours(press).with_ratio(config.ratio) if config.ratio else press)


def remembered_config(
    runner: Runner, context: CompressedContext, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
) -> CompressionConfig:
    """The press and the size that made the context, each unless another is given, and its codec or bits likewise."""
    config, (given, codec) = _remembered(context, defaults, explicit), _form(explicit)
    if "press" in config.chosen and has_unseen_images(runner, config, context):
        config = _with_press(config, _cheap(runner))
    if (given := parse_bits(given)) is None and codec is None and context.bits is None:
        codec = context.codec or config.codec
    if codec is not None:
        return replace(config, bits=given, codec=codec)
    bits = fewer(context.bits, given or config.bits)
    if given is not None and bits != given:
        warnings.warn(f"this context is rounded to {context.bits} bits already, so it gets {bits}", stacklevel=4)
    # Bits that the user has chosen, now or earlier, stay theirs.
    ours_before = context.bits is None or "bits" in context.chosen
    chosen = tuple(name for name in config.chosen if name != "bits" or (given is None and ours_before))
    return replace(config, bits=bits, codec=None, chosen=chosen)


def _remembered(
    context: CompressedContext, defaults: Mapping[str, Any], explicit: Mapping[str, Any]
) -> CompressionConfig:
    made = context.config
    if made is None or made.press is None:
        apply = made is None or "max_cache_bytes" in defaults or any(explicit.get(name) for name in SIZES)
        return chosen_config(merged(defaults if apply else {}, explicit))
    given = {name: explicit[name] for name in SIZES if explicit.get(name) is not None}
    sizes = given or {name: getattr(made, name) or None for name in SIZES}
    if made.chosen and "press" not in explicit:
        config = chosen_config(sizes)
        return config if config.press is None else _with_press(config, _revived(context))
    press = explicit["press"] if "press" in explicit else _revived(context)
    if "press" not in explicit and given and not (_has_ratio(press) and ours(press).chunkable):
        press = None
    takes_size = given or (_has_ratio(press) and not ours(press).target_ratio)
    return chosen_config({"press": press, **(sizes if takes_size else {})})


def _has_ratio(press: Any) -> bool:
    return getattr(ours(press), "has_ratio", False) is True


def _revived(context: CompressedContext) -> Any:
    """The press that made it, at a ratio of 0."""
    where, made = context.source or "this context", context.config or CompressionConfig()
    if not isinstance(made.press, StoredPress):
        return made.press if made.ratio is None else made.method.with_ratio(0.0)
    if isinstance(press := made.description, str):
        raise ValueError(f"{where} was made by a {press} that cannot be stored: give the press again, or press=None")
    try:
        return rebuild(press, where)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the press that made {where} cannot be rebuilt, so give it again: {error}") from error
