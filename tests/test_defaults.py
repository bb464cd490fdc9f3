"""A ratio, a budget or a size with no press."""

import pytest

import kvpress_like as kv

from .model.families import LATENT, family_model
from .presses.reference import assert_same_context, kept
from .tiny import TEXT, tiny_model, tiny_pipeline


def test_a_ratio_or_a_budget_alone_is_fitted(pipe):
    by_ratio, by_budget = pipe.compress(TEXT, ratio=0.75), pipe.compress(TEXT, budget=30)
    assert kept(by_ratio) == kept(pipe.compress(TEXT, kv.FittedPress(0.75)))
    assert kept(by_budget) == kept(pipe.compress(TEXT, kv.FittedPress(), budget=30))
    assert by_ratio.compression["chosen_press"] == by_budget.compression["chosen_press"] == "FittedPress"
    assert by_ratio.bits is None
    assert pipe(TEXT, question="Who?", ratio=0.75, max_new_tokens=1)["compression"] == by_ratio.compression


def test_a_ratio_goes_to_a_named_press_and_replaces_the_pipelines_own(pipe):
    expected = pipe.compress(TEXT, kv.KnormPress(0.5))
    assert_same_context(pipe.compress(TEXT, kv.KnormPress(), ratio=0.5), expected)
    with_default = tiny_pipeline(ratio=0.9)
    assert_same_context(with_default.compress(TEXT, kv.KnormPress(0.5)), expected)
    assert (
        with_default.compress(TEXT, None).n_entries == pipe.compress(TEXT, ratio=0).n_entries == 2 * expected.n_entries
    )
    assert with_default.compress(TEXT, budget=20).n_entries == 6 * 20


def test_a_context_grows_and_shrinks_by_the_choice_that_it_remembers(pipe, tmp_path):
    pipe.compress(TEXT, ratio=0.5).save(tmp_path / "context")
    segments = []
    grown = pipe.extend(
        kv.CompressedContext.load(tmp_path / "context"), TEXT * 3, progress=lambda *told: segments.append(told)
    )
    assert [told for told in segments if told[0] == "fit"][-1] == ("fit", 1, 1)  # only the new text is fitted
    for context, ratio in ((grown, 0.5), (pipe.compress(grown, ratio=0.8), 0.8)):
        assert context.compression["chosen_press"] == "FittedPress"
        assert context.compression["chosen_ratio"] == pytest.approx(ratio, abs=0.01)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma4_text", "qwen3_5_text"])
@pytest.mark.parametrize("size", [{"ratio": 0.01}, {"ratio": 0.5}, {"budget": 145}, {"ratio": 0.02, "bits": 4}])
def test_no_default_holds_more_than_no_press(family, size):
    pipe = tiny_pipeline(family_model(family))
    context, plain = pipe.compress(TEXT, **size), pipe.compress(TEXT, bits=size.get("bits"))
    assert context.n_entries < plain.n_entries
    assert context.nbytes <= plain.nbytes


def test_expanded_latents_are_weighed_against_the_models_own_cache():
    pipe = tiny_pipeline(tiny_model("deepseek_v3", **LATENT))
    with pytest.warns(UserWarning, match="expanded"):
        context = pipe.compress(TEXT, kv.AdaKVPress(kv.SnapKVPress(0.5)))
    assert context.compression["full_bytes"] == pipe.compress(TEXT).nbytes < context.nbytes


@pytest.mark.parametrize("size", [{"ratio": 0.5}, {"max_cache_bytes": 16_000}])
def test_a_text_that_fills_the_positions_gets_a_press_that_needs_none(size):
    pipe = tiny_pipeline(tiny_model(max_position_embeddings=200))
    assert pipe(TEXT, question="Who?", max_new_tokens=2, **size)["compression"]["chosen_press"] == "AdaKVPress"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1}, r"ratio \(the fraction removed\) must be in"),
        ({"ratio": 0.5, "budget": 9}, "ratio or budget, not both"),
        ({"ratio": 0.5, "max_cache_bytes": "1MB"}, "ratio or max_cache_bytes, not both"),
        ({"ratio": 0.5, "press": kv.KnormPress(0.2)}, "or the press's compression_ratio, not both"),
        ({"ratio": 0.5, "press": kv.AutoPress()}, "takes no ratio"),
    ],
)
def test_sizes_that_clash_are_refused(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        pipe.compress(TEXT, **options)
