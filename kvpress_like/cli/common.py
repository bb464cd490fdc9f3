"""Options and helpers that the commands share. Nothing heavy is imported until a command runs."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from ..support.defaults import DEFAULT_RATIO
from ..support.namesakes import ours

Model = Annotated[str, typer.Option(help="A model's Hub id or folder, or a GGUF file.", show_default=False)]
GgufFile = Annotated[str | None, typer.Option(help="The name of a GGUF file in the repository that --model names.")]
WeightBits = Annotated[int | None, typer.Option(help="Round the weights to 8 or 4 bits as they load.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda:0, ..., or auto to spread the model. Default: the first accelerator.")
]
Dtype = Annotated[
    str | None,
    typer.Option(help="float32, bfloat16 or float16. Default: the checkpoint's."),
]
Attention = Annotated[
    str | None, typer.Option("--attn-implementation", help="The prefill's attention: sdpa, flash_attention_2 or eager.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the model's repository run its own code.")
]
OtherWeights = Annotated[
    bool, typer.Option("--allow-other-weights", help="Use a saved context although other weights have made it.")
]
PressName = Annotated[
    str | None,
    typer.Option("--press", help="A name from `kvpress-like presses`, or file.py:Class. Default: the best known."),
]
PressOptions = Annotated[
    list[str] | None, typer.Option("--press-option", help="An argument of the press, as NAME=VALUE. Repeatable.")
]
Ratio = Annotated[
    float | None, typer.Option(help=f"The fraction of the cache to remove. With a press: {DEFAULT_RATIO}.")
]
Budget = Annotated[int | None, typer.Option(help="The mean entries a head to keep, in place of a ratio.")]
MaxCacheBytes = Annotated[
    str | None, typer.Option(help="The most memory that the cache may take, such as 20MB, in place of a ratio.")
]
Bits = Annotated[
    str | None,
    typer.Option(help="Store entries in 2 to 8 bits, or keys and values apart as 6,4. With any press or none."),
]
ChunkSize = Annotated[
    int | None,
    typer.Option("--prefill-chunk-size", help="Press after each chunk of this many tokens, to bound memory."),
]

stderr = Console(stderr=True, markup=False, highlight=False)


class StageBars(Progress):
    """The pipeline's `progress` callback: a bar for each stage, on a terminal only."""

    def __init__(self) -> None:
        super().__init__(console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal)

    def __call__(self, stage: str, done: int, total: int) -> None:
        task = next((task.id for task in self.tasks if task.description == stage), None)
        self.update(self.add_task(stage) if task is None else task, completed=done, total=total)


def say(kind: str, message: Any) -> None:
    stderr.print(f"{kind}: {' '.join(str(message).split())}", soft_wrap=True)


def press_options(pairs: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE pairs, the values read as JSON where they are JSON (0.5, true, [1, 2]) and else as text."""
    options = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"--press-option takes NAME=VALUE, not {pair!r}")
        try:
            parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except (json.JSONDecodeError, RecursionError):
            parsed = value
        options[name.strip().replace("-", "_")] = parsed
    return options


def choose_press(
    name: str | None,
    ratio: float | None,
    budget: int | None,
    pairs: list[str] | None = None,
    max_cache_bytes: str | int | None = None,
) -> Any:
    """The named press at its ratio, which is the default one if no size is given. With no name the pipeline chooses."""
    from ..compress.limits import check_config
    from ..compress.options import PrefillOptions
    from ..config import with_default_ratio
    from ..kv.config import CompressionConfig
    from ..presses.own import build_press
    from ..support.checks import check_int, check_number, check_size

    if ratio is not None and budget is not None:
        raise ValueError("give --ratio or --budget, not both")
    if max_cache_bytes is not None:
        check_size("--max-cache-bytes", max_cache_bytes)
        if ratio is not None or budget is not None:
            raise ValueError(f"give --max-cache-bytes or --{'budget' if ratio is None else 'ratio'}, not both")
    if name is None:
        if pairs:
            raise ValueError("--press-option needs --press, to say which press it is for")
        check_number("--ratio (the fraction removed)", ratio or 0, 0, 1, "[)")
        check_int("--budget", 1 if budget is None else budget, 1)
        return None
    options = press_options(pairs)
    if ratio is not None and "compression_ratio" in options:
        raise ValueError("give --ratio or --press-option compression_ratio, not both")
    ratio = options.pop("compression_ratio", ratio)
    press = build_press(name, ratio, **options)
    if max_cache_bytes is not None:
        check_config(CompressionConfig(press, None, max_cache_bytes), PrefillOptions())
    elif budget is not None:
        check_int("--budget", budget, 1)
        if press is None:
            raise ValueError("no_press takes no budget")
        unsized = ours(press).with_ratio(0.0)  # refuses a press that has no ratio, before the model loads
        if ratio:
            raise ValueError("give --budget or --press-option compression_ratio, not both")
        press = unsized
    elif ratio is None:
        press = with_default_ratio(press)
    return press


def open_pipeline(
    model: str,
    device: str | None = None,
    dtype: str | None = None,
    attention: str | None = None,
    trust_remote_code: bool = False,
    gguf_file: str | None = None,
    weight_bits: int | None = None,
) -> Any:
    from transformers.utils import logging

    from ..frontend.loading import load_pipeline

    if not stderr.is_terminal:
        logging.disable_progress_bar()
    return load_pipeline(
        model, device, dtype, attention, trust_remote_code, gguf_file=gguf_file, weight_bits=weight_bits
    )
