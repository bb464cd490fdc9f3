"""The hooks that follow a model's own calls while a `PressScope` is open on it."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...internals.pytorch import hooks_of
from ...kv.needs import Needs
from ...model.attention import Call
from ...model.blocks import Rotary
from ...model.cache import cache_in
from ...model.runner import Runner
from ...model.shadow import OurHooks, unwrapped
from ...support.namesakes import ours
from .intercept import intercept, this_thread, withdraw
from .layer_call import LayerCall, finish
from .model_call import ModelCall, PressScope

_lock = threading.Lock()


class ModelHooks(OurHooks):
    """One set for each model, shared by all the scopes that are open on it."""

    def __init__(self, runner: Runner, model: Any) -> None:
        self.runner, self.scopes, self.on_shadow = runner, list[PressScope](), model is not runner.model
        self.blocks = {model.get_submodule(spec.name): i for i, spec in enumerate(runner.specs)}
        parts = runner.specs[0].name.split(".")
        above = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
        self.entries = [module for module in above if isinstance(module, PreTrainedModel)]
        """The modules that a caller may call, outermost first."""
        self.handles = []
        for module in self.entries:
            self.handles.append(module.register_forward_pre_hook(self._begin, with_kwargs=True))
            self.handles.append(module.register_forward_hook(self._end, always_call=True))
        for block in self.blocks:
            self.handles.append(block.register_forward_pre_hook(self._before, with_kwargs=True))
            self.handles.append(block.register_forward_hook(self._after, with_kwargs=True))
        self.lent = [block for block in self.blocks if not hasattr(block, "rotary_emb")]

    @staticmethod
    def on(model: Any) -> ModelHooks | None:
        owners = (getattr(hook, "__self__", None) for hook in hooks_of(unwrapped(model)))
        return next((owner for owner in owners if isinstance(owner, ModelHooks)), None)

    def lend_rotaries(self) -> None:
        """kvpress's hooks expect `module.rotary_emb`."""
        for block in self.lent:
            if "rotary_emb" not in vars(block) and (rotary := self.runner.rotary(self.blocks[block])) is not None:
                vars(block)["rotary_emb"] = Rotary(rotary, block)

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for block in self.lent:
            vars(block).pop("rotary_emb", None)

    def withdraw(self) -> None:
        """After a call that has failed between a block's start and its attention."""
        for block in self.blocks:
            withdraw(block)

    def own_scopes(self) -> list[PressScope]:
        """This thread's. On a user's model one without any, such as a streamer's worker, takes the latest thread's."""
        scopes = list(self.scopes)
        threads = [] if self.on_shadow else [scope.thread for scope in scopes]
        thread = threading.get_ident() if threading.get_ident() in threads or not threads else threads[-1]
        return [scope for scope in scopes if scope.thread == thread]

    # The defaults serve another thread's call that meets a hook while it is half added or half removed.
    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if kwargs is None or not (scopes := self.own_scopes()):
            return None
        if this_thread.call is not None and this_thread.call.module in self.entries[: self.entries.index(module)]:
            return None
        names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
        inputs = dict(zip(names, args, strict=False)) | kwargs
        if inputs.get("input_ids") is None and inputs.get("inputs_embeds") is None:
            return None
        call = this_thread.call = ModelCall(self.runner, scopes, module, inputs)
        if call.prefilling and call.presses and not self.on_shadow and _scores_in_one_pass(module, inputs, call):
            warnings.warn(
                "a press acts after each layer has attended, so the logits of this call are those of the uncompressed "
                "model. To score under a press, prefill the context in one call and give the continuation in a second, "
                "with the same past_key_values",
                stacklevel=2,
            )
        return ((), inputs | call.changes) if call.changes else None

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        if (call := this_thread.call) is None or call.module is not module:
            return
        this_thread.call, call.latest, call.shared = call.outer, None, {}
        if output is None:  # the call has failed
            self.withdraw()
        elif call.cache is not None:
            for press in call.finishers.values():
                call.scope.report.update(finish(call, press))
            call.close()

    def _before(self, block: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if (call := this_thread.call) is None or call.module not in self.entries:
            return
        call.latest = None
        if call.cache is None:  # the model has made its own
            call.cache = cache_in(kwargs)
        if call.cache is None and call.presses:
            raise ValueError("inside `with press(model)` the model needs a cache to compress: leave use_cache on")
        given = {**kwargs, "hidden_states": args[0]} if args else kwargs

        def attend(attention: Call, own: Callable[..., Any]) -> Any:
            attention.block_kwargs = {**given, "cache": call.cache}
            call.latest = LayerCall(call, self.blocks[block], call.cache, attention)
            return call.latest.attend(own)

        if call.cache is not None:
            intercept(block, attend)

    def _after(self, block: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        if withdraw(block) is not None:
            raise ValueError(f"{type(block).__name__} did not look up its attention: try attn_implementation='sdpa'")
        if (call := this_thread.call) is None or call.module not in self.entries or (latest := call.latest) is None:
            return None
        if call.prefilling:
            call.scope.progress("prefill", call.count * (latest.i + 1) // len(self.blocks), call.count)
        # In place, so that hooks which a press has added itself see these too.
        kwargs.setdefault("hidden_states", latest.call.block_kwargs["hidden_states"])
        kwargs.setdefault("cache_position", torch.arange(call.seen, call.columns, device=call.device))
        kwargs["past_key_values"] = kwargs["cache"] = call.cache
        if not latest.pressable:
            return None
        if call.scope.layer_calls is not None:
            call.scope.layer_calls.append((block, latest))
        for press in call.presses:
            output = run_hook(press, block, args, kwargs, output)
        return output


def _scores_in_one_pass(module: Any, inputs: dict[str, Any], call: ModelCall) -> bool:
    """It asks for a loss, or for every token's logits with no cache to go on from, as lm-evaluation-harness does."""
    every_token = module.get_output_embeddings() is not None and call.count > 1 and "logits_to_keep" not in inputs
    return inputs.get("labels") is not None or (call.cache is None and every_token)


def run_hook(press: Any, block: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    latest = this_thread.call.latest
    result = press.forward_hook(block, args, kwargs, output)
    latest.reconcile(block)
    return output if result is None else result


@contextmanager
def opened(runner: Runner, model: Any, scope: PressScope) -> Iterator[None]:
    """Run the model's calls under `scope`. `runner` is that of the model, or of the one that it is a shadow of."""
    before = this_thread.call
    with _lock:
        hooks = ModelHooks.on(model) or ModelHooks(runner, model)
        hooks.scopes.append(scope)
    try:
        if scope.press is not None and (model is runner.model or ours(scope.press).needs & Needs.HOOK):
            hooks.lend_rotaries()
        yield
    finally:
        this_thread.call = before
        hooks.withdraw()
        with _lock:
            hooks.scopes.remove(scope)
            if not hooks.scopes:
                hooks.remove()
