"""Compaction: pressing a context again, so that it is at its size and has room for more."""

from dataclasses import replace

from ..inputs.prompts import ContextPrompt
from ..kv.bits import fewer
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..model.runner import Runner
from ..prefill import Prefill
from .ceiling import CHUNK, LEAST_BUDGET, LONGEST_TAIL, TAIL_SHARE
from .compressor import Compressor, Plan, lacks_notes
from .contexts import closed, held_by
from .encoding import encoded
from .limits import OUTLAST
from .pressing import for_presses, mean_length
from .rereading import press_again


def compacted(
    compressor: Compressor,
    context: CompressedContext,
    room: int = 0,
    n_prompt: int | None = None,
    earlier: CompressedContext | None = None,
) -> CompressedContext:
    """At its size, less the `room` of so many tokens.

    `n_prompt` is where the answer begins, if the context ends with part of one. `earlier` is the context that it has
    grown from: see `press_again`.
    """
    runner, config = compressor.runner, compressor.config
    with for_presses(runner.device):
        roomy = replace(compressor, options=replace(compressor.options, room=room))
        plan = roomy.plan(ContextPrompt((), context.closing), context)
        context, sized = plan.context, plan.sized
        over = _is_over(roomy, plan, _length(runner, context), context.n_pressed)
        narrows = compressor.narrows(context, sized.bits if over else fewer(context.bits, config.bits))
        if over or narrows or lacks_notes(plan):
            plan = replace(plan, context=encoded(runner, context, None))
            prefill = compressor.opened(plan, n_prompt, earlier)
            if _is_over(roomy, plan, mean_length(prefill), prefill.start):
                prefill = press_again(prefill, sized, earlier)
            context = compressor.closed(plan, prefill)
        return encoded(runner, within(compressor, context, room, n_prompt), config.codec)


def within(
    compressor: Compressor, context: CompressedContext, room: int = 0, n_prompt: int | None = None
) -> CompressedContext:
    """Pressed further if it passes the ceiling: a press may round its budget up, or store more for each entry."""
    budget, ceiling, press = context.n_tokens, compressor.ceiling, compressor.config.press
    while ceiling is not None and (missing := min(room, 1 + room * 3 // 4) - ceiling.room(context)) > 0:
        context = held_by(compressor.runner, context)
        prefill = compressor.prefill(context, context.next_position, n_prompt)
        if (budget := min(budget, int(mean_length(prefill))) - ceiling.entries_for(missing, context)) < 1:
            raise ValueError(
                f"{type(press).__name__} cannot bring this context of {context.nbytes} bytes under "
                f"max_cache_bytes={ceiling.max_bytes}: raise it, or use another press"
            )
        with for_presses(compressor.runner.device):
            context = closed(context, press_again(prefill, CompressionConfig(press, budget, bits=context.bits)))
    return context


def after_turn(compressor: Compressor, before: CompressedContext, grown: CompressedContext) -> CompressedContext:
    """`grown` is `before` and a turn. Under a budget or a ratio, the turn stays whole if it takes at most half.

    As under a ceiling, a compaction then makes room for the next turns too.
    """
    turn, budget = grown.token_ids[before.n_tokens :], compressor.config.final_budget(grown.n_tokens)
    if compressor.ceiling or budget is None or not len(turn) * 2 <= budget < _length(compressor.runner, grown):
        return compacted(compressor, grown, earlier=before)
    spare = budget - len(turn) - max(before.n_pinned, compressor.options.n_pinned) - LEAST_BUDGET
    history = compacted(compressor, before, room=len(turn) + max(0, min(spare // TAIL_SHARE, LONGEST_TAIL)))
    with for_presses(compressor.runner.device):
        return compacted(compressor, compressor.added(history, turn, CHUNK, history.n_pressed))


def check_compactions(compressor: Compressor, end: int) -> None:
    """Refuse a sequence that would leave its press no positions to replay at, if compacted at position `end`."""
    if compressor.config.press is not None and not compressor.config.needs & Needs.NEW_POSITIONS:
        prefill = Prefill(
            compressor.runner, compressor.backend, compressor.prompts, range(end), [], max(0, end - CHUNK)
        )
        try:
            compressor.config.method.check_room(prefill)
        except ValueError as error:
            raise ValueError(f"{error}, or lower max_new_tokens. {OUTLAST}") from None


def _length(runner: Runner, context: CompressedContext) -> float:
    """`mean_length`, without opening the context."""
    return context.layers.mean_length(runner.specs[i].index for i in runner.pressed)


def _is_over(compressor: Compressor, plan: Plan, length: float, n_pressed: int) -> bool:
    if compressor.ceiling is not None:
        return compressor.ceiling.room(plan.context) < compressor.options.room
    budget = plan.sized.in_windows(compressor.runner.pressed_windows).budget
    slack = compressor.config.budget is None  # a ratio over all heads leaves a fraction of an entry more in each
    return plan.sized.press is not None and (n_pressed < plan.n_tokens if budget is None else length > budget + slack)
