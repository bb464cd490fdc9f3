"""The mixers of a hybrid model: its linear attention, Mamba and convolution modules, which carry a state.

The engine lays the tokens of all sequences end to end, and a mixer would carry its state from each into the next. So in
a shadow, a mixer's input is taken apart. The model's own module then runs on each batch of equally long sequences, with
a `Cache` made of their states.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ...internals.pytorch import tree_leaves, tree_map
from ...kv.entries import owned
from ...kv.state import State, map_state
from ..attention import MixerState, current_pass
from ..cache import cache_keyword
from ..shadow import shadow_of
from .probe import LayerSpec

Run = Callable[[dict[str, Any], dict[str, Tensor]], tuple[Any, dict[str, Tensor]]]
"""A mixer. It takes its arguments and the state of a batch, and gives its output and the state after it."""


class StatePart(NamedTuple):
    """One tensor of a sequence's state, as the model's own cache would hold it."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class MixerSpec:
    index: int
    """The model's own layer number."""
    name: str
    """The module's path in the model."""
    parts: Mapping[str, StatePart]
    stepwise: bool
    """Whether it goes on from a state only a token at a time. Given more, Jamba's starts afresh."""

    @property
    def nbytes(self) -> int:
        """Of one sequence's state."""
        return sum(part.shape.numel() * part.dtype.itemsize for part in self.parts.values())


def find_mixers(model: Any, specs: Sequence[LayerSpec]) -> list[MixerSpec]:
    """The modules that take the cache and have a convolution, as every kind of mixer has."""
    attention = {spec.name for spec in specs}
    names = [name for name, module in model.named_modules() if name not in attention and is_mixer(module)]
    hidden = torch.ones(1, 2, model.config.get_text_config().hidden_size, dtype=model.dtype) if names else None
    return [_spec(name, shadow_of(model.get_submodule(name)), hidden) for name in names]


def is_mixer(module: nn.Module) -> bool:
    convolves = hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves and cache_keyword(module) in _parameters(module)


def _spec(name: str, mixer: Any, hidden: Any) -> MixerSpec:
    device = next(mixer.parameters()).device
    inputs = {"hidden_states": hidden if device.type == "meta" else hidden.to(device)}  # accelerate's hooks move it
    run = _with_state(mixer)
    _, state = run(inputs, {})
    parts = {key: StatePart(one.shape[1:], one.dtype, one.device) for key, one in state.items()}
    stepwise = False
    if "recurrent" in state:  # no rounding can hide a NaN, so a finite output shows that the state was not read
        output, _ = run(inputs, state | {"recurrent": torch.full_like(state["recurrent"], torch.nan)})
        stepwise = all(one.isfinite().all() for one in tree_leaves(output))
    return MixerSpec(mixer.layer_idx, name, parts, stepwise)


def follow_sequences(shadow: nn.Module, mixers: Sequence[MixerSpec]) -> None:
    """Make the shadow's mixers give each sequence of a pass its own state."""
    for spec in mixers:
        module = shadow.get_submodule(spec.name)
        vars(module)["forward"] = partial(_by_sequences, spec, _with_state(module), _parameters(module))


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _by_sequences(spec: MixerSpec, run: Run, parameters: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    inputs, sequences = dict(zip(parameters, args, strict=False)) | kwargs, current_pass().states
    [hidden] = inputs["hidden_states"]
    if sum(sequence.length for sequence in sequences) != len(hidden):
        raise ValueError(f"{spec.name} carries a state, and the call does not say which sequences its tokens belong to")
    states, outputs, places = [sequence.before.get(spec.index, {}) for sequence in sequences], list[Any](), []
    for length, pieces in _batches(spec, sequences):
        inputs["hidden_states"] = torch.stack([hidden[first : first + length] for _, first in pieces])
        # Stacking copies, so the module may write to the state in place.
        stacked = {name: torch.stack([states[n][name] for n, _ in pieces]) for name in states[pieces[0][0]]}
        with _saving_copies(stacked.get("recurrent")) if length == 1 and hidden.requires_grad else nullcontext():
            output, new = run(inputs, stacked)
        new = {name: owned(one.to(spec.parts[name].dtype)) for name, one in new.items()}
        for b, (n, first) in enumerate(pieces):
            states[n] = {name: one[b] for name, one in new.items()}
            places.append((first, len(outputs), b))
        outputs.append(output)
    for sequence, state in zip(sequences, states, strict=True):
        if sequence.after is not None:
            sequence.after[spec.index] = state
    return tree_map(lambda *parts: torch.cat([parts[call][b] for _, call, b in sorted(places)])[None], *outputs)


def _saving_copies(state: Tensor | None) -> Any:
    """Mamba's step for one token overwrites a state that the backward pass needs."""

    def saved(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if state is not None and tensor.shape == state.shape else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor)


def _batches(spec: MixerSpec, sequences: Sequence[MixerState]) -> list[tuple[int, list[tuple[int, int]]]]:
    """The module's calls, in order: each one's length, and for each of its pieces the sequence and the first token."""
    batches, first = defaultdict(list), 0
    for number, sequence in enumerate(sequences):
        started = bool(sequence.before.get(spec.index))
        length = 1 if started and spec.stepwise else sequence.length
        for offset in range(0, sequence.length, length):
            batches[offset, length, started].append((number, first + offset))
        first += sequence.length
    return [(length, pieces) for (_, length, _), pieces in sorted(batches.items())]


def _with_state(mixer: Any) -> Run:
    forward, keyword, n_layers = mixer.forward, cache_keyword(mixer), mixer.layer_idx + 1

    def run(inputs: dict[str, Any], state: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        layer = _StateLayer(state)
        return forward(**inputs | {keyword: Cache(layers=[layer] * n_layers)}), _tensors_of(layer)

    return run


class _StateLayer(LinearAttentionLayer):
    """A cache layer for one call of a mixer."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        if state:
            self.conv_states[0], self.recurrent_states[0] = state["conv"], state.get("recurrent")
            self.conv_kernel_size[0] = state["conv"].shape[-1]
            self.is_conv_states_initialized[0] = self.has_previous_state[0] = True

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> Tensor:
        """Without the copy into the old state, which takes time and would spoil a backward pass."""
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def _tensors_of(layer: Any) -> dict[str, Tensor]:
    found = {"conv": layer.conv_states[0], "recurrent": layer.recurrent_states[0]}
    return {name: one for name, one in found.items() if one is not None}


def state_in(cache: Any, row: int = 0) -> State:
    """That of one batch row of a model's own cache. It shares the cache's memory."""
    layers = enumerate(getattr(cache, "layers", ()))
    found = {index: _tensors_of(layer) for index, layer in layers if isinstance(layer, LinearAttentionLayer)}
    return map_state({index: tensors for index, tensors in found.items() if tensors}, lambda one: one[row].detach())


def adopt_state(state: State, mixers: Sequence[MixerSpec]) -> State | None:
    """On these mixers' devices and in their dtypes. None if it is not of their shapes."""
    parts = {mixer.index: mixer.parts for mixer in mixers}
    if state.keys() != parts.keys() or any(own and _shapes(own) != _shapes(parts[i]) for i, own in state.items()):
        return None
    return {
        i: {name: one.to(parts[i][name].device, parts[i][name].dtype) for name, one in tensors.items()}
        for i, tensors in state.items()
    }


def _shapes(parts: Mapping[str, Tensor | StatePart]) -> dict[str, torch.Size]:
    return {name: part.shape for name, part in parts.items()}
