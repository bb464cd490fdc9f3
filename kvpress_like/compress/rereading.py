"""Pressing entries that are there already, for which a press may need the last tokens read again."""

from dataclasses import replace

from torch import Tensor

from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from ..kv.needs import Needs
from ..model.attention import Call
from ..prefill import Prefill, Reader
from .ceiling import CHUNK
from .pressing import after_layer, after_prefill, mean_length, n_queries
from .reading import stored_layer

LEAST_QUERIES = 64  # for a press that reads all new tokens, where few are new
COMPACTION_QUERIES = 32  # a compaction may always read this many again, however short its tail


def press_again(prefill: Prefill, sized: CompressionConfig, earlier: CompressedContext | None = None) -> Prefill:
    """Press entries that are there already. See `_read_again` for `earlier`."""
    length, new = len(prefill.token_ids), len(prefill.token_ids) - prefill.start
    if sized.press is None or not length:
        return prefill
    if not (sized.needs & Needs.LAYERS or sized.takes_notes):
        return after_prefill(sized, prefill)
    if (count := n_queries(sized.method)) is None:
        count = new if sized.budget is None else max(new, LEAST_QUERIES)
        if not sized.takes_notes:
            count = min(count, max(CHUNK, int(mean_length(prefill))))
    elif prefill.n_prompt is not None:  # in mid-answer, where reading again adds to the cost of every token
        count = min(count, max(COMPACTION_QUERIES, new // 4))
    n_text = length - prefill.runner.after_images(prefill.token_ids)  # an image cannot be read again
    return _read_again(prefill, max(1, min(count, n_text)), sized, earlier)


def _read_again(before: Prefill, count: int, config: CompressionConfig, earlier: CompressedContext | None) -> Prefill:
    """The last `count` tokens run again, only to give the press their queries.

    A hybrid's state cannot go back. If those tokens all follow an `earlier` context, the run starts from there.
    Otherwise it starts from the state that has read them already, and the queries are only near the true ones.
    """
    runner, layers, total = before.runner, list(before.layers), len(before.token_ids)
    first, state = total - count, before.state if count < total else {}
    if earlier is not None and earlier.state and earlier.n_tokens <= first:
        first, state = earlier.n_tokens, earlier.state
    place = max(0, before.next_position - (total - first))
    reader = Reader(runner, before.backend, first, place, before.rope_length, before.seed)

    def attend(index: int, call: Call) -> Tensor:
        entries = runner.computed(layers[index])
        past = replace(entries.between(0, first), next_position=place)
        output, _ = reader.read(index, call, past, skip=index >= runner.holding[-1])
        if index in runner.pressed:
            layer = replace(reader.layer(index, call, entries), n_prompt=before.n_prompt)
            layer = layer if len(layer.tokens) == count else replace(layer, new=layer.tokens[-count:])
            if (pressed := after_layer(config, layer, before.n_pinned)) is not layer:
                layers[index] = stored_layer(runner, index, pressed.pack(), config, layers[index])
        before.progress("press", index + 1, len(layers))
        return output

    runner.read(before.token_ids[first:], place, before.rope_length, attend, state)
    return after_prefill(config, before.with_layers(dict(enumerate(layers))))
