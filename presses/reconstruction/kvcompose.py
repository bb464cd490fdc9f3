"""KVCompose: each head's m-th best entry forms one composite token, and the layers compete for those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill, Replayed
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.ratio import n_kept
from kvpress_like.selection import best, best_overall, share_out
from kvpress_like.support.checks import check_int, check_type

from ..choices import check_choice
from ..pooling import Pool

AGGREGATES: dict[str, Callable[[Tensor, int], Tensor]] = {"max": torch.amax, "mean": torch.mean}


@dataclass
class KVComposePress(BasePress):
    """Keeps what a second reading of the context attends to, with a budget for each layer. arXiv 2509.05165.

    With `structured=False` each head has its own budget. `agg_task`, `agg_group` and `agg_head` are "max" or "mean":
    how attention is reduced over the tokens read, the query heads of a KV head, and a layer's KV heads. `add_v_norm`
    multiplies scores by the value's norm, and `add_mean_across_heads` adds the heads' mean score.
    `keep_token_lower_bound` is the fewest entries that a head keeps. Give the ratio by name: it is the second argument.
    """

    structured: bool = True
    compression_ratio: float = 0
    agg_task: str = "max"
    agg_group: str = "mean"
    agg_head: str = "mean"
    add_v_norm: bool = False
    add_mean_across_heads: bool = True
    keep_token_lower_bound: int = 0
    prompt_ids: list[Sequence[int]] = field(default_factory=list, init=False, repr=False)

    own_needs = Needs.CONTEXT

    def validate(self) -> None:
        check_type("structured (the first argument; the second is the ratio)", self.structured, bool, "True or False")
        check_ratio(self.compression_ratio)
        for name in ("agg_task", "agg_group", "agg_head"):
            check_choice(name, getattr(self, name), AGGREGATES)
        check_int("keep_token_lower_bound", self.keep_token_lower_bound)

    @property
    def chunkable(self) -> bool:
        return False

    def register_prompt_ids(self, prompt_ids: Sequence[Tensor]) -> None:
        """From now on, read these sequences of token ids after the context, in place of the context itself."""
        self.prompt_ids = [ids for one in prompt_ids if (ids := torch.as_tensor(one).flatten().tolist())]

    def check_room(self, prefill: Prefill) -> None:
        size = prefill.runner.config.vocab_size
        if not all(0 <= token < size for ids in self.prompt_ids for token in ids):
            raise ValueError(f"register_prompt_ids was given an id outside the model's vocabulary of {size}")
        limit, longest = prefill.runner.position_limit, max(map(len, self.prompt_ids or [prefill.token_ids]))
        if limit is not None and (needed := prefill.next_position + longest) > limit:
            raise ValueError(
                f"KVComposePress reads the context again after it, which needs {needed} positions, and the model has "
                f"{limit}: pass max_context_length={limit // 2}"
            )

    def press_context(self, prefill: Prefill) -> Prefill:
        if self.compression_ratio == 0:
            return prefill
        selecting = "compression_ratio", "structured", "agg_head", "keep_token_lower_bound"
        scores = prefill.memo.get(self.settings(*selecting), lambda: self._scores(prefill))
        masks = self._by_layer(scores) if self.structured else self._by_entry(scores)
        pairs = zip(prefill.runner.pressed, masks, strict=True)
        return prefill.with_layers({i: prefill.layer(i).keep(mask).pack() for i, mask in pairs})

    def _scores(self, prefill: Prefill) -> list[Tensor]:
        """For each pressed layer, [H, N], with −inf on padding."""
        scores = []
        for i, attention in self._attention(prefill).items():
            layer, own = prefill.layer(i), AGGREGATES[self.agg_group](attention, 1)
            if self.add_v_norm:
                own = own * layer.values.float().norm(dim=-1)
            if self.add_mean_across_heads:
                own = own + Pool(layer).shared(own)
            scores.append(own.masked_fill(~layer.present, -torch.inf))
        return scores

    def _attention(self, prefill: Prefill) -> dict[int, Tensor]:
        """For each pressed layer, [H, G, N]: the replayed tokens' attention, reduced over them by `agg_task`."""
        tasks = self.prompt_ids or [prefill.token_ids]
        self.check_room(prefill)
        rows = sum(map(len, tasks))
        found: dict[int, Tensor] = {}

        def observe(seen: Replayed) -> None:
            if (i := seen.layer) not in prefill.runner.pressed:
                return
            entries = prefill.layers[i]
            both = entries.extended(seen.keys, seen.values, len(prefill.token_ids))
            for block in Layer.of(prefill.runner.site(i, prefill.rope_length), both).attention(seen.tokens):
                block = block[..., : max(entries.lengths)]
                so_far = found.get(i, block.new_zeros(()))
                found[i] = so_far.maximum(block.amax(2)) if self.agg_task == "max" else so_far + block.sum(2) / rows

        for done, task in enumerate(tasks):
            prefill.progress("replay", done, len(tasks))
            prefill.replay(task, observe)
        prefill.progress("replay", len(tasks), len(tasks))
        return found

    def _by_layer(self, scores: list[Tensor]) -> list[Tensor]:
        """Masks that keep the same number of entries in all heads of a layer."""
        ranked = (layer.sort(descending=True).values.clamp(min=0) for layer in scores)
        composite = [AGGREGATES[self.agg_head](layer, 0).cpu() for layer in ranked]
        table = pad_sequence(composite, batch_first=True, padding_value=-torch.inf)
        table[:, : self.keep_token_lower_bound] = torch.inf
        table[0] = table.amax(0)  # the method makes the first layer the longest
        [counts] = share_out([table], n_kept(sum(map(len, composite)), self.compression_ratio))
        return [best(layer, max(n, self.keep_token_lower_bound, 1)) for layer, n in zip(scores, counts, strict=True)]

    def _by_entry(self, scores: list[Tensor]) -> list[Tensor]:
        """Masks of the best entries of the whole model."""
        total = sum(int(layer.isfinite().sum()) for layer in scores)
        bound = self.keep_token_lower_bound
        secured = [layer.masked_fill(best(layer, bound) & layer.isfinite(), torch.inf) for layer in scores]
        return best_overall(secured, n_kept(total, self.compression_ratio))
