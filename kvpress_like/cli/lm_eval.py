"""`lm-eval`: lm-evaluation-harness's own command, with a compressed cache."""

import json
import sys
from typing import Annotated, Any
from unittest import mock

import typer

from ..support.namesakes import ours
from . import common


def lm_eval(
    others: typer.Context,
    model: common.Model,
    press: common.PressName = None,
    ratio: common.Ratio = None,
    budget: common.Budget = None,
    max_cache_bytes: common.MaxCacheBytes = None,
    bits: common.Bits = None,
    press_option: common.PressOptions = None,
    prefill_chunk_size: Annotated[
        int | None, typer.Option(help="Press after each chunk of this many tokens. In a rolling task, 64 by default.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(help="Cut longer prompts at their start. Default: the model's.")
    ] = None,
    device: common.Device = None,
    dtype: common.Dtype = None,
    attention: common.Attention = None,
) -> None:
    """Run lm-evaluation-harness with a press. All other arguments, such as --tasks and --limit, are lm-eval's."""
    from ..evaluation.extras import require

    require("lm_eval", "lm-eval")
    from lm_eval.__main__ import cli_evaluate

    from ..evaluation.lm_eval_model import NAME

    # lm-eval writes these into its results, so the press goes by its name.
    settings: dict[str, Any] = {"pretrained": model, "dtype": dtype, "attn_implementation": attention}
    settings |= {"ratio": ratio, "budget": budget, "max_cache_bytes": max_cache_bytes, "bits": bits}
    settings |= {"prefill_chunk_size": prefill_chunk_size, "max_length": max_length}
    if (chosen := common.choose_press(press, ratio, budget, press_option, max_cache_bytes)) is not None:
        settings |= {"press": press, "press_options": common.press_options(press_option)}
        settings["press_options"].pop("compression_ratio", None)
        settings["ratio"] = ours(chosen).target_ratio if ours(chosen).has_ratio else None
    model_args = {name: value for name, value in settings.items() if value is not None}
    own = [
        "--model",
        NAME,
        "--model_args",
        json.dumps(model_args),
        "--device",
        device or "default",
        "--batch_size",
        "auto",
    ]
    with mock.patch.object(sys, "argv", ["kvpress-like lm-eval", "run", *own, *others.args]):
        cli_evaluate()
