"""`with press(model):`, and the `forward_hook` that every press has."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from ...compress.method import Method, Staged
from ...compress.pressing import PER_LAYER
from ...inputs.prompts import Prompts
from ...kv.needs import Needs
from ...model.architecture import per_architecture
from ...model.cache import cache_in
from ...model.parity import examine
from ...model.runner import ModelInfo, Runner, own_settings
from ...support.namesakes import theirs
from ...utils import extract_keys_and_values
from .hooks import ModelHooks, opened, run_hook
from .intercept import this_thread
from .layer_call import settle
from .layers import refill
from .model_call import PressScope


@contextmanager
def pressing(press: Method, model: Any, tokenizer: Any = None) -> Iterator[None]:
    press.validate_all()
    if press.needs & Needs.WINDOWS:
        raise ValueError(
            f"{type(press).__name__} cannot be used in a `with` block: use the pipeline, with cache=DynamicCache() "
            f"if the model is to go on from the result"
        )
    hooks = ModelHooks.on(model)
    runner = Runner(model, _examined(model)) if hooks is None else hooks.runner
    runner.warn_if_all_windows()
    runner.warn_if_expanded("`with press(model)` presses the model's own cache head by head")
    press.post_init_from_model(runner.model)
    scope = PressScope(
        theirs(press), lambda: Prompts(tokenizer) if tokenizer else _prompts_in(model.config.name_or_path)
    )
    with opened(runner, model, scope):
        yield
    settle(scope)


@per_architecture
def _examined(model: Any, device: torch.device) -> ModelInfo:
    """A loop enters a block for each sample, and must not pay for a parity check each time."""
    info = examine(model, device)
    info.check_pressable(model)
    return info


class _NoTokenizer:
    """Stands in until a press turns out to need one."""

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise ValueError(
            "this press needs the model's tokenizer, and none was found: use `with press(model, tokenizer)`"
        )


def _prompts_in(folder: str) -> Any:
    try:
        return _loaded_prompts(folder)
    except (OSError, ValueError):  # which the cache does not remember, since the Hub may be back next time
        return _NoTokenizer()


@functools.lru_cache(4)
def _loaded_prompts(folder: str) -> Any:
    if Path(folder).is_file():
        from ...model.weights.gguf_file import GgufFile

        return Prompts(GgufFile(Path(folder)).tokenizer())
    tokenizer = AutoTokenizer.from_pretrained(folder) if folder else None
    # From a folder without tokenizer files, Transformers makes one that knows only special tokens.
    return Prompts(tokenizer) if tokenizer and tokenizer.encode("a", add_special_tokens=False) else _NoTokenizer()


def forward_hook(press: Method, module: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Press the cache of the attention block that has just run."""
    if (call := this_thread.call) is None or (latest := call.latest) is None:
        _press_unaided(press, module, kwargs, output)
    elif latest.pressable:
        latest.reconcile(module)
        if isinstance(press, Staged) and any(inner.overrides("forward_hook") for inner in press.family()[1:]):
            for stage in press.stages(call.prefilling):
                output = run_hook(stage, module, (), kwargs, output)
        elif press.needs & (PER_LAYER | Needs.CONTEXT if call.prefilling else Needs.STEPS):
            with torch.no_grad(), own_settings(call.device):
                latest.press(press)
    return output


def _press_unaided(press: Any, module: Any, kwargs: dict[str, Any], output: Any) -> None:
    """For a press whose own `__call__` has put this hook on the model, so that ours have seen nothing."""
    hidden, cache = kwargs["hidden_states"], cache_in(kwargs)
    layer = cache.layers[module.layer_idx]
    if layer.get_seq_length() != hidden.shape[1] or layer.is_sliding:
        return
    kwargs = {"past_key_values": cache, "cache_position": torch.arange(hidden.shape[1], device=hidden.device), **kwargs}
    result = press.compress(module, hidden, *extract_keys_and_values(cache, module.layer_idx), output[1], kwargs)
    if vars(module).pop("masked_key_indices", None) is not None:
        raise ValueError(f"to evict head by head, {type(press).__name__}.__call__ must enter super().__call__(model)")
    refill(layer, *result)
