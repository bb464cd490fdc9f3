"""The plain attention against a float64 formula, a query at a time."""

from types import SimpleNamespace

import pytest
import torch

from kvpress_like.backends.reference.causal import attend_causally
from kvpress_like.backends.reference.step import ReferenceAttention
from kvpress_like.backends.reference.two_way import attend_both_ways
from kvpress_like.backends.tails import Span, Tails
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams, Call

H, G, D = 3, 2, 8
FORMS = {
    "plain": AttentionParams(0.4),
    "window": AttentionParams(0.4, window=6),
    "chunks": AttentionParams(0.4, window=9, chunked=True),
    "softcap": AttentionParams(0.4, softcap=1.5),
    "sinks": AttentionParams(0.4, window=9, sinks=torch.linspace(-1, 2, H * G)),
}


def random_entries(lengths, dv, biased):
    n = sum(lengths)
    bias = torch.randn(n) if biased else None
    return Entries(torch.randn(n, D), torch.randn(n, dv), lengths, 50, torch.zeros(n, dtype=torch.int32), bias)


def formula(queries, entries, keys, values, params):
    """Queries [H, G, T, d] of the last T of a row's own keys and values [H, n, d]."""
    count = queries.shape[2]
    output = torch.zeros(H, G, count, values.shape[-1])
    for h in range(H):
        span = slice(*entries.offsets[h : h + 2])
        k, v = torch.cat([entries.keys[span], keys[h]]).double(), torch.cat([entries.values[span], values[h]]).double()
        bias = torch.zeros(len(k))
        if entries.bias is not None:
            bias[: entries.lengths[h]] = entries.bias[span]
        for t in range(count):
            end = len(k) - count + t + 1
            position = entries.next_position + keys.shape[1] - count + t
            reach = position % params.window + 1 if params.chunked else params.window or end
            seen = slice(max(0, end - reach), end)
            logits = queries[h, :, t].double() @ k[seen].T * params.scaling
            logits = (params.softcap * (logits / params.softcap).tanh() if params.softcap else logits) + bias[seen]
            sinks = torch.full((G,), -torch.inf) if params.sinks is None else params.sinks.view(H, G)[h]
            output[h, :, t] = torch.cat([logits, sinks[:, None]], 1).softmax(1)[:, :-1] @ v[seen]
    return output


@pytest.mark.parametrize("params", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("dv", "biased"), [(D, False), (D, True), (4, True)])
def test_a_step_of_mixed_rows(params, dv, biased):
    torch.manual_seed(0)
    contexts = [[random_entries(lengths, dv, biased)] for lengths in [(7, 0, 12), (5, 5, 5), (0, 0, 0)]]
    segments = [[layers] for layers in contexts]
    spec = SimpleNamespace(n_heads=H, key_size=D, value_size=dv, dtype=torch.float32, device="cpu", source=None)
    tails, owners = Tails([spec]), [0, 0, 0, 1, 2]
    held = {row: (torch.empty(H, 0, D), torch.empty(H, 0, dv)) for row in range(5)}
    # Rows join, leave, and outgrow their pools.
    for sizes in [{0: 3, 1: 60, 3: 1, 4: 2}, {0: 1, 1: 6, 2: 70, 3: 1, 4: 1}, {1: 1, 2: 2, 4: 1}, {4: 3}]:
        tails.reserve({row: held[row][0].shape[1] + n for row, n in sizes.items()})
        spans = [
            Span(segments[owners[row]], *tails.places[row], start, [0] * n, 50 + start, n)
            for row, n in sizes.items()
            for start in [held[row][0].shape[1]]
        ]
        count = sum(sizes.values())
        q, k, v = torch.randn(H, G, count, D), torch.randn(H, count, D), torch.randn(H, count, dv)
        output, at = ReferenceAttention(spans)(0, q, k, v, params), 0
        for row, n in sizes.items():
            own, at = slice(at, at + n), at + n
            held[row] = torch.cat([held[row][0], k[:, own]], 1), torch.cat([held[row][1], v[:, own]], 1)
            expected = formula(q[:, :, own], contexts[owners[row]][0], *held[row], params)
            torch.testing.assert_close(output[:, :, own], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("params", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("lengths", [(7, 0, 12), (5, 5, 5)])
@pytest.mark.parametrize(("count", "gradient"), [(1, False), (11, False), (11, True)])
def test_many_queries_of_one_row(params, lengths, count, gradient):
    torch.manual_seed(0)
    entries = random_entries(lengths, D, biased=True)
    q, k, v = torch.randn(H, G, count, D), torch.randn(H, count, D), torch.randn(H, count, D)
    output = attend_causally(q.clone().requires_grad_(gradient), entries.extended(k, v, 50), params)
    assert output.requires_grad == gradient
    torch.testing.assert_close(output, formula(q, entries, k, v, params), atol=1e-5, rtol=1e-5)


def test_a_long_tail_does_not_widen_the_others_and_pools_are_freed():
    tails = Tails(
        [SimpleNamespace(n_heads=H, key_size=D, value_size=D, dtype=torch.float32, device="cpu", source=None)]
    )
    tails.reserve({"long": 3000, "a": 5, "b": 9})
    assert {capacity: len(pool.owners) for capacity, pool in tails.pools.items()} == {4096: 1, 64: 2}
    tails.release("long")
    assert list(tails.pools) == [64]


@pytest.fixture
def on_apple(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda _: True), raising=False)


def with_large_logits(dtype):
    """One channel adds 40,000 to each product, which a softmax ignores if it is not rounded."""
    queries, keys, values = torch.randn(3, H, 12, D, generator=torch.Generator().manual_seed(0)).to(dtype)
    queries[..., 0] = keys[..., 0] = 200
    return queries[:, None], keys, values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["plain", "window", "gradient", "image", "model's own"])
def test_logits_are_not_rounded_to_half_precision(on_apple, dtype, way):
    def eager(module, query, key, value, mask):
        return (query @ key.mT * 0.4).softmax(-1) @ value, None

    def attended(queries, keys, values):
        entries, params = Entries.whole(keys, values, 12), FORMS["window" if way == "window" else "plain"]
        if way == "model's own":
            return Call(None, queries.transpose(0, 1), keys[None], values[None], None, {}).run(eager)[0]
        output = attend_causally(queries.requires_grad_(way == "gradient"), entries, params)
        return attend_both_ways(output, queries, entries, params, 0, [slice(2, 9)]) if way == "image" else output

    given = with_large_logits(dtype)
    expected, found = attended(*(part.double() for part in given)), attended(*given)
    assert found.dtype == dtype
    assert (found - expected).norm() < 0.02 * expected.norm()
