"""Running the model on a plan. In a shadow whose attention is one opaque operator, its layers can be compiled."""

import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...internals.pytorch import mark_dynamic
from ...model.attention import Call, Pass, current_pass, running
from ...model.layers.rope import follow_rope_lengths
from ...model.layers.temperature import follow_positions
from ...model.runner import Runner
from ...model.shadow import shadow_of
from .experts import batch_experts
from .launch import KernelAttention

ATTENTION = "kvpress_like_kernel"
_NO_MODULE = nn.Module()
_numbers = count()


# The operator is not told its layer, and the pass counts the calls: so all layers share one compiled function.
@torch.library.custom_op("kvpress_like::attend", mutates_args=())
def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return current_pass().attend(Call(_NO_MODULE, queries, keys, values, None, {})).to(queries.dtype)


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])


def _route(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend(*[part[0].transpose(0, 1).contiguous() for part in (query, key, value)])[None], None


AttentionInterface.register(ATTENTION, _route)


def planned_logits(runner: Runner, attention: KernelAttention, rope_lengths: Sequence[tuple[int, int]] = ()) -> Tensor:
    """The logits [W, vocab] of a plan's wanted tokens. It reads nothing from the host but the RoPE lengths."""
    return runner.logits(*attention.inputs, rope_lengths, partial(runner.step_attention, attention=attention))


class CompiledModel:
    """`planned_logits` with the decoder layers compiled by a backend of `torch.compile`."""

    def __init__(self, runner: Runner, compiler: str | Callable[..., Any]) -> None:
        self.runner, self.shadow = runner, shadow_of(runner.model, ATTENTION)
        batch_experts(self.shadow)
        follow_rope_lengths(self.shadow)
        follow_positions(self.shadow, runner.specs)
        for i in runner.expansions:
            spec = runner.info.specs[i]
            vars(self.shadow.get_submodule(spec.name))["expand_kv"] = partial(_unexpanded, spec.value_size)
        compiled = torch.compile(_copy_of(_run_layer), backend=compiler, fullgraph=True)
        for layer in _decoder_layers(self.shadow, [spec.name for spec in runner.specs]):
            layer.forward = partial(_with_dynamic_length, compiled, layer)

    def __call__(self, attention: KernelAttention, rope_lengths: Sequence[tuple[int, int]]) -> Tensor:
        layers = count()

        def attend(call: Call) -> Tensor:
            layer = next(layers)
            params = self.runner.params(layer)
            if (expansion := self.runner.expansions.get(layer)) is None:
                return attention.launch(layer, call.query, call.key, call.value, params)
            keys, latents = call.key.transpose(0, 1).split([expansion.rope_size, expansion.rank], -1)
            queries = call.query.transpose(0, 1)[:, None]
            output = expansion.absorbed(queries, lambda absorbed: attention(layer, absorbed, keys, latents, params))
            return output[:, 0].transpose(0, 1).contiguous()

        with running(Pass(attend, rope_lengths)):
            return self.runner.forward(self.shadow, *attention.inputs)


def _unexpanded(value_size: int, latents: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the RoPE keys and latents to the operator as its keys. Its values only give the size of its output."""
    return torch.cat([rope_keys, latents], -1), latents.new_zeros(*latents.shape[:3], value_size)


def _decoder_layers(model: nn.Module, blocks: Sequence[str]) -> set[nn.Module]:
    """The members of a `ModuleList` that hold the attention blocks."""
    members = {
        f"{name}.{i}.": layer
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        for i, layer in enumerate(module)
    }
    return {layer for prefix, layer in members.items() if any(block.startswith(prefix) for block in blocks)}


def _run_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _copy_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts recompilations by code object and learns shapes by name, and models must share neither."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__)


def _with_dynamic_length(compiled: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """One compilation serves all lengths above 1. Tensors that this misses cost one more, and no error."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Mapping):
            raise TypeError("its layers hand state to one another, so each would be compiled on its own")
        for one in value if isinstance(value, tuple) else [value]:
            if isinstance(one, Tensor) and one.dim() in (2, 3) and one.shape[0] == 1 and one.shape[1] > 1:
                mark_dynamic(one, 1)
    return compiled(layer, args, kwargs)
