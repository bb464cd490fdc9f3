"""The server of a release: what it accepts, and the outline of what it sends back."""

from kvpress_like.server.protocols.fields import HARMLESS, SYNONYMS, UNSUPPORTED
from kvpress_like.server.routes import GENERATING

from ..serving import NAME, outline

GETS = ["/health", "/v1/models", f"/v1/models/{NAME}", "/api/tags", "/api/ps", "/api/version", "/v1/contexts"]
MESSAGES = [{"role": "system", "content": "The key is here."}, {"role": "user", "content": "Where?"}]
PROMPTS = {"messages": MESSAGES, "prompt": "The key is here.\n\nWhere?", "input": "Where?"}
# Fields that a route needs, or takes in another form than `VALUES` has.
OWN = {
    "/v1/messages": {"messages": MESSAGES[1:], "max_tokens": 2, "metadata": {}, "logprobs": False},
    "/v1/responses": {"metadata": {}, "parallel_tool_calls": True, "store": True, "stream_options": {}},
}
VALUES = {
    "model": NAME,
    "stream": True,
    "stream_options": {"include_usage": True, "include_obfuscation": False},
    "system": "Be brief.",
    "raw": True,
    "max_tokens": 1,
    "min_tokens": 1,
    "ignore_eos": True,
    "stop": ["STOP"],
    "stop_token_ids": [5],
    "include_stop_string": True,
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repeat_last_n": 64,
    "logit_bias": {"5": 1},
    "logprobs": True,
    "top_logprobs": 0,
    "response_format": {"type": "json_object"},
    "think": False,
    "reasoning_effort": "none",
    "seed": 1,
    "prompt_lookup_num_tokens": 2,
    "num_ctx": 512,
    "press": "knorm",
    "ratio": 0.25,
    "budget": 4,
    "max_cache_bytes": "1MB",
    "context": [],
    "bits": 8,
    "enable_thinking": False,
    "allow_special_tokens": True,
    "chat_template_kwargs": {"enable_thinking": False},
    "cache_salt": "mine",
    "recall": 16,
    "instructions": "Be brief.",
    "previous_response_id": "",
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "none"},
    "include": [],
    "truncation": "disabled",
    "background": False,
    "max_tool_calls": 1,
    "context_management": [],
    "thinking": {"type": "disabled"},
    "output_config": {},
    "cache_control": {"type": "ephemeral"},
}
FIELDS = (
    VALUES
    | {spelling: VALUES[name] for spelling, name in SYNONYMS.items()}
    | dict.fromkeys(sorted(HARMLESS), "any")
    | {name: neutral[0] for name, neutral in UNSUPPORTED.items()}
)


def request_of(route, kind):
    """The least body of a route, and the names of all its fields."""
    body = {name: value for name, value in PROMPTS.items() if name in kind.model_fields} | {"stream": False}
    body |= OWN.get(route, {})
    names = {field.alias or name for name, field in kind.model_fields.items()}
    if missing := names - FIELDS.keys() - body.keys():
        raise ValueError(f"give VALUES a value for {sorted(missing)}")
    return body, names


def post_route(client, route, kind):
    body, names = request_of(route, kind)

    def accepted(place):
        return [
            name for name, value in FIELDS.items() if client.post(route, json=body | place({name: value})).is_success
        ]

    fields = accepted(lambda field: field)
    if refused := names - {*fields, *body, *UNSUPPORTED}:
        raise ValueError(f"{route} refuses what VALUES has for {sorted(refused)}")
    return {
        "body": body,
        "fields": fields,
        "options": accepted(lambda field: {"options": field}),
        "whole": outline(client.post(route, json=body)),
        "streamed": outline(client.post(route, json=body | {"stream": True})),
        "refused": outline(client.post(route, json=body | {"model": "another"})),
    }


def server(client):
    return {
        "values": FIELDS,
        "get": {route: outline(client.get(route)) for route in GETS},
        "post": {route: post_route(client, route, kind) for route, kind in GENERATING.items()},
    }
