"""What each protocol's clients send and expect, and what is refused."""

import json
import socket

import httpx
import ollama
import openai
import pytest

from .serving import CHAT, COMPLETION, NAME, OLLAMA_CHAT, OLLAMA_GENERATE, ROUTES, Clients, body, chat, serving


def message(response):
    error = response.json()["error"]
    if response.url.path.startswith("/api"):
        assert isinstance(error, str)
        return error
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def test_models_are_listed_and_checked(served):
    assert [model.id for model in served.openai.models.list()] == [NAME] == [served.openai.models.retrieve(NAME).id]
    [model] = served.ollama.list().models
    assert (model.model, model.details.family) == (NAME, "llama")
    assert served.ollama.generate("tiny:latest").done_reason == "load"
    assert [part.done_reason for part in served.ollama.chat(NAME, stream=True)] == ["load"]
    with pytest.raises(openai.NotFoundError, match=NAME):
        served.openai.completions.create(model="other", prompt="Hi")
    with pytest.raises(ollama.ResponseError, match=NAME) as caught:
        served.ollama.generate("other", "Hi")
    assert caught.value.status_code == 404


def test_responses_pass_the_clients_own_validation(served):
    types = openai.types
    types.chat.ChatCompletion.model_validate(served.post(CHAT, max_tokens=3).json())
    types.Completion.model_validate(served.post(COMPLETION).json())
    response = served.post(CHAT, max_tokens=3, stream=True)
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    chunks = [types.chat.ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)


def test_ollama_streams_by_default_whatever_the_content_type(served):
    content = json.dumps(body(OLLAMA_GENERATE) | {"num_predict": 20, "ignore_eos": True}).encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    response = served.http.post(OLLAMA_GENERATE, content=content, headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.content.isascii()
    assert [json.loads(line)["done"] for line in response.text.splitlines()][-2:] == [False, True]


def test_fields_that_ask_for_nothing_are_accepted(served):
    idle = {"n": 1, "user": "u", "tools": [], "logprobs": False, "presence_penalty": 0.0, "logit_bias": None}
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "user", "content": "Who?", "images": [], "name": None},
    ]
    plain = served.post(CHAT, max_tokens=6, messages=chat("Who?", "One.\nTwo.")).json()
    assert served.post(CHAT, max_tokens=6, messages=messages, **idle).json()["choices"] == plain["choices"]


def test_a_last_assistant_turn_is_continued(served, pipe):
    messages = [*chat(), {"role": "assistant", "content": "It is"}]
    response = served.post(CHAT, messages=messages, max_tokens=6, chat_template_kwargs={"enable_thinking": True})
    expected = pipe(messages, max_new_tokens=6, enable_thinking=True)["answer"]
    assert response.json()["choices"][0]["message"]["content"] == expected


EVERYWHERE = [
    ({"n": 2}, "n is not supported"),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"logit_bias": {"5": 1}}, "logit_bias"),
    ({"logprobs": True}, "logprobs"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"temprature": 1}, "did you mean 'temperature'"),
    ({"\ud800": 1}, "is not supported"),
    ({"max_completion_tokens": "5"}, "max_completion_tokens"),
    ({"max_tokens": -5}, "max_tokens"),
    ({"max_tokens": 5, "max_new_tokens": 6}, "max_new_tokens contradicts max_tokens"),
    ({"max_tokens": 5, "min_tokens": 6}, "min_tokens (6) is above max_tokens (5)"),
    ({"max_tokens": 5000}, "max_tokens can be at most"),
    ({"min_tokens": 5000}, "min_tokens can be at most"),
    ({"num_ctx": 10}, "num_ctx"),
    ({"ignore_eos": "yes"}, "ignore_eos"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"seed": 2**80}, "seed"),
    ({"stop": ""}, "stop[0]"),
    ({"stop": {"a": 1}}, "stop"),
    ({"stop_token_ids": [10**6]}, "stop_token_ids"),
    ({"press": "os.path"}, "unknown press"),
    ({"press": "../knorm.py"}, "unknown press"),
    ({"press": {"name": "knorm"}}, "press"),
    ({"press_options": {"path": "x"}}, "press_options"),
    ({"press": "no_press", "ratio": 0.5}, "no_press"),
    ({"ratio": 1}, "ratio"),
    ({"ratio": 0.5, "budget": 5}, "ratio or budget"),
]
BY_ROUTE = [
    (CHAT, {"messages": None}, "messages is required"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hi"]}, "messages[0] must be an object"),
    (CHAT, {"messages": chat()[:1]}, "must end with a user turn"),
    (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": chat([{"type": "image_url"}])}, "image_url"),
    (CHAT, {"messages": chat("\ud800")}, "surrogate"),
    (CHAT, {"messages": [{"role": "user", "\ud800": 1}]}, "messages[0]"),
    (CHAT, {"chat_template_kwargs": {"other": 1}}, "chat_template_kwargs.other"),
    (COMPLETION, {"prompt": ""}, "prompt is empty"),
    (COMPLETION, {"prompt": [1, "a"]}, "prompt must be"),
    (COMPLETION, {"prompt": [5, -1]}, "outside the vocabulary"),
    (COMPLETION, {"prompt": ["a"] * 65}, "65 prompts"),
    (COMPLETION, {"logprobs": 0}, "logprobs"),
    (COMPLETION, {"echo": True}, "echo"),
    (OLLAMA_CHAT, {"format": "json"}, "format"),
    (OLLAMA_CHAT, {"options": {"mirostat": 2}}, "options.mirostat"),
    (OLLAMA_CHAT, {"options": {"num_predict": 1.5}}, "options.num_predict"),
    (OLLAMA_CHAT, {"options": [1]}, "options must be an object"),
    (OLLAMA_CHAT, {"messages": [{"role": "user", "images": ["aGk="]}]}, "messages[0].images"),
    (OLLAMA_GENERATE, {"context": [1]}, "context"),
    (OLLAMA_GENERATE, {"raw": True}, "system"),
]


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_names_the_field(served, route):
    for fields, words in EVERYWHERE + [case[1:] for case in BY_ROUTE if case[0] == route]:
        response = served.http.post(route, content=json.dumps(body(route) | {"stream": True} | fields))
        assert response.status_code == 400, fields
        assert words in message(response), fields


@pytest.mark.parametrize("route", ROUTES)
def test_malformed_bodies(served, route):
    for content in (b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, b'{"seed": ' + b"1" * 9000 + b"}"):
        response = served.http.post(route, content=content)
        assert response.status_code == 400
        assert "JSON" in message(response)


@pytest.mark.parametrize("size", [2100, 2_000_000])
def test_an_over_long_prompt(served, size):
    for route in (CHAT, COMPLETION):
        for part in ("document", "question"):
            with pytest.raises(openai.BadRequestError, match="2048 tokens") as caught:
                served.ask(route, **{part: "x" * size})
            assert caught.value.code == "context_length_exceeded"


def test_a_default_budget_is_cut_to_the_room_left(served):
    answer = served.ask(CHAT, document="x" * 1980, ignore_eos=True)
    assert (answer.prompt_tokens + answer.new_tokens, answer.reason) == (2048, "length")


def test_unknown_routes_fail_in_the_protocols_shape(served):
    for response, status in ((served.http.post("/api/pull"), 404), (served.http.get(CHAT), 405)):
        assert response.status_code == status
        assert response.url.path in message(response)


def test_the_body_is_bounded_in_size_and_time(pipe):
    with serving(pipe, max_body_bytes=1000, body_seconds=0.5) as clients:
        for route in (CHAT, OLLAMA_CHAT):
            for content in (b" " * 1001, iter([b" " * 600] * 2)):
                response = clients.http.post(route, content=content)
                assert response.status_code == 413
                assert "1000 bytes" in message(response)
        with socket.create_connection(("127.0.0.1", httpx.URL(clients.url).port)) as slow:
            slow.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert slow.recv(100).startswith(b"HTTP/1.1 408")
        assert clients.idle()


def test_the_api_key_guards_all_but_health(pipe):
    with serving(pipe, api_key="sesame") as clients:
        assert [clients.ask(route, max_tokens=1).new_tokens for route in ROUTES] == [1] * 4
        for stranger in (Clients(clients.url), Clients(clients.url, "sesam")):
            responses = [*map(stranger.post, ROUTES), *map(stranger.http.get, ("/v1/models", "/api/tags"))]
            assert [response.status_code for response in responses] == [401] * 6
            assert all("API key" in message(response) for response in responses)
            assert stranger.health()["status"] == "ok"
            stranger.close()
