import random
from collections import Counter

import pytest
import torch
import transformers

from kvpress_like.engine import drawing
from kvpress_like.engine.sampling import choose

from ..tiny import QUESTIONS, TEXT, generated, prompt_ids
from .scripted import PIECES, A, Case


@pytest.fixture(params=["cpu", "card"])
def noise(request, monkeypatch):
    """Either kind of noise, on the CPU."""
    if request.param == "card":
        monkeypatch.setattr(drawing, "_twister", drawing._hashed)


@pytest.mark.usefixtures("noise")
@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({"temperature": 2.0}, transformers.TemperatureLogitsWarper(2.0)),
        ({"top_k": 2}, transformers.TopKLogitsWarper(2)),
        ({"top_p": 0.7}, transformers.TopPLogitsWarper(0.7)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_draws_follow_transformers_distribution(options, warper):
    logits = torch.linspace(0, -8, len(PIECES))[None]
    rows = [Case([A], {"do_sample": True, "seed": seed, **options}).row() for seed in range(2000)]
    counts = Counter(one[0][0] for one in choose(rows, logits.expand(len(rows), -1)))
    expected = warper(None, logits).softmax(-1)[0].tolist()
    assert [counts[i] / len(rows) for i in range(len(PIECES))] == pytest.approx(expected, abs=0.035)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.usefixtures("noise")
def test_a_seed_fixes_the_draws_whatever_the_batch_or_speculation(pipe):
    options = {"do_sample": True, "temperature": 0.3, "max_new_tokens": 30}
    alone = pipe(TEXT, question=QUESTIONS[2], seed=1, **options)["details"]["token_ids"]
    together = pipe(TEXT, questions=QUESTIONS, seed=1, prompt_lookup_num_tokens=4, **options)["details"][2]["token_ids"]
    assert alone == together != pipe(TEXT, question=QUESTIONS[2], seed=2, **options)["details"]["token_ids"]


def test_without_a_seed_rows_differ_and_torchs_seed_repeats_them(pipe):
    def draw():
        torch.manual_seed(0)
        return pipe(TEXT, questions=["Who?"] * 2, do_sample=True, max_new_tokens=8)["answers"]

    first = draw()
    assert first[0] != first[1]
    assert first == draw()


def test_repetition_penalty_equals_generates(pipe):
    out = pipe(TEXT, question="Who?", repetition_penalty=1.8, max_new_tokens=25)
    assert out["details"]["token_ids"] == generated(pipe, TEXT, "Who?", 25, repetition_penalty=1.8)
    assert out["details"]["token_ids"] != generated(pipe, TEXT, "Who?", 25)


@pytest.mark.parametrize("window", [None, 0, 3])
def test_penalties_and_biases_follow_their_formulas(pipe, window):
    n_prompt = sum(map(len, prompt_ids(pipe, TEXT, "Who?")))

    def by_hand(ids, scores):
        first = 0 if window is None else ids.shape[1] - window
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.2)(ids[:, first:], scores)
        counts = ids[0, max(first, n_prompt) :].bincount(minlength=scores.shape[1])
        scores[0, 40] += 6
        return scores - 0.7 * (counts > 0) - 0.4 * counts

    options = {"repetition_penalty": 1.2, "presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": {40: 6}}
    found, expected = (
        pipe(TEXT, question="Who?", max_new_tokens=25, **one)["details"]["token_ids"]
        for one in (options | {"repeat_last_n": window, "prompt_lookup_num_tokens": 3}, {"logits_processor": by_hand})
    )
    assert found == expected
    assert found.count(40) > 1


def test_top_logprobs_are_the_models_own(pipe):
    options = {"top_logprobs": 3, "logit_bias": {40: 6}, "prompt_lookup_num_tokens": 3, "max_new_tokens": 20}
    details = pipe(TEXT, question="Who?", **options)["details"]
    [full] = pipe.engine.logprobs([(pipe.compress(TEXT), prompt_ids(pipe, TEXT, "Who?")[1], details["token_ids"])])
    for top, values, ids in zip(details["top_logprobs"], *full.topk(3), strict=True):
        assert top == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def mixed_rows(count):
    kinds = [{}, {"temperature": 3.0}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8}]
    kinds = [{"do_sample": True} | kind for kind in kinds] + [{}]
    return [Case([A], {"seed": seed} | kinds[seed % len(kinds)]).row() for seed in range(count)]


@pytest.mark.usefixtures("noise")
def test_a_row_draws_the_same_alone_as_among_rows_with_other_settings():
    rows = mixed_rows(70)
    logits = torch.randn(len(rows), len(PIECES), generator=torch.Generator().manual_seed(0))
    alone = [choose([row], logits[i : i + 1])[0][0][0] for i, row in enumerate(rows)]
    assert [one[0][0] for one in choose(rows, logits)] == alone
    assert alone != logits.argmax(-1).tolist()


def test_on_a_cpu_a_seed_draws_from_pytorchs_own_generator():
    """Seeded answers that users have recorded rest on this stream. With equal logits the noise alone decides."""
    rows = [Case([A], {"do_sample": True, "seed": seed}).row() for seed in (0, 1, 42, -7, 2**70)]
    for number in range(4):
        seeds = [random.Random(f"{row.seed} {number}").getrandbits(63) for row in rows]
        expected = [int(torch.rand(5000, generator=torch.Generator().manual_seed(seed)).argmax()) for seed in seeds]
        assert [one[0][0] for one in choose(rows, torch.zeros(len(rows), 5000))] == expected
        for row in rows:
            row.token_ids.append(A)


def test_the_noise_on_a_card_is_splitmix64():
    """The generator's first outputs from seed 0, of which the top 24 bits are used."""
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert (drawing._hashed([0], torch.empty(1, 4))[0, 1:] % 2**24).tolist() == [one >> 40 for one in outputs]


def test_the_noise_on_a_card_is_uniform_and_unrelated_between_ids_and_seeds():
    """Neighbouring seeds are the hardest case. The bounds are five standard deviations."""
    bits = drawing._hashed(range(1, 65), torch.empty(64, 4096)) % 2**24
    for byte in (bits >> 16, bits % 256):
        counts = byte.flatten().bincount(minlength=256)
        assert abs(((counts - 1024) ** 2 / 1024).sum() - 255) < 5 * 510**0.5
    for one, other in [(bits[1:], bits[:-1]), (bits[:, 1:], bits[:, :-1])]:
        assert torch.stack([one.flatten(), other.flatten()]).double().corrcoef()[0, 1].abs() < 5 / one.numel() ** 0.5
