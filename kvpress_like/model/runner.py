"""Forward calls of a model whose attention we supply."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..kv.entries import Entries
from ..kv.quantized import StoredEntries, quantize
from ..kv.state import State
from ..support.transfer import sent
from .attention import (
    ATTENTION,
    AttentionParams,
    Call,
    MixerState,
    Pass,
    current_pass,
    running,
    watch_inputs,
)
from .cache import cache_keyword
from .layers.latent import Expansion, is_hooked, watch_latents
from .layers.mixers import MixerSpec, follow_sequences
from .layers.probe import LayerSpec, holders_of
from .layers.rope import Rope, RopeLengths, follow_rope_lengths, position_limit
from .layers.temperature import follow_positions
from .shadow import body_of, shadow_of, unwrapped
from .sharing import SHORT_TOKENS, Attend, TokenRun, attend_apart, offer_to_share
from .tuning import slice_long_inputs
from .vision.images import images_in
from .vision.processor import FAMILIES
from .vision.tower import CallImages, VisionTower, take_images
from .weights.foreign import pass_gradients

T = TypeVar("T")
E = TypeVar("E", bound=StoredEntries)
Change = Callable[[nn.Module], None]
ORIGIN = "kvpress_like_origin"
"""The attribute of a shadow's attention block that holds the user's block, its rotary module, and if it is widened."""


@dataclass(frozen=True)
class ModelInfo:
    """What `parity.examine` has found out about a model."""

    device: torch.device
    """Where its input goes."""
    specs: Sequence[LayerSpec]
    unsupported_reason: str | None = None
    """Why the engine cannot enter it, so that it runs on a Transformers `Cache`."""
    unpressable_reason: str | None = None
    """Why it cannot be pressed there either."""
    bypass_reason: str | None = None
    """Why only the model itself can be pressed, and no shadow of it."""
    stepwise: bool = False
    """Whether it can go on from a `Cache` only a token at a time."""
    plain_cache: bool = False
    """Whether its own `Cache` holds just what each layer attends to: no latents, and no layers that share keys."""
    mixers: Sequence[MixerSpec] = ()
    """The modules that carry a state, if it is a hybrid."""

    def can_hold_latents(self, model: Any) -> bool:
        """A layer that shares keys is handed expanded ones, so no model that has one can."""
        hooked = any(is_hooked(model.get_submodule(spec.name)) for spec in self.specs if spec.latent)
        return not (self.unsupported_reason or hooked or any(spec.source is not None for spec in self.specs))

    def check_pressable(self, model: Any, on_shadow: bool = False) -> None:
        if reason := self.unpressable_reason or (on_shadow and self.bypass_reason):
            raise ValueError(f"{type(model).__name__} cannot be pressed: {reason}")


@dataclass(frozen=True, eq=False)
class LayerInfo:
    """One attention layer of the model."""

    index: int
    """The model's own layer number."""
    rank: int
    """Its place among the layers that are pressed, which are `n_pressed` in all."""
    n_pressed: int
    module: nn.Module
    """Its attention block."""
    n_heads: int
    """KV heads, each read by `group` query heads."""
    group: int
    params: AttentionParams
    rope: Rope
    expansion: Expansion | None = None
    """If the layer holds latents, the way from them to its heads."""


def checked(spec: LayerSpec, entries: E) -> E:
    """The entries, if they are sound and have this layer's heads."""
    try:
        entries.check()
        if not spec.fits(entries):
            found = len(entries.lengths), entries.keys.shape[1], entries.values.shape[1]
            needed = spec.n_heads, spec.key_size, spec.value_size
            raise ValueError(f"its heads, key size and value size are {found}, and the model's are {needed}")
    except ValueError as error:
        raise ValueError(f"the entries of layer {spec.index} have the wrong shape or type: {error}") from None
    return entries


@contextmanager
def own_settings(device: torch.device) -> Iterator[None]:
    """Without the caller's autocast, which would mix a press's dtypes, and without its default device."""
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False), on_host:
        yield


class Runner:
    """Holds no state of any call, so threads may share it."""

    def __init__(
        self,
        model: Any,
        info: ModelInfo,
        verify: Callable[[], None] | None = None,
        tuning: tuple[Any, ...] = (),
        latents: bool = False,
    ) -> None:
        """`verify` is for the hooks that the model has got since its parity check: see `shadow_of`.

        With `latents`, the layers with latent attention hold their latents, and not each head's keys and values.
        """
        self.verify = verify
        self.model, self.info, self.device = model, info, info.device
        self.specs = [spec.as_latents() if latents and spec.latent else spec for spec in info.specs]
        """The layers as they are stored. `info.specs` has them as the model attends."""
        self.holds_latents = any(spec.holds_latents for spec in self.specs)
        self.mixers, self.state_bytes = info.mixers, sum(mixer.nbytes for mixer in info.mixers)
        """What a sequence holds beside its entries, however many tokens it has read."""
        self.config = model.config.get_text_config()
        self.position_limit, self.rope_lengths = position_limit(self.config), RopeLengths.of(self.config)
        self.batched = info.unsupported_reason is None
        """Whether the tokens of several sequences can lie end to end in one call."""
        self.holders = holders_of(self.specs)
        """For each layer, the one that holds its entries: itself, unless it shares an earlier layer's."""
        self.holding = sorted(set(self.holders))
        """The layers that hold entries. A prefill needs nothing of those after the last."""
        self.ends_in_attention = all(mixer.index <= self.specs[self.holding[-1]].index for mixer in info.mixers)
        """Whether nothing that a context keeps depends on the output of the last attention that holds entries."""
        self.pressed = [i for i in self.holding if self.specs[i].window is None]
        self.storing_layers = [spec.index for spec in self.specs if spec.source is None]
        """The numbers of the layers that have keys of their own."""
        self.keeps_logits = "logits_to_keep" in inspect.signature(type(unwrapped(model)).forward).parameters
        self.cache_keyword = cache_keyword(model)
        self.image_family = FAMILIES.get(model.config.model_type)
        self.retune(*tuning)

    @cached_property
    def token_bytes(self) -> int:
        """What a token takes in a sequence's tail."""
        return sum(self.specs[i].token_bytes for i in self.holding)

    def retune(self, tune: Change = lambda shadow: None, widen: Change | None = None) -> None:
        """For a backend, before any use. `tune` changes every shadow, and `widen` makes ours compute in float32."""
        self.tune, self.widen = tune, widen
        self.shadow = self._new_shadow(ATTENTION)
        follow_sequences(self.shadow, self.mixers)
        follow_positions(self.shadow, self.specs)
        if widen is not None:
            widen(self.shadow)
        if self.image_family is not None:
            take_images(self.shadow)
        self.blocks = [self.shadow.get_submodule(spec.name) for spec in self.specs]
        self.order = {block: i for i, block in enumerate(self.blocks)}
        for block, i in self.order.items():
            watch_inputs(block)
            vars(block)[ORIGIN] = self.model.get_submodule(self.specs[i].name), self.rotary(i), widen is not None
        self.expansions = {i: self.expansion(i) for i, spec in enumerate(self.specs) if spec.holds_latents}
        for i in self.expansions:
            watch_latents(self.blocks[i])

    def expansion(self, layer: int) -> Expansion:
        spec = self.info.specs[layer]
        assert spec.latent is not None
        return Expansion(self.blocks[layer], spec.n_heads, spec.key_size, spec.latent)

    def private(self, model: Any = None) -> "Runner":
        """One with shadows of its own, for hooks that no other thread may meet. `model` is a copy to run instead."""
        model = self.model if model is None else model
        runner = Runner(model, self.info, None, (self.tune, self.widen), self.holds_latents)
        runner.pressed = self.pressed
        return runner

    @property
    def pressed_windows(self) -> list[int | None]:
        return [self.specs[i].window for i in self.pressed]

    def for_holders(self, make: Callable[[int], T]) -> Iterator[T]:
        """For each layer, `make` of its place. One that shares another's entries gets the very same result."""
        shared: dict[int, T] = {}
        for i, holder in enumerate(self.holders):
            if holder == i and self.holders.count(i) > 1:
                shared[i] = make(i)
            yield shared[holder] if holder in shared else make(i)

    def with_windows(self) -> "Runner":
        """The same, for a press that is also given the layers with a sliding window."""
        runner = copy.copy(self)
        runner.pressed = self.holding
        return runner

    def _new_shadow(self, attention: str | None) -> Any:
        shadow = shadow_of(self.model, attention, self.verify)
        follow_rope_lengths(shadow)
        slice_long_inputs(shadow)
        pass_gradients(shadow)
        self.tune(shadow)
        return shadow

    @cached_property
    def cache_shadow(self) -> Any:
        """A shadow with the model's own attention, for running on a Transformers `Cache`."""
        return self._new_shadow(None)

    @cached_property
    def vision_tower(self) -> VisionTower:
        return VisionTower(self._new_shadow(None), self.device)

    def after_images(self, ids: Sequence[int]) -> int:
        """Where the text after the last image token begins; 0 if there is none."""
        if self.image_family is None:
            return 0
        token = self.model.config.image_token_id
        return next((at for at in range(len(ids), 0, -1) if int(ids[at - 1]) == token), 0)

    def has_grid(self, ids: Sequence[int]) -> bool:
        """Whether these tokens take fewer positions than their number, since an image's stand in rows and columns."""
        return self.image_family is not None and self.image_family.grid and self.after_images(ids) > 0

    def _images(self, tokens: Sequence[int] | Tensor, in_order: bool) -> CallImages | None:
        plain = isinstance(tokens, Tensor) or not images_in(tokens)
        return None if plain else CallImages.of(tokens, self.vision_tower, in_order)  # type: ignore[arg-type]

    def computed(self, stored: StoredEntries) -> Entries:
        """In the dtype that the shadow computes in, and that presses see."""
        stored.check()
        entries = stored.decoded()
        return entries if self.widen is None else entries.to(entries.keys.device, torch.float32)

    def stored(self, layer: int, entries: Entries) -> Entries:
        """As a context holds them. A user's press may have made them, so they are checked."""
        return checked(self.specs[layer], entries.to(entries.keys.device, self.specs[layer].dtype))

    def entries_in(self, held: Mapping[int, StoredEntries]) -> list[StoredEntries]:
        """What each layer attends to, given a context's `layers`. Earlier releases saved a copy for a shared layer."""
        return [held[spec.index if spec.index in held or spec.source is None else spec.source] for spec in self.specs]

    def adopted(self, layer: int, entries: StoredEntries) -> StoredEntries | None:
        """Stored entries on the layer's device, in its dtype, and expanded if need be. None if they are another's."""
        spec = self.specs[layer]
        entries.check()
        if spec.fits(entries):
            return entries.to(spec.device, spec.dtype)
        if spec.latent is None or not self.info.specs[layer].as_latents().fits(entries):
            return None
        with torch.no_grad(), own_settings(self.device):
            expanded = self.expansion(layer).entries(self.computed(entries.to(spec.device, spec.dtype)))
            return quantize(self.stored(layer, expanded), entries.bits)

    def new_entries(self, layer: int, call: Call) -> tuple[Tensor, Tensor]:
        """The keys and values [H, T, d] that a layer stores of a call's tokens."""
        return call.latents if layer in self.expansions and call.latents else call.tensors()[1:]

    def step_attention(self, layer: int, call: Call, attention: Callable[..., Tensor]) -> Tensor:
        """A call's output [H, G, T, dv] by a `StepAttention`, which knows the layers only as they are stored."""

        def attend(queries: Tensor) -> Tensor:
            return attention(layer, queries, *self.new_entries(layer, call), self.params(layer, call))

        queries = call.tensors()[0]
        return self.expansions[layer].absorbed(queries, attend) if layer in self.expansions else attend(queries)

    def warn_if_all_windows(self) -> None:
        if self.specs and not self.pressed:
            warnings.warn(
                "every layer of this model has a sliding window, so no press has any effect unless it is inside "
                "SlidingWindowPress",
                stacklevel=4,
            )

    def warn_if_expanded(self, reason: str) -> None:
        """For a context that holds the keys and values of each head, where it could hold latents."""
        if spec := next((spec for spec in self.info.specs if spec.latent), None):
            factor = spec.n_heads * (spec.key_size + spec.value_size) / sum(spec.latent or ())
            warnings.warn(
                f"{reason}, so this model's latents are expanded: each token that all heads keep takes "
                f"{factor:.1f} times the memory that it takes in the model's own cache",
                stacklevel=4,
            )

    def params(self, layer: int, call: Call | None = None) -> AttentionParams:
        """Offloaded sinks exist only while their layer runs, so a running layer passes its call."""
        spec, sinks = self.specs[layer], None
        if spec.sinks is not None:
            sinks = (getattr(self.blocks[layer], spec.sinks) if call is None else call.kwargs["s_aux"]).detach()
        return AttentionParams(spec.scaling, spec.window, spec.softcap, sinks, spec.chunked)

    def site(self, layer: int, rope_length: int, call: Call | None = None) -> LayerInfo:
        spec, rank = self.info.specs[layer], sum(i < layer for i in self.pressed)
        params, rope = self.params(layer, call), spec.rope.bind(self.model, rope_length)
        block, expansion = self.blocks[layer], self.expansions.get(layer)
        return LayerInfo(spec.index, rank, len(self.pressed), block, spec.n_heads, spec.group, params, rope, expansion)

    def rotary(self, layer: int) -> Any:
        """The user's rotary module for a layer. One without RoPE gets another layer's, as it does in the model."""
        names = (spec.rope.module for spec in [self.specs[layer], *self.specs])
        return next((self.model.get_submodule(name) for name in names if name is not None), None)

    def empty(self) -> list[Entries]:
        def entries(spec: LayerSpec) -> Entries:
            sizes = spec.key_size, spec.value_size
            keys, values = (torch.empty(spec.n_heads, 0, n, dtype=spec.dtype, device=spec.device) for n in sizes)
            return Entries.whole(keys, values, 0)

        return [entries(spec) for spec in self.specs]

    def read(
        self,
        tokens: Sequence[int] | Tensor,
        first: int,
        rope_length: int,
        attend: Attend,
        state: State | None = None,
        new_state: dict[int, Any] | None = None,
    ) -> Tensor:
        """Run token ids, or embeddings [T, D], from position `first`. Gives the final hidden states, [T, D].

        A hybrid goes on from `state`, and puts the state that the tokens leave in `new_state`.
        """
        text = TokenRun(tokens, first, rope_length, attend, MixerState(len(tokens), state or {}, new_state))
        if (offer := offer_to_share.get()) is not None:
            offer_to_share.set(None)  # a press's replays run alone, so that only one press holds its working memory
            plain = not (isinstance(tokens, Tensor) or images_in(tokens) or torch.is_grad_enabled())
            if plain and len(tokens) <= SHORT_TOKENS:
                return offer(self, text)
        return self.read_together([text])[0]

    def read_together(self, texts: Sequence[TokenRun]) -> Sequence[Tensor]:
        """`read` for each, in one call. Embeddings and images come alone."""
        tokens = texts[0].tokens if len(texts) == 1 else [int(token) for text in texts for token in text.tokens]
        if isinstance(tokens, Tensor) and tokens.is_floating_point():
            inputs = {"inputs_embeds": tokens[None] if self.widen is None else tokens[None].float()}
        else:
            inputs = {"input_ids": torch.as_tensor(tokens, device=self.device)[None]}
        runs, states = [(len(text.tokens), text.rope_length) for text in texts], [text.state for text in texts]
        positions = torch.cat([torch.arange(len(text.tokens), device=self.device) + text.first for text in texts])
        with running(self._pass(attend_apart(texts), runs, states, self._images(tokens, True))):
            hidden = body_of(self.shadow)(**inputs, position_ids=positions[None], use_cache=False)[0][0]
        return hidden.split([count for count, _ in runs])

    def logits(
        self,
        ids: Sequence[int] | Tensor,
        positions: Sequence[int] | Tensor,
        wanted: list[int] | Tensor | None,
        rope_lengths: Sequence[tuple[int, int]],
        attend: Attend,
        states: Sequence[MixerState] = (),
    ) -> Tensor:
        """Run the tokens of all sequences, end to end. Gives the logits [W, vocab] of the `wanted` ones, or of all."""
        images = self._images(ids, False)
        if not isinstance(ids, Tensor):
            ids, positions = sent([ids, positions], self.device)
        with running(self._pass(attend, rope_lengths, states, images)):
            return self.forward(self.shadow, ids, positions, wanted)

    def forward(self, shadow: Any, ids: Any, positions: Any, wanted: list[int] | Tensor | None) -> Tensor:
        """On several devices `wanted` must be a list: accelerate moves a tensor to the first, away from the head."""
        keep = {"logits_to_keep": wanted} if self.keeps_logits and wanted is not None else {}
        logits = shadow(input_ids=ids[None], position_ids=positions[None], use_cache=False, **keep).logits[0]
        return logits if keep or wanted is None else logits[wanted]

    def _pass(
        self, attend: Attend, rope_lengths: Sequence[tuple[int, int]], states: Sequence[MixerState], images: Any
    ) -> Pass:
        def output(call: Call) -> Tensor:
            return attend(self.order[call.module], call).flatten(0, 1).transpose(0, 1)[None].contiguous()

        return Pass(output, rope_lengths, states, images=images)

    def skip_rest(self, call: Call) -> Tensor:
        """Stands in for the last layer's attention when only the cache is wanted, and spares the MLP after it."""
        current_pass().finished = True
        queries, _, values = call.tensors()
        return values.new_zeros(*queries.shape[:3], values.shape[-1])
