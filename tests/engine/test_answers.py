"""An answer's text spells its tokens, and its reasoning is given apart."""

import pytest

from ..model.templates import KINDS, pipeline_for, saying

CHANNELS = "<|channel|>analysis<|message|>User asks.<|end|><|start|>assistant<|channel|>final<|message|>Ada."


def answered(pipe, ids, question="Who?", **options):
    stream = pipe.stream("Notes.", question, **saying(ids), **options)
    assert "".join(stream) == stream.result["answer"]
    return stream.result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["brackets", None])
def test_a_prefix_and_its_answer_spell_their_tokens(template, kind):
    pipe = pipeline_for(template, kind)
    for prefix, rest in (("It is", " a  cat"), ("It i", "s"), ("Smile\n", "😀 a"), ("It", "  a")):
        head, ids = (pipe.tokenizer.encode(text, add_special_tokens=False) for text in (prefix, prefix + rest))
        assert answered(pipe, ids[len(head) :], answer_prefix=prefix)["answer"] == rest


def test_the_space_before_a_fresh_answer_is_the_templates():
    pipe = pipeline_for("brackets", "sentencepiece")
    ids = pipe.tokenizer.encode("A cat", add_special_tokens=False)
    assert answered(pipe, ids)["answer"] == pipe.tokenizer.decode(ids) == "A cat"


def test_a_stop_string_may_begin_with_the_first_space():
    result = pipeline_for("brackets", "sentencepiece", says="▁a")("Notes.", answer_prefix="It is", stop_strings=" a")
    assert (result["answer"], len(result["details"]["token_ids"])) == ("", 1)


@pytest.mark.parametrize(
    ("template", "options", "said", "expected"),
    [
        ("may think", {"enable_thinking": True}, "<think>\nHm.\n</think>\n\nAda.", ("Hm.", "Ada.")),
        ("may think", {"enable_thinking": True}, "<think>\nHm, Ada", ("Hm, Ada", "")),
        ("may think", {}, " Ada </think> <think>", ("", " Ada </think> <think>")),
        ("always thinks", {}, "Hm.\n</think>\n\nAda.", ("Hm.", "Ada.")),
        ("always thinks", {}, "Hm, Ada", ("Hm, Ada", "")),
        ("always thinks", {"answer_prefix": "It is"}, " Ada.", ("", " Ada.")),
        ("always thinks", {"answer_prefix": "<think>So"}, " who?</think>Ada.", ("who?", "Ada.")),
        ("switch named thinking", {"enable_thinking": True}, "Hm.</think>Ada.", ("Hm.", "Ada.")),
        ("switch named thinking", {}, "Ada.", ("", "Ada.")),
        ("plain", {"question": "What is <think>?"}, "A tag.", ("", "A tag.")),
        ("plain", {}, "[THINK]Hm.[/THINK]Ada.", ("Hm.", "Ada.")),
    ],
)
def test_reasoning_stays_in_the_answer_and_is_given_apart(template, options, said, expected):
    pipe = pipeline_for(template)
    result = answered(pipe, pipe.tokenizer.encode(said), **options)
    assert (result["answer"], result["details"]["reasoning"], result["details"]["final_answer"]) == (said, *expected)


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (CHANNELS, ("User asks.\n\nAda.", "User asks.", "Ada.")),
        (CHANNELS.removesuffix("nal<|message|>Ada."), ("User asks.\n\n", "User asks.", "")),
        ("<|channel|>final<|message|>Ada.", ("Ada.", "", "Ada.")),
    ],
)
def test_the_names_of_channels_are_no_part_of_the_text(said, expected):
    pipe = pipeline_for("channels")
    result = answered(pipe, pipe.tokenizer.encode(said))
    assert (result["answer"], result["details"]["reasoning"], result["details"]["final_answer"]) == expected
