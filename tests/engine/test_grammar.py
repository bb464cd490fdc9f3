"""Answers under a JSON schema. The model is random, so only the grammar can make them valid."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from ..model.templates import KINDS, pipeline_for
from ..tiny import TEXT

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "b", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def chain(n, link=lambda ref: ref, last=None):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(n)}
    return {"$defs": links | {f"d{n}": last or {"const": 1}}, "$ref": "#/$defs/d0"}


ANCHORED = {f"d{i}": {"$anchor": f"d{i}", "items": {"$ref": f"#d{i + 1}"}} for i in range(1000)}
TOO_LARGE = [
    (chain(200), "128 levels"),
    (chain(25, lambda ref: {"allOf": [ref, ref]}), "1,000,000 values"),
    ({"type": "string", "pattern": "((a{1000}){1000}){1000}"}, "1,000,000 repeats"),
    ({"$defs": dict(reversed(chain(200)["$defs"].items()))}, "128 levels"),
    (json.loads('{"items":' * 200 + "{}" + "}" * 200), "128 levels"),
    ({"$defs": ANCHORED, "$ref": "#d0"}, "800 levels"),
    ({"enum": list(range(30_000))}, "20,000 values"),
    ({"const": "a" * 300_000}, "200,000 characters"),
    ({"properties": {f"p{i}": {} for i in range(3000)}}, "2,000 names"),
    ({"minItems": 10**9}, "1,000,000 repeats"),
    ({"pattern": "a?" * 6000}, "10,000 characters"),
]
SAMPLED = {"do_sample": True, "max_new_tokens": 100}


def test_sampled_answers_validate(pipe):
    out = pipe([{"context": "", "seed": seed} for seed in range(200)], json_schema=SCHEMA, batch_size=64, **SAMPLED)
    assert {one["details"]["finish_reason"] for one in out} == {"eos"}
    assert len({one["answer"] for one in out}) > 150
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for one in out:
        validator.validate(json.loads(one["answer"]))


def test_an_object_gets_no_properties_of_the_models_own_unless_they_are_allowed(pipe):
    inner = {"type": "object", "properties": {"b": {"const": 1}}, "required": ["b"]}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "required": ["a"], "$defs": {"b": inner}}
    commas = dict.fromkeys(pipe.tokenizer.encode(","), 100)
    assert json.loads(pipe("", json_schema=schema, logit_bias=commas)["answer"]) == {"a": {"b": 1}}
    for free in (inner | {"additionalProperties": True}, {"allOf": [inner, {"properties": {"c": {"const": 2}}}]}):
        assert "," in pipe("", json_schema=free, logit_bias=commas, max_new_tokens=12)["answer"]


def test_speculation_and_batch_mates_change_nothing(pipe):
    text, options = '{"name": "ab", "age": 7} {"name":"","age":1,"tags":[]}', {"seed": 3, **SAMPLED}
    alone = pipe(text, json_schema=SCHEMA, **options)["details"]
    items = [{"context": text}, {"context": text, "json_schema": SCHEMA}]
    free, guided = (one["details"] for one in pipe(items, prompt_lookup_num_tokens=5, **options))
    assert guided["token_ids"] == alone["token_ids"]
    assert guided["model_calls"] < alone["model_calls"]
    assert free["token_ids"] == pipe(text, **options)["details"]["token_ids"]


def test_a_finished_value_ends_the_row_whatever_the_mask(pipe):
    class Answer(pydantic.BaseModel, extra="forbid"):
        sure: Literal["yes"]

    for options in ({"ignore_eos": True}, {"min_new_tokens": 40}, {"eos_token_id": 1}):
        out = pipe(TEXT, json_schema=Answer, **options)
        assert Answer.model_validate_json(out["answer"]).sure == "yes"
        assert out["details"]["stop"] == options.get("eos_token_id", 2)
    assert pipe(TEXT, json_schema=Answer, max_new_tokens=3)["details"]["finish_reason"] == "length"


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    ("template", "markers"),
    [("always thinks", ["</think>"]), ("may think", ["<think>", "</think>"]), ("channels", ["<|end|>"])],
)
def test_reasoning_comes_before_the_json(template, markers, kind):
    pipe = pipeline_for(template, kind)
    bias = dict.fromkeys(pipe.tokenizer.convert_tokens_to_ids(markers), 100)
    bias |= dict.fromkeys(pipe.tokenizer.convert_tokens_to_ids(["a"]), 50)
    details = pipe(TEXT, json_schema={"const": [1]}, enable_thinking=True, logit_bias=bias, max_new_tokens=80)[
        "details"
    ]
    assert (details["final_answer"], details["finish_reason"]) == ("[1]", "eos")
    assert pipe.tokenizer.convert_tokens_to_ids(markers[-1]) in details["token_ids"]


def test_schemas_within_the_limits_are_enforced(pipe):
    recursive = chain(20, lambda ref: {"anyOf": [ref]}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 0})
    assert [pipe("", json_schema=one)["answer"] for one in (chain(100), recursive)] == ["1", "[]"]


def test_a_model_that_is_told_not_to_think_starts_with_the_json():
    assert pipeline_for("may think", says="<think>")(TEXT, json_schema={"const": 1})["answer"] == "1"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"type": "string", "pattern": "(?<=a)b"}}, "pattern '.*b': look-around"),
        *(({"json_schema": schema}, words) for schema, words in TOO_LARGE),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {}, "eos_token_id": []}, "eos_token_id"),
        ({"grammar": "start: /a/"}, "unknown option"),
    ],
)
def test_refusals(pipe, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        pipe(TEXT, **options)
