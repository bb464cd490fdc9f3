"""What cannot be compressed. It is refused before the model does any work."""

from collections.abc import Sequence

from ..kv.codec import Codec
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.entries import PLACE
from ..kv.needs import Needs
from ..model.runner import Runner
from ..prefill import Prefill
from ..support.checks import check_int, check_type
from .ceiling import Ceiling, sized
from .method import Method
from .options import PrefillOptions

TOO_LONG = (
    "give max_cache_bytes and no press, truncate it with max_context_length, or read it in chunks with "
    "KeyRerotationPress, a budget and prefill_chunk_size"
)
OUTLAST = (
    "With max_cache_bytes and no press, or KeyRerotationPress, an answer or a chat can outlast the model's positions"
)
REPLAY_ROOM = 96  # the positions that a press needs after a text, to read it again


def check_config(config: CompressionConfig, options: PrefillOptions) -> None:
    """Refuse arguments that make no sense together, whatever the model and the text."""
    press, name = config.method, type(config.press).__name__
    if press is not None:
        check_type("press", press, Method, "a press such as SnapKVPress(0.5), or None")
        press.validate_all()
    if config.codec is not None:
        check_type("codec", config.codec, Codec, "a codec such as KIVICodec(), or None")
        config.codec.validate()
        if config.bits is not None or options.cache is not None:
            raise ValueError(f"give {'cache' if config.bits is None else 'bits'} or codec, not both")
        if config.max_cache_bytes is not None:
            raise ValueError(
                "a codec's bytes are known only once it has run: give a ratio or a budget, not max_cache_bytes"
            )
    sizes = {"budget": config.budget, "max_cache_bytes": config.max_cache_bytes}
    if None not in sizes.values():
        raise ValueError("give budget or max_cache_bytes, not both")
    for option, size in sizes.items():
        if size is None:
            continue
        check_int(option, size, 1)
        if press is None:
            raise ValueError(f"{option} needs a press to choose the entries, such as press=SnapKVPress()")
        if option == "max_cache_bytes" and not (press.has_ratio and press.chunkable):
            why = "needs the whole context at once" if press.has_ratio else "has no compression_ratio to set"
            raise ValueError(f"{name} {why}, so it cannot keep to max_cache_bytes: use a press such as SnapKVPress()")
        press.with_ratio(0.0)
        if ratio := press.target_ratio:
            raise ValueError(f"give {option} ({size}) or the press's compression_ratio ({ratio}), not both")
    if options.chunk_size is not None:
        check_int("prefill_chunk_size", options.chunk_size, 1)
        if not config.chunkable:
            raise ValueError(f"{name} needs the whole context at once: leave out prefill_chunk_size")


def check_length(
    runner: Runner, config: CompressionConfig, options: PrefillOptions, n_tokens: int, base: CompressedContext | None
) -> int:
    """Gives the position that the question will start from, at the latest. `n_tokens` counts those of the `base`."""
    if config.max_cache_bytes is not None:
        Ceiling(runner, config).check(n_tokens)
    config, options = sized(runner, config, options, n_tokens)
    start, n_new = (0, n_tokens) if base is None else (base.next_position, n_tokens - base.n_tokens)
    end, needed = reach(config, options.chunk_size, n_tokens, start, n_new)
    if (limit := runner.position_limit) is not None and needed > limit:
        raise ValueError(
            f"the context has {n_tokens} tokens and needs {needed} positions, but the model has {limit}: {TOO_LONG}"
        )
    return end


def reach(config: CompressionConfig, chunk_size: int | None, n_tokens: int, start: int, n_new: int) -> tuple[int, int]:
    """The position that a read from `start` ends at, and the highest on its way. Keys that are moved need fewer."""
    budget, plain = config.final_budget(n_tokens), start + n_new
    end = min(plain, budget) if budget is not None and config.needs & Needs.NEW_POSITIONS else plain
    return end, min(plain, max(start, end) + (chunk_size or plain))


def check_first_replay(sized: CompressionConfig, unread: Prefill, chunk_size: int | None) -> None:
    """Refuse a text that would leave its press no positions to replay it at."""
    count = len(unread.token_ids)
    moves = sized.needs & Needs.NEW_POSITIONS and count > (chunk_size or count)
    if count and sized.needs & Needs.CONTEXT and not moves:
        press = sized.at(count)
        if not press.has_ratio or press.target_ratio:
            press.check_room(unread)


def check_grid(runner: Runner, config: CompressionConfig, token_ids: Sequence[int]) -> None:
    """Refuse what needs one position for each token, if an image's tokens stand in rows and columns."""
    if not runner.has_grid(token_ids):
        return
    if any(spec.window is not None for spec in runner.specs):
        raise ValueError(
            f"{type(runner.model).__name__} takes no images with use_sliding_window: its windows count tokens, and "
            f"an image's tokens share their positions"
        )
    if config.needs & Needs.NEW_POSITIONS:
        raise ValueError(
            f"{type(config.press).__name__} moves keys to new positions, and this model gives an image's tokens a "
            f"row and a column: use a press that leaves them in place"
        )


def check_unseen_images(runner: Runner, config: CompressionConfig, context: CompressedContext) -> None:
    if has_unseen_images(runner, config, context):
        raise ValueError(
            f"{type(config.press).__name__} would have to read this context's images again, and they are gone: "
            f"compress the images with it in the first place, or give a press such as SnapKVPress"
        )


def has_unseen_images(runner: Runner, config: CompressionConfig, context: CompressedContext) -> bool:
    """Whether the press would have to read the context's images again, of which only the entries are left."""
    end = runner.after_images(context.token_ids) if config.needs & Needs.CONTEXT or config.takes_notes else 0
    marked = end and any(one.marks.keys() - {PLACE} for one in context.layers.first.values())
    return bool(end) and not (marked and end <= context.n_pressed and same_press(config, context))


def same_press(config: CompressionConfig, context: CompressedContext) -> bool:
    """Whether the context was made by this press, at any ratio."""
    return config.description == (context.config or CompressionConfig()).description
