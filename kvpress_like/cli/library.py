"""`compress FOLDER`: a knowledge base, which an earlier output is the start of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import chosen_config
from ..engine.adopting import check_maker
from ..frontend.documents import differences, is_updatable
from ..kv.context import CompressedContext
from .common import stderr


def library(
    pipe: Any, files: Mapping[str, str], output: Path, reading: Mapping[str, Any], options: Mapping[str, Any]
) -> CompressedContext | None:
    """None if this model or these options need the files as one text."""
    if "max_context_length" in reading or pipe.engine.why_not_apart(chosen_config(reading)):
        return None
    earlier = _earlier(pipe, output, reading, bool(options["enable_thinking"]))
    if earlier is None:
        return pipe.compress(documents=files, **reading, **options)
    changes = differences(pipe.engine, earlier, files)
    n_read = sum(text is not None for text in changes.values())
    stderr.print(f"Updating {output}: {n_read} of {len(files)} files to read, {len(changes) - n_read} to remove.")
    own = {
        name: value
        for name, value in {**reading, **options}.items()
        if name in ("seed", "progress", "prefill_chunk_size")
    }
    return pipe.update(earlier, changes, **own) if changes else earlier


def _earlier(pipe: Any, output: Path, reading: Mapping[str, Any], thinking: bool) -> CompressedContext | None:
    """What the output holds, if this model has made it and no flag asks for something else."""
    try:
        context = CompressedContext.load(output)
        check_maker(context, pipe.engine.identity)
    except (FileNotFoundError, ValueError):
        return None
    if context.config is None or not is_updatable(context) or context.enable_thinking != thinking:
        return None
    asked = chosen_config(reading)
    old, new = context.config.as_json(), asked.remembered().as_json()
    same = old | {"press": new["press"]} == new if asked.chosen else old == new
    return context if not reading or (same and ("bits" in asked.chosen or asked.bits == context.bits)) else None
