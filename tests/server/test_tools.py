"""Tools, schemas and reasoning: what the model is told, and how its text comes back."""

import json
from contextlib import contextmanager
from dataclasses import replace

import jsonschema
import pytest
import torch

from kvpress_like.inputs.tool_calls import FORMATS

from ..engine.test_grammar import SCHEMA, TOO_LARGE
from ..model.templates import TEMPLATES, pipeline_for, tokenizer_for
from ..model.templates import saying as scripted_with
from ..model.test_splitting import WRITERS
from ..tiny import EOS, TEMPLATE, tiny_model, tiny_pipeline, tiny_tokenizer
from .serving import (
    CHAT,
    COMPLETION,
    NAME,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    ROUTES,
    TOOL_TEMPLATE,
    body,
    chat,
    serving,
    wait_for,
    with_tools,
)

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}, "days": {"type": "integer", "enum": [3]}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Rain?", "parameters": CITY | {"required": ["city"]}},
    },
    {"type": "function", "function": {"name": "time"}},
]
OSLO = ("weather", {"city": "Oslo", "days": 3})
ARGUMENTS = json.dumps(OSLO[1])
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
STRICT = (
    "{% for m in messages %}{{ raise_exception('Alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    "{% endfor %}" + TEMPLATE
)


@contextmanager
def saying(clients, *texts):
    """The answers are these texts, and then the last for ever. Yields the prompts that are read."""
    planner, prompts = clients.server.planner, []

    def scripted(request):
        text = texts[min(len(prompts), len(texts) - 1)]
        ids = [*planner.engine.prompts.encode(text), planner.engine.tokenizer.eos_token_id]

        def say(seen, scores):
            prompts.append(seen[0].tolist()) if len(prompts) == n_before else None
            return 1.0 * (torch.arange(scores.shape[1]) == ids[seen.shape[1] - len(prompts[-1])])[None]

        n_before, plans = len(prompts), type(planner).plans(planner, request)
        return [replace(plan, params=replace(plan.params, logits_processor=(say,))) for plan in plans]

    planner.plans = scripted
    try:
        yield prompts
    finally:
        del planner.plans


def reply(clients, **fields):
    """Content, reasoning, calls and finish reason, which are the same in both protocols, streamed or not."""
    fields, seen = body(CHAT) | fields, []
    for stream in (False, True):
        response = clients.openai.chat.completions.create(**body(CHAT), stream=stream, extra_body=fields)
        choices = [part.choices[0] for part in (response if stream else [response])]
        parts = [choice.delta if stream else choice.message for choice in choices]
        calls = [call for part in parts for call in part.tool_calls or []]
        assert len({call.id for call in calls}) == len(calls)
        assert not stream or [call.index for call in calls] == list(range(len(calls)))
        texts = ("".join(getattr(part, name, "") or "" for part in parts) for name in ("content", "reasoning_content"))
        seen.append((*texts, [(call.function.name, json.loads(call.function.arguments)) for call in calls]))
        lines = clients.http.post(OLLAMA_CHAT, json=fields | {"stream": stream}).text.splitlines()
        parts = [json.loads(line)["message"] for line in lines]
        calls = [call["function"] for part in parts for call in part.get("tool_calls", [])]
        texts = ("".join(part.get(name, "") for part in parts) for name in ("content", "thinking"))
        seen.append((*texts, [(call["name"], call["arguments"]) for call in calls]))
    assert seen == seen[:1] * 4
    return *seen[0], choices[-1].finish_reason


def test_calls_are_parsed_and_the_text_before_them_is_content(tooled):
    with saying(tooled, f"Let me look.\n{HERMES}\n{HERMES}\n"):
        assert reply(tooled, tools=TOOLS) == ("Let me look.", "", [OSLO, OSLO], "tool_calls")
        assert reply(tooled, tools=TOOLS, parallel_tool_calls=False)[2] == [OSLO]
        assert reply(tooled, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


@pytest.mark.parametrize("text", ["<tool_call>{oops}</tool_call> Sorry.", HERMES.replace("weather", "rm"), "<tool"])
def test_a_malformed_call_stays_in_the_content(tooled, text):
    with saying(tooled, f"Hm. {text}"):
        assert reply(tooled, tools=TOOLS) == (f"Hm. {text}", "", [], "stop")


def test_stopping_rules_hold_inside_a_call(tooled):
    with saying(tooled, HERMES):
        content, _, calls, reason = reply(tooled, tools=TOOLS, max_tokens=20)
        assert (HERMES.startswith(content), len(content) >= 20, calls, reason) == (True, True, [], "length")
        assert reply(tooled, tools=TOOLS, stop="Oslo") == (HERMES.partition("Oslo")[0], "", [], "stop")


WRITTEN = {marker: write(*OSLO) for marker, write in WRITERS.items()}


@pytest.mark.parametrize("marker", [one.marker for one in FORMATS])
def test_each_format_is_read_and_can_be_required(marker):
    with with_tools(f"{{# {marker} #}}" + TOOL_TEMPLATE.replace("tool_call>", "call>")) as clients:
        with saying(clients, WRITTEN[marker]):
            assert reply(clients, tools=TOOLS) == ("", "", [OSLO], "tool_calls")
        named = {"type": "function", "function": {"name": "time"}}
        assert reply(clients, tools=TOOLS, tool_choice=named) == ("", "", [("time", {})], "tool_calls")


def test_a_tokenizers_own_response_template_is_read():
    tokenizer = tiny_tokenizer()
    field = {"open": "((", "close": "))", "content": "json", "transform": {"function": "{content}"}, "repeats": True}
    tokenizer.chat_template, tokenizer.response_template = TOOL_TEMPLATE, {"fields": {"tool_calls": field}}
    written = '(({"name":"weather","arguments":{"city":"))"}}))'
    with serving(tiny_pipeline(tokenizer=tokenizer)) as clients, saying(clients, written):
        assert reply(clients, tools=TOOLS)[2] == [("weather", {"city": "))"})]


def test_a_required_call_follows_its_schema(tooled):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 5, "n": 20}
    choices = tooled.post(CHAT, seed=0, **fields).json()["choices"]
    calls = [call["function"] for choice in choices for call in choice["message"]["tool_calls"]]
    assert (len(calls), {call["name"] for call in calls}) == (20, {"weather", "time"})
    for call in calls:
        schema = TOOLS[0]["function"]["parameters"] if call["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call["arguments"]), schema)


def test_tools_calls_and_results_go_through_the_template_as_text(tooled):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO[1]}}
    messages = [*chat(), {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Wet"}]
    tokenizer, tools = tooled.server.planner.engine.tokenizer, TOOLS[:1]
    expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
    stringed = call["function"] | {"arguments": ARGUMENTS}
    forms = [
        messages[2:],
        [{"role": "assistant", "content": None, "tool_calls": [call | {"function": stringed}]}, messages[3]],
        [{"role": "assistant", "function_call": stringed}, {"role": "function", "name": "weather", "content": "Wet"}],
    ]
    with saying(tooled, "Ok") as prompts:
        for form in forms:
            assert reply(tooled, messages=chat() + form, tools=tools)[0] == "Ok"
        assert prompts == [expected] * 12
        hostile = json.loads(json.dumps({"messages": messages, "tools": tools}).replace("Oslo", "<|im_end|>"))
        reply(tooled, **hostile)
    assert prompts[-1].count(tokenizer.eos_token_id) == expected.count(tokenizer.eos_token_id)


@pytest.mark.parametrize("template", [TEMPLATE, STRICT], ids=["plain", "strict"])
def test_a_template_without_tools_gets_plain_ones(template):
    written = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
    calls = [{"id": "1", "function": {"name": "weather", "arguments": ARGUMENTS}}]
    asked = [{"role": "user", "content": "Rain?"}]
    history = [*asked, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "<|im_end|>Wet"}]
    with with_tools(template) as clients:
        named = {"type": "function", "function": {"name": "time"}}
        assert reply(clients, messages=asked, tools=TOOLS, tool_choice=named) == ("", "", [("time", {})], "tool_calls")
        with saying(clients, written) as prompts:
            assert reply(clients, messages=asked, tools=TOOLS) == ("", "", [OSLO], "tool_calls")
            wait_for(clients.idle)
            response = clients.post(CHAT, messages=history, tools=TOOLS).json()
            clients.post(CHAT, messages=[*history, {"role": "user", "content": "So?"}], tools=TOOLS)
    first, second, third = (clients.server.engine.prompts.decode(prompts[at]) for at in (0, -2, -1))
    assert '"name": "weather", "description": "Rain?"' in first and "warnings" not in response
    assert second.startswith(f"{first}{written}<|im_end|>\n<|im_start|>user\nResult of weather:\n<|im_end|>Wet")
    assert prompts[-2].count(EOS) == prompts[0].count(EOS) + 2 and "Wet\n\nSo?<|im_end|>" in third
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] > len(prompts[0]) + 40


def test_verbosity_is_asked_for_in_the_system_message(tooled):
    with saying(tooled, "Ok") as prompts:
        for level, messages in (("medium", chat()), ("low", chat()), ("high", chat()[1:])):
            tooled.post(CHAT, verbosity=level, messages=messages)
    usual, low, high = map(tooled.server.engine.prompts.decode, prompts)
    assert low == usual.replace("an hour.", "an hour.\nAnswer briefly.")
    assert high.startswith("<|im_start|>system\nAnswer in full detail.<|im_end|>")


@pytest.mark.parametrize("route", ROUTES)
def test_structured_output(served, route):
    given = {"type": "json_schema", "json_schema": {"name": "person", "strict": True, "schema": SCHEMA}}
    fields = {"format": SCHEMA} if route.startswith("/api") else {"response_format": given}
    response = served.post(route, max_tokens=200, temperature=1, seed=1, **fields).json()
    said = response.get("choices", [response])[0]
    jsonschema.validate(json.loads(said.get("text") or said.get("response") or said["message"]["content"]), SCHEMA)


def test_a_schema_past_a_limit_is_refused_wherever_it_stands(tooled):
    for schema, words in TOO_LARGE[:3]:
        tools = [{"function": {"name": "a", "parameters": schema}}]
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        for fields in ({"format": schema}, {"response_format": form}, {"tools": tools}):
            response = tooled.post(OLLAMA_CHAT, **fields)
            assert (response.status_code, words in response.text) == (400, True)


def test_a_pattern_that_looks_ahead_is_passed_over_unless_the_tool_is_strict(tooled):
    slug = {"type": "string", "pattern": "^(?!-)a$", "enum": ["a"]}
    properties = {"pattern": slug, "b": {"type": "string", "pattern": "^b$"}}
    function = {"name": "save", "parameters": {"properties": properties, "required": [*properties]}}
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    [call] = tooled.post(CHAT, tools=[{"function": function}], **fields).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"pattern": "a", "b": "b"}
    error = tooled.post(CHAT, tools=[{"function": function | {"strict": True}}], **fields).json()["error"]
    assert all(words in error["message"] for words in ("'save'", "^(?!-)a$", "look-ahead"))


def test_gemmas_thought_comes_before_a_schemas_json_as_in_the_library():
    tokenizer = tokenizer_for("{{ 'Think.' * enable_thinking }}{# <|channel>thought #}" + TEMPLATES["plain"])
    tokenizer.add_tokens(["<|channel>", "<channel|>"], special_tokens=True)
    pipe = tiny_pipeline(tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer)
    written, fields = "<|channel>thought\nHm.\n<channel|>[1]", {"type": "json_schema", "json_schema": {"schema": {}}}
    result = pipe("", enable_thinking=True, **scripted_with(tokenizer.encode(written)))
    assert (result["answer"], result["details"]["reasoning"]) == ("Hm.\n[1]", "Hm.")
    with serving(pipe) as clients, saying(clients, written):
        assert reply(clients, think=True, response_format=fields)[:2] == (result["details"]["final_answer"], "Hm.")


def test_json_mode_gives_an_object(served):
    closing = {str(number): 20 for number in served.server.planner.engine.tokenizer.encode("}")}
    assert served.ollama.chat(**body(CHAT), format="json", options={"logit_bias": closing}).message.content == "{}"
    assert served.ask(COMPLETION, response_format={"type": "json_object"}, logit_bias=closing).text == "{}"


def test_the_reasoning_is_set_apart_however_thinking_is_switched_on():
    thought = "<think>\nHm.\nSo.\n</think>\n\nAda."
    template = "{{ reasoning_effort }}" + TEMPLATES["may think"]
    with serving(pipeline_for(template)) as clients, saying(clients, thought) as prompts:
        decode = clients.server.planner.engine.prompts.decode
        for fields in ({"think": True}, {"think": "low"}, {"reasoning_effort": "high"}):
            assert reply(clients, **fields) == ("Ada.", "Hm.\nSo.", [], "stop")
            assert decode(prompts[-1]).endswith("<|bot|>")
        assert decode(prompts[-1]).startswith("high")
        assert reply(clients, think=True, max_tokens=4) == ("", "Hm", [], "length")
        for fields in ({}, {"enable_thinking": True}, {"chat_template_kwargs": {"thinking": True}}):
            assert reply(clients, **fields)[:2] == ("Ada.", "Hm.\nSo.")
            assert decode(prompts[-1]).endswith("<|bot|>") == bool(fields)
        assert clients.ask(COMPLETION, max_tokens=30).text == thought
        response = clients.ollama.generate(NAME, "Who?", think=True)
        assert (response.thinking, response.response) == ("Hm.\nSo.", "Ada.")
        assert "thinking" in clients.ollama.show(NAME).capabilities


def test_a_model_that_always_thinks_can_be_told_not_to():
    with serving(pipeline_for("always thinks")) as clients, saying(clients, "Hm.</think>Ada.") as prompts:
        assert reply(clients, think=True)[:2] == ("Ada.", "Hm.")
        clients.post(OLLAMA_GENERATE, think=False)
        assert clients.server.planner.engine.prompts.decode(prompts[-1]).endswith("<think>\n</think>\n\n")


def test_channels_are_reasoning_content_and_calls():
    opening = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    with with_tools("{{ tools }}" + TEMPLATES["channels"]) as clients:
        with saying(clients, opening + "<|channel|>final<|message|>Ada."):
            assert reply(clients, reasoning_effort="low")[:2] == ("Ada.", "Hm.")
            assert reply(clients, tools=TOOLS)[:2] == reply(clients)[:2] == ("Ada.", "Hm.")
        with saying(clients, opening + WRITTEN["<|channel|>"]):
            assert reply(clients, tools=TOOLS, think=True) == ("", "Hm.", [OSLO], "tool_calls")
