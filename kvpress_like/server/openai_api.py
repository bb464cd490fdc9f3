"""OpenAI's routes: their prompts, and the forms of their responses and errors."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from .errors import ApiError, refused
from .fields import Chat, Generation, Message, Prompt, Strict
from .tickets import Ending, Piece

MAX_PROMPTS = 64
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def model_card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "kvpress-like"}


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class OpenAIRequest(Generation):
    stream_options: StreamOptions = StreamOptions()

    media_type = "text/event-stream"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _id: str = PrivateAttr(default_factory=lambda: secrets.token_hex(12))
    _created: int = PrivateAttr(default_factory=lambda: int(time.time()))

    def text(self, piece: Piece) -> dict[str, Any]:
        """The part of a choice that holds its text."""
        raise NotImplementedError

    def whole(self, model: str, pieces: Sequence[Piece]) -> dict[str, Any]:
        return self._envelope(model, pieces) | _usage([piece.ending for piece in pieces if piece.ending])

    def chunk(self, model: str, piece: Piece) -> str:
        return _event(self._envelope(model, [piece]) | ({"usage": None} if self.stream_options.include_usage else {}))

    def last_chunk(self, model: str, endings: Sequence[Ending]) -> str:
        usage = _event(self._envelope(model, []) | _usage(endings)) if self.stream_options.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def error_chunk(self, error: ApiError) -> str:
        return _event(error_body(error)) + "data: [DONE]\n\n"

    def _envelope(self, model: str, pieces: Sequence[Piece]) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{self._id}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": self._created,
            "model": model,
            "choices": [self._choice(piece) for piece in pieces],
        }

    def _choice(self, piece: Piece) -> dict[str, Any]:
        choice = {"index": piece.index, **self.text(piece), "logprobs": None, "finish_reason": None}
        if piece.ending is not None:
            choice |= {"finish_reason": piece.ending.finish_reason, "compression": piece.ending.compression}
        return choice


class ChatCompletion(OpenAIRequest):
    messages: list[Message] = Field(min_length=1)

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def prompts(self, templated: bool) -> list[Prompt]:
        return [Chat(self.messages)]

    def text(self, piece: Piece) -> dict[str, Any]:
        role = {"role": "assistant"} if piece.first else {}
        return {"delta" if self.stream else "message": {**role, "content": piece.text}}


class Completion(OpenAIRequest):
    prompt: Any
    logprobs: Any = None

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def default_budget(self, servers: int) -> int:
        return 16  # the protocol's

    def prompts(self, templated: bool) -> list[Prompt]:
        # Here it is a count of alternatives, and 0 still asks for the chosen tokens' values.
        if self.logprobs is not None and self.logprobs is not False:
            raise refused("logprobs", "is not supported: leave it out")
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise refused("prompt", "must be a string, a list of token ids, or a list of either")
        if len(prompts) > MAX_PROMPTS:
            raise refused("prompt", f"holds {len(prompts)} prompts, and one request may hold {MAX_PROMPTS}")
        return prompts

    def text(self, piece: Piece) -> dict[str, Any]:
        return {"text": piece.text}


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))


def _usage(endings: Sequence[Ending]) -> dict[str, Any]:
    prompt, new = sum(one.prompt_tokens for one in endings), sum(one.new_tokens for one in endings)
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in endings)}}}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
