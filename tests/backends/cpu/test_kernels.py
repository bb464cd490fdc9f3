"""The kernels against the reference backend and PyTorch, over shapes that Hypothesis draws."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpress_like.backends.cpu import linear
from kvpress_like.backends.cpu.attention import CpuAttention, attend_in_panels
from kvpress_like.backends.cpu.bulk import PANEL
from kvpress_like.backends.cpu.native import kernels_for
from kvpress_like.backends.reference.causal import attend_causally
from kvpress_like.backends.reference.step import ReferenceAttention
from kvpress_like.backends.sources import Sources
from kvpress_like.backends.tails import Span, Tails
from kvpress_like.kv.entries import PLACE, Entries
from kvpress_like.kv.quantized import quantize
from kvpress_like.model.attention import AttentionParams
from kvpress_like.model.probe import LayerSpec
from kvpress_like.model.rope import RopeLayout

CPU = torch.device("cpu")
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
widths = st.sampled_from([*range(2, 9), 16])
examples = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(autouse=True)
def _threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@examples
@given(dtypes, st.integers(1, 70), st.integers(1, 300), st.integers(1, 2300), st.integers(1, 3))
def test_a_product_is_pytorchs(dtype, tokens, rows, size, threads):
    torch.set_num_threads(threads)
    draw = torch.Generator().manual_seed(size)
    x, weight = torch.randn(tokens, size, generator=draw), torch.randn(rows, size, generator=draw).to(dtype)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(
        linear.product(kernels_for(dtype), x, weight), expected, atol=1e-5 * size**0.5, rtol=1e-5
    )


@examples
@given(dtypes, st.integers(1, 200), st.integers(1, 20), st.integers(1, 280), st.integers(1, 3))
def test_a_product_of_many_tokens_is_pytorchs(dtype, tokens, panels, eights, threads):
    torch.set_num_threads(threads)
    draw, size = torch.Generator().manual_seed(eights), 8 * eights
    x, weight = torch.randn(tokens, size, generator=draw), torch.randn(panels * PANEL, size, generator=draw).to(dtype)
    found, expected = linear.product(kernels_for(dtype), x, weight, many=True), x.double() @ weight.double().T
    torch.testing.assert_close(found, expected.float(), atol=1e-5 * size**0.5, rtol=1e-5)


@examples
@given(
    st.lists(st.sampled_from([0, 1, 15, 255, 256, 600]), min_size=1, max_size=3),
    st.tuples(st.integers(1, 7), st.integers(2, 300), st.sampled_from([4, 40, 64]), st.integers(1, 4)),
    st.integers(1, 3),
)
def test_a_prefills_attention_is_the_references(pasts, shape, threads):
    torch.set_num_threads(threads)
    (group, count, size, panels), draw = shape, torch.Generator().manual_seed(0)
    lengths = tuple(past + count for past in pasts)
    keys, values = (torch.randn(sum(lengths), width, generator=draw) for width in (size, panels * PANEL))
    queries, entries = torch.randn(len(pasts), group, count, size, generator=draw), Entries(keys, values, lengths, 0)
    found = attend_in_panels(kernels_for(torch.bfloat16), queries, entries, 0.3)
    torch.testing.assert_close(found, attend_causally(queries, entries, AttentionParams(0.3)), atol=3e-5, rtol=1e-4)


@st.composite
def steps(draw):
    """A layer, and for each context its heads' lengths, its bits, and its rows: (tail length, new tokens)."""
    heads, sizes = draw(st.integers(1, 4)), st.sampled_from([4, 12, 16, 40, 64, 80, 128, 192])
    shape = heads, draw(st.integers(1, 7)), draw(sizes), draw(sizes)
    features = (
        draw(st.none() | st.integers(1, 200)),
        draw(st.none() | st.floats(0.5, 30)),
        draw(st.sampled_from([None, "s"])),
    )
    spec = LayerSpec(0, "attention", *shape, shape[2] ** -0.5, *features, RopeLayout(), CPU, draw(dtypes))
    spec = replace(spec, chunked=spec.window is not None and draw(st.booleans()))
    spec = replace(spec, holds_latents=heads == 1 and draw(st.booleans()))
    spec = replace(spec, scaling=spec.query_size**-0.5)
    rows = st.lists(st.tuples(st.integers(0, 150), st.sampled_from([1, 1, 1, 2, 5, 70])), min_size=1, max_size=3)
    lengths = st.lists(st.sampled_from([0, 1, 3, 127, 128, 129, 700]), min_size=heads, max_size=heads)
    return spec, draw(
        st.lists(st.tuples(lengths, st.booleans(), st.none() | st.tuples(widths, widths), rows), min_size=1, max_size=3)
    )


@examples
@given(steps(), st.integers(1, 3))
@torch.inference_mode()
def test_attention_is_the_references(step, threads):
    torch.set_num_threads(threads)
    (spec, contexts), draw = step, torch.Generator().manual_seed(0)

    def random(*size):
        """Values that the entries' dtype holds exactly, so that only the order of the sums differs."""
        return torch.randn(size, generator=draw).to(spec.dtype).float()

    wide = LayerSpec(**vars(spec) | {"dtype": torch.float32})
    ours, theirs = (Tails([one]) for one in (spec, wide))
    lengths = {(c, r): start + count for c, (*_, rows) in enumerate(contexts) for r, (start, count) in enumerate(rows)}
    for tails in (ours, theirs):
        tails.reserve(lengths)
    for capacity, pool in theirs.pools.items():
        for exact, stored in zip(pool.tensors(), ours.pools[capacity].tensors(), strict=True):
            stored.copy_(exact.copy_(random(*exact.shape)))
    spans = {ours: [], theirs: []}
    for c, (heads, biased, bits, rows) in enumerate(contexts):
        keys, values, bias = random(sum(heads), spec.key_size), random(sum(heads), spec.value_size), random(sum(heads))
        positions = torch.cat([torch.arange(n) for n in heads])
        entries = Entries(keys, values, tuple(heads), 700, positions, bias if biased else None)
        if spec.window is not None and c % 2 == biased:  # as a press leaves a window
            places = torch.cat([torch.arange(700 - 3 * n, 700, 3) for n in heads])
            entries = replace(entries, marks={PLACE: places.int()})
        entries = quantize(entries.to(CPU, spec.dtype), bits)
        for tails, layers in ((ours, [entries]), (theirs, [entries])):
            spans[tails] += [
                Span(layers, *tails.places[c, r], start, [0] * n, 700 + start, 1) for r, (start, n) in enumerate(rows)
            ]
    count = sum(len(span.tokens) for span in spans[ours])
    inputs = [random(spec.n_heads, spec.group, count, spec.query_size)]
    inputs += [random(spec.n_heads, count, size) for size in (spec.key_size, spec.value_size)]
    sinks = spec.sinks and random(spec.n_heads * spec.group)
    params = AttentionParams(spec.scaling, spec.window, spec.softcap, sinks, spec.chunked)
    found = CpuAttention(kernels_for(spec.dtype), Sources([spec], CPU), spans[ours])(0, *inputs, params)
    torch.testing.assert_close(found, ReferenceAttention(spans[theirs])(0, *inputs, params), atol=3e-5, rtol=1e-4)
    for capacity, pool in theirs.pools.items():
        assert all(a.equal(b.float()) for a, b in zip(pool.tensors(), ours.pools[capacity].tensors(), strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_new_entries_are_rounded_as_pytorch_rounds_and_a_nan_is_not_lost(dtype):
    spec = LayerSpec(0, "attention", 1, 1, 4096, 16, 1.0, None, None, None, RopeLayout(), CPU, dtype)
    keys = torch.randn(1, 1, 4096, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 6, 4096)
    keys[0, 0, :5] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, torch.inf, torch.nan])  # ties, to even
    tails, nothing = Tails([spec]), Entries(keys[0, :0].to(dtype), torch.empty(0, 16, dtype=dtype), (0,), 0)
    tails.reserve({0: 1})
    attention = CpuAttention(
        kernels_for(dtype), Sources([spec], CPU), [Span([nothing], *tails.places[0], 0, [0], 0, 1)]
    )
    assert attention(0, torch.ones(1, 1, 1, 4096), keys, torch.ones(1, 1, 16), AttentionParams(1.0)).isnan().all()
    torch.testing.assert_close(tails.places[0][0].keys[0][0, :, :1], keys.to(dtype), atol=0, rtol=0, equal_nan=True)
