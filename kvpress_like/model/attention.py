"""How a shadow's attention reaches us, and what describes a layer's attention."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..kv.state import State
from ..support.switch import SharedSwitch
from .cards import computes_in, has_flash

ATTENTION = "kvpress_like"  # no mask function has this name, so Transformers builds no mask


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def sdpa_suits(queries: Tensor) -> bool:
    """Not in half precision on Apple's GPUs, where it may round the logits, nor in a dtype with no fused kernel."""
    return queries.itemsize > 2 or (not queries.is_mps and computes_in(queries.device, queries.dtype))


@dataclass(frozen=True, eq=False)
class AttentionParams:
    """How a layer turns queries and keys into weights."""

    scaling: float
    window: int | None = None
    """A query sees this many tokens, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[H·G], a logit for each query head that takes weight and has no value."""
    chunked: bool = False
    """The positions are cut into chunks of `window`, and a query sees only its own chunk, as in Llama 4."""

    def reach(self, positions: Tensor) -> Tensor:
        """How many tokens a query at each position sees through the window, itself included."""
        assert self.window is not None
        return positions % self.window + 1 if self.chunked else torch.full_like(positions, self.window)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[..., G, T, d] and [..., N, d] give [..., G, T, N], in float32 or better: bfloat16 rounds 200.4 to 200."""
        queries, keys = widened(queries), widened(keys)
        logits = ((queries * self.scaling).flatten(-3, -2) @ keys.mT).unflatten(-2, queries.shape[-3:-1])
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap


@dataclass(slots=True)
class Call:
    """One call of the attention function, as Transformers makes it: query [B, H·G, T, d], key [B, H, T, d]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    kwargs: dict[str, Any]
    block_kwargs: dict[str, Any] = field(default_factory=dict)
    """The keywords of the attention block's own call, `hidden_states` among them."""
    images: Any = None
    """The `CallImages` among its tokens, if there are any."""
    latents: tuple[Tensor, Tensor] | None = None
    """Under latent attention, the RoPE keys [1, T, ρ] and latents [1, T, r] that `key` and `value` were made from."""

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the first batch row: queries [H, G, T, d], keys [H, T, d] and values [H, T, dv]."""
        return self.query[0].unflatten(0, (self.key.shape[1], -1)), self.key[0], self.value[0]

    def params(self, window: int | None = None) -> AttentionParams:
        """As its keywords state them. Some models state a window only in the mask."""
        scaling = self.kwargs.get("scaling") or self.query.shape[-1] ** -0.5
        return AttentionParams(scaling, window, self.kwargs.get("softcap"), self.kwargs.get("s_aux"))

    def run(self, function: Callable[..., Any]) -> Any:
        """By the model's own attention function, in a form that `sdpa` has an exact and fused kernel for."""
        if not sdpa_suits(self.query):
            mask = self.mask.float() if isinstance(self.mask, Tensor) and self.mask.is_floating_point() else self.mask
            wide = replace(self, query=self.query.float(), key=self.key.float(), value=self.value.float(), mask=mask)
            return tuple(part if part is None else part.to(self.query.dtype) for part in wide.run(function))
        module, query, key, value = self.module, self.query, self.key, self.value
        group = getattr(module, "num_key_value_groups", 1)
        if query.is_cuda and group > 1 and query.shape[2] > 1 and not has_flash(query.device, query.dtype):
            # Only FlashAttention takes grouped heads. Without it, `enable_gqa` would hold all N × N logits.
            module, (key, value) = copy.copy(module), (part.repeat_interleave(group, 1) for part in (key, value))
            vars(module)["num_key_value_groups"] = 1
        return function(module, query, key, value, self.mask, **self.kwargs)


@dataclass(frozen=True, eq=False)
class MixerState:
    """One sequence's share of a forward call, for the mixers of a hybrid model."""

    length: int
    """How many of the call's tokens are this sequence's."""
    before: State
    after: dict[int, Mapping[str, Tensor]] | None = None
    """If given, the call puts here the state that these tokens leave."""


@dataclass
class Pass:
    """One forward call of a shadow."""

    attend: Any = None
    """Takes a `Call`, and gives the attention output [B, T, H·G, dv]. A shadow with its own attention needs none."""
    rope_lengths: Sequence[tuple[int, int]] = ()
    """Runs of tokens, as (count, RoPE length)."""
    states: Sequence[MixerState] = ()
    """For each sequence, in the order of their tokens."""
    finished: bool = False
    """Set once the last attention has been seen and the model's output is of no use."""
    block_kwargs: dict[str, Any] = field(default_factory=dict)
    images: Any = None
    latents: tuple[Tensor, Tensor] | None = None


# The pass travels beside the call and not as a keyword, which some models drop and accelerate's hooks copy.
_current: ContextVar[Pass] = ContextVar("kvpress_like_pass")
current_pass = _current.get


@contextmanager
def running(this: Pass) -> Iterator[None]:
    token = _current.set(this)
    try:
        yield
    finally:
        _current.reset(token)


def route(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    this = _current.get()
    block_kwargs, this.block_kwargs = this.block_kwargs, {}
    latents, this.latents = this.latents, None
    return this.attend(
        Call(module, query, key, value, attention_mask, kwargs, block_kwargs, this.images, latents)
    ), None


AttentionInterface.register(ATTENTION, route)


def watch_inputs(block: nn.Module) -> None:
    """Make an attention block's inputs reach `Call.block_kwargs`."""

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _current.get().block_kwargs = {"hidden_states": args[0], **kwargs} if args else kwargs

    block.register_forward_pre_hook(note, with_kwargs=True)


def attention_function(block: Any, name: str) -> Any:
    """The function that an attention block calls under this `attn_implementation`. "eager" is its own file's."""
    homes = (sys.modules[kind.__module__] for kind in type(block).__mro__)
    eager = next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)


@contextmanager
def _cudnn_off() -> Iterator[None]:
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


without_cudnn = SharedSwitch(_cudnn_off)
"""For attention whose shape changes with each call: cuDNN takes a quarter of a second to plan for a new one."""
