"""Loading a pipeline from the settings of a command line."""

import re
from typing import Any

import torch
from transformers import pipeline

from ..registration import TASK


def load_pipeline(
    model: str,
    device: str | None = None,
    dtype: str | None = None,
    attn_implementation: str | None = None,
    trust_remote_code: bool = False,
    **model_kwargs: Any,
) -> Any:
    """The pipeline, from settings as a command line gives them. `device="auto"` spreads the model with accelerate."""
    if dtype not in (None, "auto", "float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be auto, float32, bfloat16 or float16, not {dtype!r}")
    if device not in (None, "auto"):
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"device {device!r} cannot be used: {error}") from error
    if attn_implementation is not None:
        model_kwargs["attn_implementation"] = attn_implementation
    place = {"device_map": "auto"} if device == "auto" else {"device": device}
    # `pipeline` hands these to each `from_pretrained` itself.
    hub = {name: model_kwargs.pop(name) for name in ("revision", "token", "local_files_only") if name in model_kwargs}
    try:
        return pipeline(
            TASK,
            model=model,
            dtype=dtype or "auto",
            trust_remote_code=trust_remote_code,
            model_kwargs=model_kwargs,
            **place,
            **hub,
        )
    except OSError as error:
        raise OSError(f"cannot load the model {model!r}: {error}") from error
    except ValueError as error:
        # Transformers keeps no cause, but quotes the traceback of each of its attempts. The reason ends the last.
        reason = re.split(r'(?m)^  File ".*\n(?:    .*\n)*', str(error))[-1].strip()
        raise ValueError(f"cannot load the model {model!r}: {reason}") from error
