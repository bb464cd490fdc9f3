"""A whole decode step of the Llama family in one call, straight from the model's own weights.

Reading the weights empties the processor's caches, so each PyTorch operation between two products costs about 15 µs,
and in a small model these add up to more than the products do.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...model.runner import Runner
from ...model.shadow import foreign_code
from ...model.weights.modules import Packed, PackedLinear
from ..base import end_to_end
from .attention import CpuAttention
from .jobs import LAYER, MATRIX, NORM, PRODUCT, STEP
from .native import Kernels, packed_kernel, run
from .packed import room_for

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
WITH_VISION = ("idefics3", "smolvlm", "llava")  # once the images are read, these only call their text decoder


class LlamaStep:
    def __init__(self, runner: Runner, kernels: Kernels) -> None:
        self.runner, self.kernels, self.body = runner, kernels, runner.model.get_decoder()
        self.held: list[Any] = []
        """All that the records point to."""
        self.watched: list[Tensor] = []
        layers = [self.body.layers[spec.index] for spec in runner.specs]
        self.layers = np.array(list(map(self._layer, layers, runner.specs)), LAYER)
        self.norm, self.head = self._norm(self.body.norm), self._matrices(runner.model.lm_head)
        self.inner = max(_shape(layer.mlp.gate_proj)[0] for layer in layers)
        self.vocabulary = _shape(runner.model.lm_head)[0]
        self.addresses = list(map(Tensor.data_ptr, self.watched))

    @property
    def has_moved(self) -> bool:
        """A weight gets other memory when it is shared with a process, or is cast or given other `.data`."""
        return list(map(Tensor.data_ptr, self.watched)) != self.addresses

    def _layer(self, layer: Any, spec: Any) -> tuple[Any, ...]:
        block, mlp = layer.self_attn, layer.mlp
        linears = block.q_proj, block.k_proj, block.v_proj, block.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        norms = (
            layer.input_layernorm,
            layer.post_attention_layernorm,
            *(getattr(block, f"{n}_norm", None) for n in "qk"),
        )
        return spec.window or 0, self._matrices(*linears), *map(self._norm, norms), spec.scaling

    def _matrices(self, *linears: Any) -> int:
        def record(linear: Any) -> tuple[int, ...]:
            kernel = packed_kernel(linear.layout) if isinstance(linear, Packed) else self.kernels.product
            return self._address(linear.weight), self._address(linear.bias), _shape(linear)[0], kernel.address

        return self._address(np.array(list(map(record, linears)), MATRIX))

    def _norm(self, norm: Any) -> int:
        return (
            0 if norm is None else self._address(np.array([(self._address(norm.weight), norm.variance_epsilon)], NORM))
        )

    def _address(self, data: Tensor | np.ndarray | None) -> int:
        self.held.append(data.detach() if isinstance(data, Tensor) else data)
        self.watched += [data] if isinstance(data, Tensor) else []
        return 0 if data is None else data.data_ptr() if isinstance(data, Tensor) else data.ctypes.data

    def __call__(self, attention: CpuAttention) -> Tensor:
        ids, positions, wanted = end_to_end(attention.spans)
        x = self.body.embed_tokens(torch.tensor(ids)).float()
        cos, sin = (part.contiguous() for part in self.body.rotary_emb(x, torch.tensor([positions])))
        spec, kernels, count = self.runner.specs[0], self.kernels, len(ids)
        queries, keys = spec.n_heads * spec.group * spec.key_size, spec.n_heads * spec.key_size
        widths = x.shape[1], max(queries + 2 * keys, 2 * self.inner), max(queries, self.inner)
        normed, wide, mixed = (x.new_empty(count, width) for width in widths)
        logits, index, shared = (
            x.new_empty(len(wanted), self.vocabulary),
            np.array(wanted, np.int64),
            np.zeros(1, PRODUCT),
        )
        attention.set_layer(0, self.runner.params(0))
        attention.set(
            queries=wide.data_ptr(), keys=wide[0, queries].data_ptr(), values=wide[0, queries + keys].data_ptr()
        )
        attention.set(
            out=mixed.data_ptr(), **dict.fromkeys(("query_stride", "key_stride", "value_stride"), queries + 2 * keys)
        )
        job = np.zeros(1, STEP)
        fields = {
            "threads": torch.get_num_threads(),
            "parallel": kernels.parallel,
            "attend": kernels.attend.address,
            "n_layers": len(self.layers),
            "table_width": attention.sources.width,
            "norm": self.norm,
            "head": self.head,
            "tokens": count,
            "width": x.shape[1],
            "n_wanted": len(wanted),
        }
        room = np.empty(room_for(count, max(widths)), np.uint8)
        arrays = {"attention": attention.job, "layers": self.layers, "wanted": index, "room": room, "job": shared}
        tensors = {"x": x, "cos": cos, "sin": sin, "logits": logits, "normed": normed, "wide": wide, "mixed": mixed}
        fields |= {name: one.ctypes.data for name, one in arrays.items()}
        for name, value in (fields | {name: one.data_ptr() for name, one in tensors.items()}).items():
            job[name] = value
        run(kernels.step, job)
        return logits


def unsupported_reason(runner: Runner) -> str | None:
    model, kind, specs = runner.model, runner.config.model_type, runner.specs
    outer = model.config.model_type
    own = {f"transformers.models.{name}.modeling_{name}" for name in (kind, outer)}
    if kind not in FAMILY or outer not in (kind, *WITH_VISION) or type(model).__module__ not in own:
        return "it is written for Llama, Mistral, Qwen2 and Qwen3"
    if foreign := foreign_code(model):
        return foreign
    if runner.rope_lengths:
        return "its RoPE frequencies follow the length of the sequence"
    body = model.get_decoder()
    modules = [*body.modules(), model.lm_head]
    homes = "transformers.activations", "torch.nn.modules", Packed.__module__, *own
    stock = all(type(one).__module__.startswith(homes) for one in modules)
    shaped = sum(type(module) in (nn.Linear, PackedLinear) for module in modules) == 7 * len(body.layers) + 1
    alike = len({(spec.n_heads, spec.group, spec.key_size, spec.value_size, spec.softcap) for spec in specs}) == 1
    packed = {id(one.weight) for one in modules if isinstance(one, Packed) and packed_kernel(one.layout)}
    others = (weight for weight in model.parameters() if id(weight) not in packed)
    plain = all(type(w) is nn.Parameter and w.dtype == specs[0].dtype and w.is_contiguous() for w in others)
    turned = 2 * len(body.rotary_emb.inv_freq) == specs[0].key_size
    usual = stock and shaped and alike and plain and turned and runner.config.hidden_act == "silu"
    usual = usual and runner.batched and _has_its_shapes(body, model.lm_head, specs[0])
    return None if usual else "the model has modules or weights of other kinds"


def _shape(module: Any) -> tuple[int, ...]:
    return (module.matrix.rows, module.in_features) if isinstance(module, Packed) else module.weight.shape


def _has_its_shapes(body: Any, head: nn.Linear, spec: Any) -> bool:
    """PyTorch would broadcast a weight that the kernel reads past the end of."""
    width, keys = _shape(body.embed_tokens)[1], spec.n_heads * spec.key_size
    shapes: list[tuple[Any, tuple[int, ...]]] = [(body.norm, (width,)), (head, (_shape(head)[0], width))]
    for layer in body.layers:
        block, mlp, inner, queries = layer.self_attn, layer.mlp, _shape(layer.mlp.gate_proj)[0], keys * spec.group
        shapes += [(block.q_proj, (queries, width)), (block.k_proj, (keys, width)), (block.v_proj, (keys, width))]
        shapes += [(block.o_proj, (width, queries)), (mlp.down_proj, (width, inner))]
        shapes += [(mlp.gate_proj, (inner, width)), (mlp.up_proj, (inner, width))]
        shapes += [(layer.input_layernorm, (width,)), (layer.post_attention_layernorm, (width,))]
        shapes += [(getattr(block, name), (spec.key_size,)) for name in ("q_norm", "k_norm") if hasattr(block, name)]
    return all(
        _shape(one) == shape and (getattr(one, "bias", None) is None or one.bias.shape == shape[:1])
        for one, shape in shapes
    )
