"""What cannot be answered."""

import warnings
from collections.abc import Sequence

from ..compress.limits import OUTLAST
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..model.runner import Runner
from .cache import SequenceCeiling
from .params import SamplingParams


def check_sequence(
    runner: Runner,
    start: int,
    prompt: Sequence[int],
    params: SamplingParams,
    supports_rollback: bool = True,
    ceiling: SequenceCeiling | None = None,
) -> None:
    """Refuse a question that cannot be answered after a context that ends at position `start`."""
    if not prompt:
        raise ValueError("the question, the template's closing and answer_prefix are all empty")
    if params.prompt_lookup_num_tokens and not supports_rollback:
        raise ValueError(
            f"prompt_lookup_num_tokens cannot be used with {type(runner.model).__name__}, whose recurrent state "
            f"cannot take back a rejected draft"
            if runner.mixers
            else "prompt_lookup_num_tokens cannot be used with a decode-time press or on a Transformers Cache"
        )
    limit, budget = runner.position_limit, params.max_new_tokens
    needed = start + len(prompt) + budget
    moved = ceiling is not None and ceiling.compressor.config.needs & Needs.NEW_POSITIONS
    if limit is not None and needed > limit and not moved:
        room = limit - len(prompt) - budget
        remedy = f"lower max_new_tokens or pass max_context_length={room}" if room > 0 else "lower max_new_tokens"
        raise ValueError(
            f"the context ({start} tokens), the question ({len(prompt)}) and max_new_tokens ({budget}) need "
            f"{needed} positions, but the model has {limit}: {remedy}. {OUTLAST}"
        )


def warn_of_longrope(runner: Runner, context: CompressedContext, end: int) -> None:
    switch = runner.rope_lengths.long_above
    if switch is not None and not context.rope_length and end > switch:
        warnings.warn(
            f"this model changes its RoPE frequencies after {switch} tokens, and the context was read with the "
            f"short ones: an answer that runs past that position may be poor",
            stacklevel=2,
        )
