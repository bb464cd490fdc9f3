"""The whole step on whatever device there is. On the CPU, graphs and the compiler's backend are stand-ins."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import kvpress_like as kv
from kvpress_like.backends import cuda
from kvpress_like.backends.reference import ReferenceBackend

from ...model.families import LATENT, longrope
from ...tiny import TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .device import DEVICE, Rerun

# isort: split
from kvpress_like.backends.cuda import experts, graphs, step
from kvpress_like.backends.cuda.launch import KernelAttention
from kvpress_like.backends.cuda.layers import planned_logits
from kvpress_like.backends.cuda.plan import Planner
from kvpress_like.model.runner import Runner

pytestmark = pytest.mark.filterwarnings("error:.*decodes more slowly")
# The interpreter takes milliseconds for each head of each token.
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 16}


def small_pipeline(family="llama", **settings):
    return tiny_pipeline(tiny_model(family, **SMALL | settings), tiny_tokenizer(template=False), DEVICE)


def with_step(pipe, backend=None, recorder=None):
    assert pipe.engine.unsupported_reason is None
    pipe.engine.backend = step.CudaBackend(pipe.engine.runner, {DEVICE: 2}, lambda _: recorder or Rerun(), backend)
    return pipe.engine.backend


def answers(pipe, *items, **options):
    items = [{"context": context, "question": question} for context, question in items]
    results = pipe(items, **{"max_new_tokens": 2, "eos_token_id": [], "batch_size": 8} | options)
    return [(one["details"]["token_ids"], one["details"]["logprobs"]) for one in results]


def reference_answers(pipe, *items, **options):
    pipe.engine.backend = ReferenceBackend(pipe.engine.runner)
    return [(ids, pytest.approx(logprobs, abs=1e-3)) for ids, logprobs in answers(pipe, *items, **options)]


class Counting:
    """A backend of torch.compile that runs the traced graph as it is."""

    def __init__(self):
        self.count = 0

    def __call__(self, graph, inputs):
        self.count += 1
        return graph.forward


def test_new_contexts_and_batches_replay_the_same_graphs_and_compile_twice():
    pipe = small_pipeline()
    first, second = (pipe.compress(text, kv.KnormPress(0.5)) for text in (TEXT[:40], TEXT[50:70]))
    biased = replace(second, layers={i: replace(e, bias=e.keys[:, 0].clone()) for i, e in second.layers.items()})
    calls = [[(first, "ab")], [(biased, "c"), (first, "")], [(second, "abc")]]
    expected = [reference_answers(pipe, *items) for items in calls]
    backend, recorder = Counting(), Rerun()
    ours = with_step(pipe, backend, recorder)
    assert [answers(pipe, *items) for items in calls] == expected
    assert sorted(shape.tokens for shape in ours.graphs) == [1, 2, 4]
    assert (recorder.captures, backend.count) == (3, 2)
    assert str(pipe.backend) == "cuda (the Triton kernel, compiled layers, CUDA graphs)"


def test_each_set_of_widths_has_its_graphs_and_a_width_that_fails_its_check_falls_back(monkeypatch):
    def check(specs, bits):
        checked.append(bits)
        if bits == (3, 3):
            raise ArithmeticError("its output differs")

    pipe, checked = small_pipeline(num_hidden_layers=1), []
    plain, first, second, odd = (pipe.compress(TEXT[: 20 + n], bits=bits) for n, bits in enumerate((None, 4, 4, 3)))
    calls = [[(first, "a")], [(second, "b")], [(plain, "c")], [(odd, "d")]]
    expected = [reference_answers(pipe, *items) for items in calls]
    monkeypatch.setattr(step.launch, "check", check)
    ours = with_step(pipe)
    with pytest.warns(UserWarning, match="without the kernel for 3-bit keys and 3-bit values: .*differs"):
        assert [answers(pipe, *items) for items in calls] == expected
    assert ([set(shape.widths) for shape in ours.graphs], checked) == ([{(4, 4)}] * 2 + [set()] * 2, [(4, 4), (3, 3)])


def test_speculation_long_calls_and_threads(monkeypatch):
    monkeypatch.setattr(step, "GRAPH_TOKENS", 4)
    pipe = small_pipeline(num_hidden_layers=1)
    every_token = "".join(map(chr, range(256)))  # whatever the model says has a draft
    items, options = [(every_token, "abcd"), (TEXT[:9], "")], {"max_new_tokens": 4, "prompt_lookup_num_tokens": 2}
    expected = reference_answers(pipe, *items, **options)
    ours = with_step(pipe)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda item: answers(pipe, item, **options)[0], items)) == expected
    assert 1 < max(shape.tokens for shape in ours.graphs) <= 4


def test_latents_go_through_compiled_layers_and_graphs():
    pipe = small_pipeline("deepseek_v3", **LATENT | {"num_attention_heads": 2, "num_key_value_heads": 2})
    context = pipe.compress(TEXT[:20], kv.KnormPress(0.5))
    expected = reference_answers(pipe, (context, "ab"))
    with_step(pipe, Counting())
    assert answers(pipe, (context, "ab")) == expected
    assert str(pipe.backend) == "cuda (the Triton kernel, compiled layers, CUDA graphs)"


def test_windows_and_soft_caps_reach_the_kernel():
    pipe = small_pipeline(
        "gemma2", attn_implementation="eager", head_dim=16, sliding_window=4, attn_logit_softcapping=0.02
    )
    expected = reference_answers(pipe, (TEXT[:20], "a"))
    with_step(pipe)
    assert answers(pipe, (TEXT[:20], "a")) == expected


@pytest.mark.parametrize(
    ("family", "settings", "why"),
    [
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}, "host"),
        ("phi3", longrope(16), "RoPE"),
    ],
)
def test_a_model_that_cannot_be_captured_runs_the_kernel_and_says_so(family, settings, why):
    pipe, items = small_pipeline(family, **settings), [(TEXT[:30], ""), (TEXT[:5], "")]
    expected = reference_answers(pipe, *items)
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{why}"):
        ours = with_step(pipe)
        assert answers(pipe, *items) == expected
    assert not ours.graphs


@pytest.mark.parametrize(
    ("family", "settings", "compiler"),
    [("gpt_oss", {"head_dim": 16, "sliding_window": 4}, None), ("mixtral", {}, Counting())],
)
def test_experts_run_in_a_graph_unless_a_call_would_copy_too_many(family, settings, compiler, monkeypatch):
    pipe = small_pipeline(family, num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=1, **settings)
    [layer], chosen = pipe.model.model.layers, pipe.model.config._experts_implementation
    monkeypatch.setattr(experts, "COPIED_BYTES", sum(one.nbytes for one in layer.mlp.experts.parameters()))
    context = pipe.compress(TEXT[:9])
    expected, ours = reference_answers(pipe, (context, "Who?")), with_step(pipe, compiler)
    assert answers(pipe, (context, "Who?")) == expected
    assert ([shape.tokens for shape in ours.graphs], step.GRAPHS in ours.fallbacks) == ([1], False)
    assert pipe.model.config._experts_implementation == chosen


def test_a_users_hook_runs_in_every_step():
    model, seen = tiny_model(**SMALL), []
    model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    pipe = tiny_pipeline(model, tiny_tokenizer(template=False), DEVICE)
    context = pipe.compress(TEXT[:9])
    with pytest.warns(UserWarning, match="model.norm has a forward hook"):
        with_step(pipe, Counting())
    seen.clear()
    answers(pipe, (context, "a"), max_new_tokens=3)
    assert seen == [2, 1, 1]


class Frozen(Rerun):
    def capture(self, work):
        return lambda: None, work()


def broken_backend(graph, inputs):
    raise OSError("no C compiler")


def wrong_backend(graph, inputs):
    return lambda *args: [-one for one in graph.forward(*args)]


@pytest.mark.parametrize(
    ("backend", "recorder", "message"),
    [
        (broken_backend, Rerun, "(?s)without compiled layers.*no C compiler"),
        (wrong_backend, Rerun, "without compiled layers.*logits were off"),
        (None, Frozen, "without CUDA graphs.*logits were off"),
    ],
)
def test_a_stage_that_fails_is_given_up_with_its_reason(backend, recorder, message):
    pipe = small_pipeline(num_hidden_layers=1)
    expected = reference_answers(pipe, (TEXT[:9], ""))
    with_step(pipe, backend, recorder())
    with pytest.warns(UserWarning, match=message):
        assert answers(pipe, (TEXT[:9], "")) == expected


def test_layers_that_need_too_many_compilations_run_uncompiled():
    pipe = small_pipeline(num_hidden_layers=1)
    expected = reference_answers(pipe, (TEXT[:9], "ab"))
    with_step(pipe, Counting())
    with torch._dynamo.config.patch(recompile_limit=1), pytest.warns(UserWarning, match="without compiled layers"):
        assert answers(pipe, (TEXT[:9], "ab")) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text"])
def test_common_models_need_nothing_from_the_host(family, monkeypatch):
    """On the meta device, where reading a value raises and a copy from the host shows."""
    monkeypatch.setattr(KernelAttention, "launch", lambda self, layer, queries, *rest: torch.empty_like(queries))
    pipe = tiny_pipeline(tiny_model(family, **SMALL, head_dim=16))
    runner, planner = pipe.engine.runner, Planner(pipe.engine.runner.specs, 2, torch.device("meta"))
    runner = Runner(pipe.model.to("meta"), runner.info)
    shape = planner.shape(128, 1)
    attention = KernelAttention(planner, shape, planner.plan([], shape).to("meta"))
    with torch.inference_mode(), graphs.HostWatch(torch.device("meta")) as watch:
        logits = planned_logits(runner, attention)
    assert (watch.found, len(logits)) == (None, 1)


@pytest.mark.parametrize(
    "work", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: torch.where(x > 0), lambda x: x.new_tensor([1])]
)
def test_the_watch_sees_what_a_graph_cannot_hold(work):
    x = torch.ones(3, device=DEVICE)
    with torch.inference_mode(), graphs.HostWatch(DEVICE) as watch:
        work(x)
    assert watch.found is not None


@pytest.mark.gpu
def test_a_capture_replays_its_work_and_a_failed_one_leaves_the_card_and_the_collector_in_order():
    recorder, x = graphs.Recorder(DEVICE), torch.ones(3, device=DEVICE)

    def failing():
        if torch.cuda.is_current_stream_capturing():
            raise KeyError("only while capturing")
        return x + 1

    with torch.inference_mode(), recorder.turn():
        with pytest.raises(KeyError):
            recorder.capture(failing)
        replay, output = recorder.capture(lambda: 2 * x)
        x.fill_(4)
        replay()
    assert output.tolist() == [8, 8, 8]
    assert gc.isenabled()


@pytest.mark.parametrize("stage", ["compiler", "capture"])
@pytest.mark.parametrize("message", ["CUDA out of memory", "CUDA error: an illegal memory access was encountered"])
def test_a_fallback_swallows_no_device_error(stage, message):
    def fail(*_):
        raise RuntimeError(message)

    pipe, recorder = small_pipeline(num_hidden_layers=1), Rerun()
    recorder.capture = fail if stage == "capture" else recorder.capture
    ours = with_step(pipe, fail if stage == "compiler" else Counting(), recorder)
    with pytest.raises(RuntimeError, match=message):
        answers(pipe, (TEXT[:9], ""))
    assert not ours.fallbacks


def test_buckets_waste_little():
    assert [step.bucket(n) for n in (1, 2, 3, 33, 128, 129, 257, 512)] == [1, 2, 4, 64, 128, 256, 384, 512]


def test_without_a_card_a_slower_backend_says_why_with_no_warning():
    with warnings.catch_warnings(action="error"):
        backend = tiny_pipeline(tiny_model().double()).backend
    assert (backend.name, backend.fallbacks) == ("reference", {"the cpu backend": "it does not take torch.float64"})


def test_what_the_kernel_cannot_run_is_named():
    assert "float64" in cuda.unsupported_reason(tiny_pipeline(tiny_model(**SMALL).double()).engine.runner)
    assert cuda.unsupported_reason(small_pipeline().engine.runner) is None


def test_a_hybrid_runs_the_kernel_without_graphs():
    pipe, items = small_pipeline("lfm2", layer_types=["conv", "full_attention"]), [(TEXT[:9], "Who"), ("a", "?")]
    expected = reference_answers(pipe, *items)
    with pytest.warns(UserWarning, match="without CUDA graphs: its recurrent layers"):
        with_step(pipe)
    assert answers(pipe, *items) == expected


def test_llama4_scales_its_queries_by_each_rows_positions_in_a_graph():
    settings = {
        "head_dim": 16,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 4,
        "floor_scale": 2,
        "attn_scale": 1.0,
    }
    pipe = small_pipeline("llama4_text", moe_layers=[], intermediate_size_mlp=16, **settings)
    items = [(TEXT[:9], "Who"), ("a", "?")]
    expected, backend = reference_answers(pipe, *items), with_step(pipe, Counting())
    assert answers(pipe, *items) == expected
    assert backend.graphs and not backend.fallbacks
