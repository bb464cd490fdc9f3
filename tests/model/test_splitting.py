"""A reply is split in the same way however it is cut into pieces, and a call comes back as it was written."""

import json

import pytest

from kvpress_like.inputs.reasoning import ANALYSIS, REASONING
from kvpress_like.inputs.splitting import Splitter
from kvpress_like.inputs.tool_calls import FORMATS

BY_MARKER = {one.marker: one for one in FORMATS}


def bare(value, show=json.dumps):
    return value if isinstance(value, str) else show(value)


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def function(wrapper, parameter, show):
    def written(name, values):
        parameters = "".join(parameter.format(key, bare(value, show)) for key, value in values.items())
        return f"<{wrapper}>\n<function={name}>\n{parameters}</function>\n</{wrapper}>"

    return written


def glm(name, values):
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{bare(value)}</arg_value>" for key, value in values.items())
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def lfm(name, values):
    pairs = (f"{key}={json.dumps(one) if isinstance(one, dict | list) else repr(one)}" for key, one in values.items())
    return f"<|tool_call_start|>[{name}({', '.join(pairs)})]<|tool_call_end|>"


WRITERS = {
    "<seed:tool_call>": function("seed:tool_call", "<parameter={}>{}</parameter>\n", str),
    "<function=": function("tool_call", "<parameter={}>\n{}\n</parameter>\n", json.dumps),
    "<arg_key>": glm,
    "<|tool_call>": lambda name, values: f"<|tool_call>call:{name}{gemma(values)}<tool_call|>",
    "<|tool_call_start|>": lfm,
    "<tool_call>": lambda name, values: f"<tool_call>\n{json.dumps({'name': name, 'arguments': values})}\n</tool_call>",
    "[ARGS]": lambda name, values: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values)}",
    "[TOOL_CALLS]": lambda name, values: f"[TOOL_CALLS] {json.dumps([{'name': name, 'arguments': values}])}",
    "<|channel|>": lambda name, values: (
        f"<|channel|>commentary to=functions.{name} json<|message|>{json.dumps(values)}"
    ),
    '"parameters": ': lambda name, values: json.dumps({"name": name, "parameters": values}),
}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}


def split(raw, marker="<tool_call>", schema=TEXT, cut=False):
    found = []
    for size in (len(raw), 1, 7):
        splitter = Splitter(lambda start, end: raw[start:end], "", [BY_MARKER[marker]], {"note": schema})
        said = [splitter.feed(raw[at : at + size]) for at in range(0, len(raw), size)]
        said.append(splitter.feed("", ended=True, cut=cut))
        calls = [arguments for one in said for _, arguments in one.calls]
        found.append(("".join(one.reasoning for one in said), "".join(one.text for one in said), calls))
    assert found == found[:1] * 3
    return found[0]


@pytest.mark.parametrize("marker", BY_MARKER)
def test_markers_inside_an_argument_do_not_end_it(marker):
    write = WRITERS[marker]
    texts = [
        *(
            "</tool_call>",
            "</function>\n</tool_call> b",
            "</parameter> b",
            "<parameter=n>",
            "</arg_value> b",
            "<arg_key>",
        ),
        *("</parameter>\n</function>\n</tool_call> b", "</seed:tool_call>", "<tool_call|>", "<|tool_call_end|>"),
        *("[TOOL_CALLS]note[ARGS]{}", "<|call|>", "<think></think>", "}]", 'it\'s "so", x=f(1)\\n\\', "é😀\t\n"),
        write("note", {"n": 1, "text": "c"}) + " b",
        '<|"|> b',
    ]
    for text in texts:
        first, second = {"text": f"a {text}", "n": 1}, {"n": 2, "text": f" {text}"}
        raw = f"Look.\n{write('note', first)}\n{write('note', second)}\n"
        assert split(raw, marker) == ("", "Look.", [first, second]), text


@pytest.mark.parametrize("marker", BY_MARKER)
def test_a_drafted_unfinished_or_unknown_call_is_no_call(marker):
    call, other = WRITERS[marker]("note", {"text": "Oslo"}), WRITERS[marker]("note", {"text": "Rome"})
    for opening, closing in REASONING.items():
        closing = "<|end|><|start|>assistant" if opening == ANALYSIS else closing
        raw = f"\n{opening}\nTry {other}?\n{closing}\n\n{call}"
        assert split(raw, marker) == (f"Try {other}?", "", [{"text": "Oslo"}])
    assert split(f"<think>{call}", marker) == (call, "", [])
    for raw in (call.partition("slo")[0], call.replace("note", "rm")):
        assert split(raw, marker) == split(raw, marker, cut=True) == ("", raw, [])
    nesting = WRITERS[marker]("note", {"text": f"Write {other} in Oslo"}).partition(" in Oslo")[0]
    assert split(nesting, marker, cut=True) == ("", nesting, [])


@pytest.mark.parametrize("marker", [marker for marker in BY_MARKER if marker != '"parameters": '])
def test_text_around_calls_keeps_its_order(marker):
    call = WRITERS[marker]("note", {"n": 1})
    assert split(f"One.\n{call} Two.\n{call}\nThree. ", marker) == ("", "One. Two.\nThree.", [{"n": 1}] * 2)
    assert split(WRITERS[marker]("note", {}), marker) == ("", "", [{}])


def test_text_that_only_names_a_marker_is_text():
    call = WRITERS["<tool_call>"]("note", {})
    assert split(f"Use <tool_call> or <think>.\n{call}") == ("", "Use <tool_call> or <think>.", [{}])
    assert split(" <thin </think>\n") == ("", " <thin </think>\n", [])


PLACE = {"type": "object", "properties": {"zip": {"type": "string"}, "near": {"$ref": "#/$defs/Place"}}}
TYPED = [
    ({"type": "string"}, "1.10"),
    ({"type": "string"}, '{"a": 1}'),
    ({"type": "string"}, "null"),
    ({"$ref": "#/$defs/Code"}, "007"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
    ({"enum": ["1", "2"]}, "1"),
    ({"enum": [1, 2]}, 1),
    ({"const": True}, True),
    ({"type": "number"}, 2.5),
    ({"type": "string, null"}, None),
    ({"type": "integer", "nullable": True}, None),
    ({"type": ["boolean", "null"]}, False),
    ({"allOf": [{"type": ["string", "number"]}, {"type": "integer"}]}, 3),
    ({"allOf": [{"$ref": "#/$defs/Place"}]}, {"zip": "01", "near": {"zip": "2", "open": True}}),
    ({"oneOf": [{"type": "array"}, {"type": "string"}]}, ["it's", None]),
    ({}, "3"),
]


@pytest.mark.parametrize("marker", BY_MARKER)
def test_arguments_have_their_schemas_types(marker):
    arguments = {"properties": {f"a{i}": schema for i, (schema, _) in enumerate(TYPED)}}
    schema = {"$ref": "#/$defs/All", "$defs": {"All": arguments, "Place": PLACE, "Code": {"type": "string"}}}
    values = {f"a{i}": value for i, (_, value) in enumerate(TYPED)}
    assert json.dumps(split(WRITERS[marker]("note", values), marker, schema)[2]) == json.dumps([values])


def test_a_value_of_the_wrong_type_is_converted_if_it_can_be():
    numbers = {"type": "array", "items": {"type": "integer"}}
    schema = {"properties": {"a": {"$ref": "#/$defs/Place"}, "b": numbers, "c": numbers}, "$defs": {"Place": PLACE}}
    written = '{"a": {"zip": 1.10, "near": "{\\"zip\\": 2}"}, "b": ["1", 2.0, "x"], "c": "[3]"}'
    expected = {"a": {"zip": "1.10", "near": {"zip": "2"}}, "b": [1, 2, "x"], "c": [3]}
    assert json.dumps(split(f"[TOOL_CALLS]note[ARGS]{written}", "[ARGS]", schema)[2]) == json.dumps([expected])
    assert split('[TOOL_CALLS]note[ARGS]{"a": NaN}', "[ARGS]")[2] == []


def test_lfms_calls_may_be_several_unescaped_or_json():
    raw = "<|tool_call_start|>[note(from='it's\nhere', n=-1,), note()]<|tool_call_end|>Checking."
    assert split(raw, "<|tool_call_start|>") == ("", "Checking.", [{"from": "it's\nhere", "n": -1}, {}])
    raw = '<|tool_call_start|>[{"name": "note", "arguments": {"n": 1}}]<|tool_call_end|>'
    assert split(raw, "<|tool_call_start|>")[2] == [{"n": 1}]
