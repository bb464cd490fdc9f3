"""RestoreKV: a few learned tokens sum up the context before KVzip evicts from it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from kvpress_like.kv.entries import Entries
from kvpress_like.prefill import Prefill, Replayed
from kvpress_like.ratio import ExactRatio
from kvpress_like.support.namesakes import ours

from ..reconstruction.kvzip import KVzipPress, select_globally
from .artefact import Artefact, short_name
from .base import Learned, PathLike
from .downloads import from_hub
from .lora import read_updates, targets
from .shape import Shape

EMBEDDINGS, ADAPTER, CONFIG = "restore_embeddings.safetensors", "adapter_model.safetensors", "adapter_config.json"


@dataclass
class RestoreKVPress(Learned, KVzipPress):
    """KVzip, plus the entries of learned tokens that read the full cache through an adapter. arXiv 2608.01247.

    `path` names a folder with the published adapter. The other arguments are KVzipPress's.
    """

    path: PathLike | None = None
    restore_embeddings: Any = field(default=None, init=False, repr=False, compare=False)
    """[m, D]."""
    adapter: Any = field(default=None, init=False, repr=False, compare=False)

    holder = "restore_embeddings"
    published_form = f"a folder with {EMBEDDINGS}, {ADAPTER} and {CONFIG}"

    @property
    def kind(self) -> str:
        return "restorekv_plus" if self.kvzip_plus_normalization else "restorekv"

    @property
    def adapter_name(self) -> str:
        return ours(self).kind

    @property
    def num_restore_tokens(self) -> int:
        return 0 if self.restore_embeddings is None else len(self.restore_embeddings)

    @property
    def chunkable(self) -> bool:
        return False  # the learned tokens follow the whole context

    def post_init_from_model(self, model: Any) -> None:
        if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None):
            raise ValueError(
                f"{type(self).__name__} cannot run on {type(model).__name__}, whose layers look up each token's id"
            )
        super().post_init_from_model(model)
        try:
            targets(model, self.adapter or {})
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} cannot use {ours(self).source}: {error}") from None

    def press_context(self, prefill: Prefill) -> Prefill:
        length, count, ratio = len(prefill.token_ids), self.num_restore_tokens, self.compression_ratio
        if ratio == 0 or ratio + count / length > 1:  # the learned tokens alone would exceed the budget
            return super().press_context(prefill)
        scores = self.scores(prefill)
        restore = prefill.memo.get((self.restore_embeddings, id(self.adapter)), lambda: self.restore(prefill))
        ratio = (ExactRatio if isinstance(ratio, ExactRatio) else float)(ratio + count / length)
        masks = select_globally(prefill, scores, ratio, self.layerwise)

        def extended(index: int) -> Entries:
            kept = prefill.layer(index).keep(masks[index]).pack() if index in masks else prefill.layers[index]
            entries, window = kept.extended(*restore[index], length), prefill.runner.specs[index].window
            return entries if window is None else entries.windowed(window)

        return prefill.with_layers({index: extended(index) for index in restore})

    def restore(self, prefill: Prefill) -> dict[int, tuple[Tensor, Tensor]]:
        """For each layer, the learned tokens' keys and values, [H, m, d]."""
        # The adapter goes on a shadow that only this call knows, so no other call or thread can see it.
        runner = prefill.runner.private()
        for module, update in targets(runner.shadow, self.adapter or {}).items():
            module.register_forward_hook(update)
        found = {}

        def observe(seen: Replayed) -> None:
            found[seen.layer] = seen.keys, seen.values

        replace(prefill, runner=runner).replay(self.restore_embeddings.to(runner.device, runner.model.dtype), observe)
        return found

    def download(self, model_id: str, shape: Shape) -> Path:
        ending = "_plus" if self.kvzip_plus_normalization else ""
        return from_hub(f"higokri/RestoreKV-{short_name(model_id)}{ending}", EMBEDDINGS, ADAPTER, CONFIG).parent

    def read_published(self, path: Path) -> Artefact:
        folder = path if path.is_dir() else path.parent
        tensors = load_file(folder / ADAPTER) | load_file(folder / EMBEDDINGS)
        return Artefact(tensors, dict(json.loads((folder / CONFIG).read_bytes())))

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        embeddings = artefact.tensor("restore_embeddings", None, shape.hidden_size)
        if not len(embeddings):
            raise ValueError("it has no restore tokens")
        weights = {name: one.to(shape.device()) for name, one in artefact.tensors.items() if one is not embeddings}
        adapter = read_updates(Artefact(weights, artefact.settings))
        return {"restore_embeddings": embeddings.to(shape.device(), shape.dtype), "adapter": adapter}

    def remedy(self, model: Any, output: Path | None = None) -> str:
        return (
            "Its adapter is trained and cannot be calibrated; it is published for Llama-3.1-8B-Instruct and Qwen3-8B. "
            f"Pass path=, {self.published_form}, or use KVzipPress"
        )
