"""The names, arguments and attributes that kvpress's users rely on."""

import inspect
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

import kvpress_like as kv
from kvpress_like.presses.registry import PRESSES, make_press

from ..tiny import TEXT, tiny_model, tiny_pipeline
from .reference import kept

DOCS = Path(__file__).parents[2] / "docs"
# `r` is compression_ratio=0.0.
SIGNATURES = """
Random(r, seed=None)
Knorm(r)
KeyDiff(r)
StreamingLLM(r, n_sink=4)
SnapKV(r, window_size=64, kernel_size=5)
TOVA(r)
ObservedAttention(r)
ExpectedAttention(r, n_future_positions=512, n_sink=4, use_covariance=True, use_vnorm=True, epsilon=0.0)
Cap(r, tau=5.0, n_future_positions=512, n_sink=4, epsilon=1e-06)
LagKV(r, n_sink=4, lag_size=128, cross_scoring=False)
CUR(r, num_sinks=4, leverage_type='kv_product', use_random_leverage=False, use_local_approximation=True, \
local_window_size=16)
LeverageScore(r, sketch_dimension=48)
NonCausalAttn(r, chunk_size=256)
Compactor(r, sink_size_start=8, sink_size_end=4, chunk_size=256, sketch_dimension=48, blending=None)
PyramidKV(r, window_size=64, kernel_size=5, beta=20)
AdaKV(press, alpha_safeguard=0.2)
CriticalKV(press, epsilon=0.0001, first_stage_ratio=0.5)
CriticalAdaKV(press=None, alpha_safeguard=0.2, epsilon=0.0001, first_stage_ratio=0.5)
PerLayerCompression(press, compression_ratios)
SimLayerKV(lazy_threshold=1.0, n_last=1, n_recent=1024, n_initial=4)
DMS(press, threshold=None, sliding_window_size=128, decoding=False)
Block(press, block_size=128)
Chunk(press, chunk_length=1024)
ChunkKV(press, chunk_length=20)
EntropyGatedChunkKV(press, chunk_length=10, low_entropy_chunk_length=4)
KeyRerotation(press)
Composed(presses)
Finch(r, chunk_length=None, normalize_scores=True, rerotate_keys=True)
KVzip(r, layerwise=False, n_sink=4, kvzip_plus_normalization=False, chunk_size=2048)
KVgrad(r, layerwise=False, n_sink=4, chunk_size=512)
KVCompose(structured=True, compression_ratio=0, agg_task='max', agg_group='mean', agg_head='mean', add_v_norm=False, \
add_mean_across_heads=True, keep_token_lower_bound=0)
Decoding(base_press, compression_interval=512, target_size=2048, hidden_states_buffer_size=256)
CompressionRatioDecoding(base_press, compression_interval=512, hidden_states_buffer_size=256, \
target_compression_ratio=0.5)
CAM(base_press, compression_interval=512, target_size=2048, hidden_states_buffer_size=256, merge_budget=32)
PrefillDecoding(prefilling_press=None, decoding_press=None)
ThinK(key_channel_compression_ratio=0.0, window_size=32)
Merging(press=None, similarity_threshold=0.0, merge_fraction=1.0)
""".strip().splitlines()
KVPRESS_NAMES = """
adakv_compactor adakv_snapkv block_keydiff cam_adakv_snapkv cam_knorm cam_streaming_llm cam_tova chunkkv compactor
critical_adakv_expected_attention critical_adakv_snapkv critical_expected_attention critical_snapkv cur
decoding_adakv_expected_attention_e2 decoding_adakv_snapkv decoding_keydiff decoding_knorm decoding_qfilter
decoding_streaming_llm decoding_tova duo_attention duo_attention_on_the_fly expected_attention fastkvzip finch keydiff
knorm kvcompose kvcompose_unstructured kvzap_linear kvzap_mlp kvzap_mlp_head kvzap_mlp_layer kvzip kvzip_plus lagkv lukv
merging_expected_attention merging_knorm merging_kvzap_mlp merging_snapkv no_press observed_attention pyramidkv qfilter
random RestoreKV RestoreKV_plus snap_think snapkv streaming_llm think tova
"""


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_the_arguments_are_kvpresss(signature):
    name = signature.partition("(")[0]
    parameters = inspect.signature(getattr(kv, f"{name}Press")).parameters.values()
    found = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
    assert f"{name}({found})".replace("(compression_ratio=0.0", "(r") == signature


def test_the_registry_has_kvpresss_names():
    assert set(KVPRESS_NAMES.split()) <= PRESSES.keys()


def test_options_reach_the_member_that_has_them():
    press = make_press(" Snap-Think", 0.25, key_channel_compression_ratio=0.5, kernel_size=3)
    assert press == kv.ComposedPress([kv.SnapKVPress(0.25, kernel_size=3), kv.ThinKPress(0.5)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_press("snapvk"), "did you mean 'snapkv'"),
        (lambda: make_press("snapkv", window=3), "did you mean 'window_size'"),
        (lambda: make_press("think", 0.5), "takes no ratio; its options are key_channel_compression_ratio"),
        (lambda: make_press("lagkv", lag_size=0), "lag_size"),
        (lambda: make_press("cur", use_random_leverage="no"), "use_random_leverage must be True or False"),
        (lambda: kv.CURPress(leverage_type="keys"), "leverage_type must be one of"),
        (lambda: kv.PyramidKVPress(beta=0.5), "beta"),
        (lambda: kv.ThinKPress(1.5), "key_channel_compression_ratio"),
        (lambda: kv.KVComposePress(0.5), "the second is the ratio"),
        (lambda: kv.KVComposePress(agg_head="sum"), "agg_head"),
        (lambda: kv.MergingPress(kv.KnormPress(), merge_fraction=0), "merge_fraction"),
        (lambda: kv.EntropyGatedChunkKVPress(kv.KnormPress(), 4), "must be below chunk_length"),
        (lambda: kv.PerLayerCompressionPress(kv.KnormPress(), 0.5), "list of ratios"),
        (lambda: kv.PerLayerCompressionPress(kv.KnormPress(), [0.5, 50]), r"compression_ratios\[1\]"),
        (lambda: kv.DecodingPress(kv.KnormPress(), 0), "compression_interval"),
        (lambda: kv.CompressionRatioDecodingPress(kv.KnormPress(), target_compression_ratio=1), "target_compression"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("press", "message"),
    [
        (kv.DMSPress(kv.KnormPress()), "needs a threshold"),
        (kv.PerLayerCompressionPress(kv.KnormPress(), [0.5]), "1 values, and the model has 3 layers"),
        (kv.FinchPress(0.5), "update_model_and_tokenizer"),
    ],
)
def test_what_is_still_missing_at_use_is_refused_before_the_prefill(pipe, press, message):
    with pytest.raises(ValueError, match=message):
        pipe.compress(TEXT, press, progress=lambda *report: pytest.fail("the prefill began"))


@pytest.mark.parametrize(
    ("ids", "message"), [([1, 2], "0 delimiters"), ([0, 1, 0, 2], "2 delimiters"), ([1, 0, 2, 2, 2], "chunk_length")]
)
def test_finch_checks_each_context(ids, message):
    press = kv.FinchPress(0.5, chunk_length=6)
    press.delimiter_token_id = 0
    press.prepare([1, 0, 2])
    with pytest.raises(ValueError, match=message):
        press.prepare(ids)


def test_kvcompose_says_when_the_second_reading_does_not_fit():
    with pytest.raises(ValueError, match="max_context_length=100"):
        tiny_pipeline(tiny_model(max_position_embeddings=200)).compress(TEXT, kv.KVComposePress(True, 0.5))


def test_kvcompose_refuses_ids_that_the_model_lacks(pipe):
    press = kv.KVComposePress(True, 0.5)
    press.register_prompt_ids([[5, 9999]])
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        pipe.compress(TEXT, press)


def test_warnings(pipe):
    with pytest.warns(UserWarning, match="use_vnorm=False"):
        kv.CriticalKVPress(kv.ExpectedAttentionPress())
    with pytest.warns(UserWarning, match="ignores its base press's compression_ratio"):
        kv.DecodingPress(kv.KnormPress(0.5))
    with pytest.warns(UserWarning, match="up to 1029 tokens"):
        pipe.compress(TEXT, kv.SimLayerKVPress(0.5))
    with pytest.warns(UserWarning, match="no effect"):
        kv.ComposedPress([]).compression_ratio = 0.5


@pytest.mark.parametrize("wrap", [kv.AdaKVPress, kv.CriticalKVPress, kv.ChunkKVPress, kv.KeyRerotationPress])
def test_a_wrappers_ratio_is_the_inner_presss(wrap):
    press = wrap(kv.KnormPress(0.1))
    press.compression_ratio = 0.4
    assert (press.with_ratio(0.7).compression_ratio, press.press.compression_ratio) == (0.7, 0.4)


@pytest.mark.parametrize(
    ("press", "error"),
    [(kv.SimLayerKVPress(0.1, 3, 16), ValueError), (kv.DMSPress(kv.KnormPress(), -4.6, 16), AssertionError)],
)
def test_a_measured_ratio_is_the_latest_runs(pipe, press, error):
    with pytest.raises(error, match="only after"):
        _ = press.compression_ratio
    settings = press.settings()
    for text in (TEXT, TEXT[:60]):
        report = pipe.compress(text, press).compression
        assert 0 < press.compression_ratio == pytest.approx(1 - report["kept_entries"] / report["total_entries"])
    assert len(press.compression_ratios) == 3 and press.settings() == settings
    with pytest.raises(AttributeError):
        press.compression_ratio = 0.5


def test_derived_ratios(pipe):
    assert kv.PerLayerCompressionPress(kv.KnormPress(), (0.25, 0.75)).compression_ratio == 0.5
    press = kv.ComposedPress([kv.KnormPress(), kv.ThinKPress(0.5)])
    assert press.compression_ratio is None
    for _ in range(2):  # what the first run reports must not count as a ratio beside the budget
        pipe.compress(TEXT, press, budget=76)
        assert press.compression_ratio == pytest.approx(1 - 0.5 * 0.75)


def test_pyramids_layer_budget_can_be_read_and_overridden(pipe):
    press = kv.PyramidKVPress(0.5, 2)
    budgets = [press.get_layer_budget(block.self_attn, 152) for block in pipe.model.model.layers]
    assert [len(heads[0]) for heads in kept(pipe.compress(TEXT, press))] == budgets == [148, 76, 4]

    @dataclass
    class Stairs(kv.PyramidKVPress):
        def get_layer_budget(self, module, q_len):
            return q_len - 10 * module.layer_idx

    assert [len(heads[0]) for heads in kept(pipe.compress(TEXT, Stairs(0.5)))] == [152, 142, 132]


def test_the_table_of_presses_is_complete():
    page = (DOCS / "presses.md").read_text()
    names = [name for name in kv.presses.__all__ if name.endswith("Press") and name not in ("BasePress", "ScorerPress")]
    assert [name for name in names if f"| {name.removesuffix('Press')} |" not in page] == []


@pytest.mark.parametrize(("page", "end"), [("presses.md", "## Learned"), ("writing-a-press.md", "## Codecs")])
def test_the_examples_in_the_docs_run(tmp_path, page, end):
    script, (text, _) = tmp_path / "examples.py", (DOCS / page).read_text().split(end)
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    results = []

    def recording(*args, **options):
        results.append(pipe(*args, **options | {"max_new_tokens": 3}))
        return results[-1]

    pipe = tiny_pipeline()  # the Finch example adds a token to it
    recording.model, recording.tokenizer = pipe.model, pipe.tokenizer

    runpy.run_path(str(script), {"pipe": recording, "text": TEXT, "question": "Who?"})
    assert results and all(result["details"]["token_ids"] for result in results)
