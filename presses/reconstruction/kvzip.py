"""KVzip: keep what the model attends to when it is asked to repeat the context."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpress_like.backends.reference.partial import BLOCK_ELEMENTS
from kvpress_like.layer import Layer
from kvpress_like.model.activations import activation_bytes
from kvpress_like.model.runner import Runner
from kvpress_like.prefill import Prefill, Replayed
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.ratio import n_dropped
from kvpress_like.selection import best_overall
from kvpress_like.support.checks import check_int

from .projection import projected_norms

FIRST_PROMPT = "\n\nRepeat the previous context exactly."
LATER_PROMPT = "\n\nRepeat the part of the previous context exactly, starting with"
N_CUE = 8  # tokens of the previous chunk that a later prompt quotes
SCORE = "kvzip"  # the mark that carries scores from one prefill chunk to the next


@dataclass(frozen=True)
class Replay:
    """A request to repeat the context's tokens `start` to `stop`, followed by those tokens."""

    start: int
    stop: int
    token_ids: list[int]


def fitting_size(prefill: Prefill, chunk_size: int) -> int:
    """The chunk size, lowered so that a replay fits the positions that the model has left."""
    prompts, limit = prefill.prompts, prefill.runner.position_limit
    if limit is None:
        return chunk_size
    overhead = len(prompts.encode(LATER_PROMPT)) + N_CUE + len(prompts.encode(prompts.frame()[1]))
    room = limit - prefill.next_position - overhead
    if room < min(chunk_size, len(prefill.token_ids) - max(prefill.start, prefill.n_opening), 16):
        raise ValueError(
            f"this press replays the context after its {prefill.next_position} tokens, and the model's {limit} "
            f"positions leave no room: pass max_context_length={limit - overhead - min(256, limit // 4)}"
        )
    return max(1, min(chunk_size, room))


def replays(prefill: Prefill, chunk_size: int) -> Iterator[Replay]:
    """The replays that cover the latest tokens read, the template's opening aside."""
    prompts, ids = prefill.prompts, prefill.token_ids
    closing, first, later = (prompts.encode(text) for text in (prompts.frame()[1], FIRST_PROMPT, LATER_PROMPT))
    begin = max(prefill.start, prefill.n_opening)
    chunk_size = fitting_size(prefill, chunk_size)
    for start in range(begin, len(ids), chunk_size):
        prefill.progress("replay", start, len(ids))
        stop = min(len(ids), start + chunk_size)
        cue = ids[max(prefill.n_opening, start - N_CUE) : start]
        yield Replay(start, stop, [*([*later, *cue] if cue else first), *closing, *ids[start:stop]])
    prefill.progress("replay", len(ids), len(ids))


def select_globally(prefill: Prefill, scores: dict[int, Tensor], ratio: float, layerwise: bool) -> dict[int, Tensor]:
    """Masks that drop the lowest `ratio` of the scores of the whole model, or of each layer."""
    masks: dict[int, Tensor] = {}
    scores = {i: one[: len(prefill.layers[i].lengths)] for i, one in scores.items()}  # latents are one head
    for group in [[i] for i in scores] if layerwise else [list(scores)]:
        total = sum(len(prefill.layers[i].keys) for i in group)
        masks.update(zip(group, best_overall([scores[i] for i in group], total - n_dropped(total, ratio)), strict=True))
    return masks


@dataclass
class KVzipPress(BasePress):
    """Keeps what the model attends to while it repeats the context, over all layers and heads. arXiv 2505.23416.

    The context is repeated `chunk_size` tokens at a time. With `layerwise` every layer gets the same ratio.
    `kvzip_plus_normalization` gives KVzip+, which weights attention by its effect on the output. The first `n_sink`
    tokens rank highest.
    """

    compression_ratio: float = 0.0
    layerwise: bool = False
    n_sink: int = 4
    kvzip_plus_normalization: bool = False
    chunk_size: int = 2048

    own_needs = Needs.CONTEXT
    entry_bytes = 4
    heads_agree = True

    def validate(self) -> None:
        check_ratio(self.compression_ratio)
        check_int("n_sink", self.n_sink)
        check_int("chunk_size", self.chunk_size, 1)

    def check_room(self, prefill: Prefill) -> None:
        fitting_size(prefill, self.chunk_size)

    def working_bytes(self, runner: Runner, n_tokens: int, share: float) -> int:
        return activation_bytes(runner, min(n_tokens, self.chunk_size))

    def press_context(self, prefill: Prefill) -> Prefill:
        if self.compression_ratio == 0:
            return prefill
        scores = self.scores(prefill)
        masks = select_globally(prefill, scores, self.compression_ratio, self.layerwise)
        pressed = {i: prefill.layer(i).marked(**{SCORE: scores[i]}).keep(mask).pack() for i, mask in masks.items()}
        return prefill.with_layers(pressed)

    def scores(self, prefill: Prefill) -> dict[int, Tensor]:
        """For each pressed layer, [H, N], with −inf on padding."""
        return prefill.memo.get(self.settings("compression_ratio", "layerwise"), lambda: self._scores(prefill))

    def _scores(self, prefill: Prefill) -> dict[int, Tensor]:
        # Entries with no score yet are the latest chunk's, and those of earlier chunks that all fitted the budget.
        scored = all(SCORE in prefill.layers[i].marks for i in prefill.runner.pressed)
        scores, sinks = {}, {}
        for i in prefill.runner.pressed:
            layer = prefill.layer(i)
            known = layer.marks[SCORE] if scored else torch.zeros_like(layer.positions, dtype=torch.float32)
            scores[i] = known.masked_fill(~layer.present, -torch.inf)
            sinks[i] = (layer.positions < self.n_sink) & layer.present
        for replay in replays(prefill if scored else replace(prefill, start=0), self.chunk_size):
            for i, found in self.score_replay(prefill, replay).items():
                scores[i] = torch.maximum(scores[i], found.nan_to_num().where(scores[i] > -torch.inf, -torch.inf))
        top = max(float(layer.max()) for layer in scores.values()) + 1
        return {i: layer.masked_fill(sinks[i], top) for i, layer in scores.items()}

    def score_replay(self, prefill: Prefill, replay: Replay) -> dict[int, Tensor]:
        """For each pressed layer, [H, N]: the scores of the replayed entries, and 0 elsewhere."""
        found: dict[int, Tensor] = {}

        def observe(seen: Replayed) -> None:
            if (i := prefill.runner.holders[seen.layer]) in prefill.runner.pressed:
                weights = None
                if self.kvzip_plus_normalization:
                    sizes = seen.tokens.hidden.float().norm(dim=-1)
                    weights = (1 / sizes).where(sizes > 0, 0)  # a padding token's embedding may be all zeros
                held = prefill.layers[i]
                entries = prefill.runner.computed(held.to(seen.keys.device, held.keys.dtype))
                layer = Layer.of(prefill.runner.site(seen.layer, prefill.rope_length), entries)
                peaks = self.peak_attention(layer, seen, replay, weights).to(held.keys.device)
                found[i] = peaks.maximum(found.get(i, peaks))  # over all the layers that read these entries

        prefill.replay(replay.token_ids, observe)
        return found

    def peak_attention(self, layer: Layer, seen: Replayed, replay: Replay, weights: Tensor | None) -> Tensor:
        """[H, N]: the most attention that any replay token pays to each entry of the replayed chunk.

        The softmax runs over the sinks, the chunk and the replay alone. With `weights` [T], each token's attention
        is scaled by its weight and each entry's by ‖W_O v‖.
        """
        own = (layer.positions >= replay.start) & (layer.positions < replay.stop) & layer.present
        visible = own | (layer.positions < self.n_sink) & layer.present
        # Asking how many are visible would make the host wait for the device, so the most that can be are taken.
        most = min(self.n_sink, replay.start) + replay.stop - replay.start
        index = visible.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
        part, hidden = layer.take(index), torch.where(visible.gather(1, index), 0, -torch.inf)[:, None, None]
        keys = torch.cat([part.keys, seen.keys], 1).float()
        heads, group, count, _ = seen.tokens.queries.shape
        peaks = keys.new_zeros(heads, group, part.width)
        step = max(1, BLOCK_ELEMENTS[keys.is_cpu] // (heads * group * keys.shape[1]))
        for first in range(0, count, step):
            rows = slice(first, min(count, first + step))
            logits = layer.site.params.logits(
                seen.tokens.queries[:, :, rows].float(), keys[:, : part.width + rows.stop]
            )
            diagonal = logits[..., part.width + first :]
            diagonal += torch.full_like(diagonal[0, 0], -torch.inf).triu(1)
            logits[..., : part.width] += hidden
            attention = logits.softmax(-1)[..., : part.width]
            peaks = peaks.maximum((attention if weights is None else attention * weights[rows, None]).amax(2))
        if weights is not None:
            peaks *= projected_norms(layer.site, part.values)
        scores = peaks.new_zeros(own.shape).scatter_(1, index, peaks.amax(1))
        return scores * own if layer.latents is None else scores.amax(0) * own  # all heads read the one latent
