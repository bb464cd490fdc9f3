"""A shadow: a copy of the model's module tree that shares its weights, so that the user's model is never changed."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..internals.pytorch import copy_module, global_hooks, hooks_of, replace_buffers, tree_leaves, uncompiled
from ..internals.transformers import set_attention_name


class OurHooks:
    """Hooks that are methods of a subclass are not the user's, and stay out of shadows."""


def shadow_of(model: Any, attention: str | None = None, verify: Callable[[], None] | None = None) -> Any:
    """The model in evaluation mode, with its own modules, hooks and configs, and with `attention` if one is named.

    `verify` is called once a hook of the user's has changed something, and again until it returns.
    """
    copies: dict[int, Any] = {}
    unverified, heads = ([], []) if verify is None else ([verify], [unwrapped(model), model.get_output_embeddings()])

    def hook_copy(module: nn.Module, hook: Any) -> Any:
        if isinstance(getattr(hook, "__self__", None), OurHooks):
            return None
        # PyTorch's own hooks set attributes on the module that is about to run.
        library = getattr(hook, "__module__", "").startswith(("torch.", "transformers."))
        return hook if library else functools.partial(_run_hook, hook, module, module in heads, unverified)

    def config_copy(config: Any) -> Any:
        if id(config) not in copies:
            own = copies[id(config)] = copy.copy(config)
            vars(own).update({k: config_copy(v) for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)})
            if attention is not None:
                set_attention_name(own, attention)
        return copies[id(config)]

    def module_copy(module: nn.Module) -> nn.Module:
        if id(module) in copies:
            return copies[id(module)]
        own = copies[id(module)] = copy_module(module, module_copy, functools.partial(hook_copy, module))
        state = vars(own)
        for name, value in state.items():
            if isinstance(value, PreTrainedConfig):
                state[name] = config_copy(value)
            elif "forward" in name or isinstance(value, types.MethodType | functools.partial):
                state[name] = _rebound(value, copies)
        state["training"] = False
        if follows_length(own):
            replace_buffers(own, torch.clone)
        return own

    with torch.inference_mode(False):
        return module_copy(model)


def follows_length(module: nn.Module) -> bool:
    """Whether it is a rotary module that rewrites its frequencies as it runs."""
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


def _run_hook(hook: Any, module: nn.Module, head: bool, unverified: list[Any], _: nn.Module, *given: Any) -> Any:
    """A user's hook gets the module that it was put on, which it may know by its identity."""
    logits = getattr(given[-1], "logits", given[-1])
    if head and isinstance(logits, Tensor) and logits.shape[1] == 1:  # one token's, just as `generate` shows them
        unverified = []
    before = [(one, one.clone()) for one in tree_leaves(given) if isinstance(one, Tensor)] if unverified else []
    result = hook(module, *given)
    for verify in list(unverified):
        now = [one for one in tree_leaves(given) if isinstance(one, Tensor)]
        same = len(now) == len(before) and all(a is b and a.equal(old) for a, (b, old) in zip(now, before, strict=True))
        if result is not None or not same:
            verify()
            unverified.clear()
    return result


def _rebound(value: Any, copies: dict[int, Any], depth: int = 8) -> Any:
    """A replaced forward is tied to its module, by accelerate or a wrapper. Left so, it would run the original."""

    def inner(part: Any) -> Any:
        return _rebound(part, copies, depth - 1) if depth else part

    value = uncompiled(value)
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(inner(value.__func__), inner(value.__self__))
    if isinstance(value, functools.partial):
        keywords = {name: inner(one) for name, one in value.keywords.items()}
        rebound = functools.partial(inner(value.func), *map(inner, value.args), **keywords)
        vars(rebound).update({name: inner(one) for name, one in vars(value).items()})
        return rebound
    if not isinstance(value, types.FunctionType):
        return value

    def cell(old: types.CellType) -> types.CellType:
        """The same cell where possible, since the function may assign to it."""
        same = old == types.CellType() or (new := inner(old.cell_contents)) is old.cell_contents
        return old if same else types.CellType(new)

    defaults, closure = tuple(map(inner, value.__defaults__ or ())), tuple(map(cell, value.__closure__ or ()))
    function = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, closure)
    function.__kwdefaults__ = {name: inner(one) for name, one in (value.__kwdefaults__ or {}).items()}
    vars(function).update(vars(value))
    return function


def foreign_code(model: nn.Module) -> str | None:
    """The first hook or replaced forward that a user has put on the model."""
    if global_hooks():
        return "there is a global forward hook"
    for name, module in model.named_modules():
        hooks = (hook for hook in hooks_of(module) if not isinstance(getattr(hook, "__self__", None), OurHooks))
        # Transformers leaves hooks of its own behind, which are idle unless asked for hidden states.
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            return f"{name or 'the model'} has a forward hook"
        if "forward" in vars(module):
            return f"the forward of {name or 'the model'} has been replaced"
    return None


def unwrapped(model: Any) -> Any:
    """The Transformers model inside a wrapper such as PEFT's."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def body_of(model: Any) -> Any:
    """The model without its output head."""
    model = unwrapped(model)
    body = model.base_model
    return getattr(model, "model", body) if body is model else body  # some name a prefix that they do not have
