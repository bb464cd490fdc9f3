"""Which kernels run on pretend cards of other generations and makers."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvpress_like as kv
from kvpress_like.backends.cuda import dense, varlen

from ...tiny import TEXT, tiny_model, tiny_pipeline
from .layouts import PRETENDING, pipeline_on
from .pretend import place, pretend_cards

pytest.importorskip("triton")
pytestmark = [*PRETENDING, pytest.mark.filterwarnings("error:.*failed its trial")]
P100, T4, A100, H100 = (6, 0), (7, 5), (8, 0), (9, 0)


@pytest.fixture(autouse=True)
def fresh_trials():
    trials = dense._first_that_works, varlen._first_that_works
    for one in trials:
        one.cache_clear()
    yield
    for one in trials:
        one.cache_clear()


class Attention(TorchFunctionMode):
    """Notes each card's fused kernels, and the dtype and grouping of its long calls of `sdpa`."""

    def __init__(self):
        super().__init__()
        self.seen = {0: set(), 1: set()}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "scaled_dot_product_attention":
            if args[0].shape[2] > 16:
                self.seen[place(args[0]).index].add((args[0].dtype, kwargs.get("enable_gqa", False)))
        elif kind := next((kind for kind in ("flash", "efficient") if kind in name and "cpu" not in name), None):
            self.seen[place(args[0]).index].add(kind)
        return func(*args, **kwargs)


def small(dtype, family="llama", **settings):
    return tiny_model(family, num_hidden_layers=2, **settings).to(dtype)


def last_values(pipe):
    """After a whole prefill and a later chunk."""
    return pipe.extend(pipe.compress(TEXT[:30]), TEXT[30:60]).layers[1].values.float().cpu()


@pytest.mark.parametrize(
    ("dtype", "on_the_t4", "on_the_a100"),
    [
        (torch.float16, {(torch.float16, False), "efficient"}, {(torch.float16, True), "flash"}),
        (torch.bfloat16, {(torch.float32, False)}, {(torch.bfloat16, True), "flash"}),
        (torch.float32, {(torch.float32, False), "efficient"}, {(torch.float32, False), "efficient"}),
    ],
)
def test_each_card_gets_the_attention_that_it_has(dtype, on_the_t4, on_the_a100):
    def model():
        return tiny_model(num_hidden_layers=3).to(dtype)

    expected = last_values(tiny_pipeline(model().double()))
    with pretend_cards() as cards:
        cards.capabilities = {0: T4, 1: A100}
        pipe = pipeline_on([0, 1], model())
        with Attention() as attention:
            found = last_values(pipe)
    assert attention.seen == {0: on_the_t4, 1: on_the_a100}
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.filterwarnings("ignore:a press acts after")
def test_a_press_around_the_model_also_avoids_grouped_sdpa_on_a_t4():
    with pretend_cards() as cards:
        cards.capabilities = {0: T4}
        model = small(torch.float16).to("cuda")
        with kv.KnormPress(0.5)(model), torch.no_grad(), Attention() as attention:
            model(torch.arange(30, device="cuda")[None])
    assert attention.seen[0] == {(torch.float16, False)}
    assert model.model.layers[0].self_attn.num_key_value_groups > 1


@pytest.mark.parametrize(
    ("second", "dtype", "status"),
    [
        (T4, torch.float16, "cuda (the Triton kernel)"),
        (T4, torch.bfloat16, "without the cuda backend: cuda:1 has no bfloat16: load the model in float16"),
        (P100, torch.float16, "without the cuda backend: cuda:1 is too old for Triton"),
    ],
)
def test_the_oldest_card_decides_on_the_triton_kernel(second, dtype, status):
    with pretend_cards("skipped") as cards:
        cards.capabilities = {1: second}
        assert status in str(pipeline_on([0, 1], small(dtype)).backend)


def test_rocm_gets_none_of_nvidias_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pretend_cards("skipped"):
        pipe = pipeline_on([0], small(torch.bfloat16))
        with Attention() as attention:
            last_values(pipe)
        assert (pipe.backend.name, list(pipe.backend.fallbacks)) == ("reference", ["the rocm backend"])
    assert attention.seen[0] == {(torch.bfloat16, False)}


@pytest.mark.parametrize("implementation", [None, "grouped_mm"])
@pytest.mark.parametrize("card", [A100, H100])
def test_experts_keep_their_graphs(card, implementation):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with pretend_cards("skipped") as cards:
        cards.capabilities = {0: card}
        pipe = pipeline_on([0], small(torch.bfloat16, "qwen3_moe", experts_implementation=implementation, **settings))
        pipe(TEXT[:9], "?", max_new_tokens=3, eos_token_id=[])
        assert "CUDA graphs" in pipe.backend.stages
    assert cards.operators["graph"] >= 3
