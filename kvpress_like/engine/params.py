"""The options of one answer, checked."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from ..kv.selector import Selector
from ..support.checks import check_int, check_number, check_type
from ..support.defaults import RECALL_TOKENS
from .grammar import Grammar

SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # and the values that change nothing
LONGEST_DRAFT = 1024  # one call holds the logits of every drafted token
LARGEST_BIAS = 100  # as in OpenAI's protocol; it already bans or forces a token


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 50
    eos_token_id: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    include_stop_string: bool = False
    min_new_tokens: int = 0
    ignore_eos: bool = False
    logits_processor: tuple[Callable[[Tensor, Tensor], Tensor], ...] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    top_logprobs: int = 0
    grammar: Grammar | None = None
    """What `Engine.sampling_params` makes of `json_schema`."""
    seed: int | None = None
    prompt_lookup_num_tokens: int = 0
    recall: int | None = None
    """The most tokens of the context to read again. None leaves it to `recall.allowance`."""
    retriever: Callable[[str, list[str]], Any] | None = None
    selector: Selector | None = field(default=None, hash=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any], vocab_size: int, default_eos: Iterable[int] = ()) -> "SamplingParams":
        """From a user's keywords, in which None stands for the default."""
        values: dict[str, Any] = {"eos_token_id": frozenset(default_eos)}
        for name, value in given.items():
            if value is not None:
                values[name] = _parse(name, value, vocab_size)
        params = cls(**values)
        if params.min_new_tokens > params.max_new_tokens:
            low, high = params.min_new_tokens, params.max_new_tokens
            raise ValueError(f"min_new_tokens ({low}) is above max_new_tokens ({high})")
        if (length := params.prompt_lookup_num_tokens) > LONGEST_DRAFT:
            raise ValueError(f"prompt_lookup_num_tokens must be at most {LONGEST_DRAFT}, not {length}")
        if params.do_sample and params.temperature == 0:
            raise ValueError("temperature must be above 0 with do_sample=True; leave do_sample out for greedy decoding")
        if params.grammar is not None and not params.eos_token_id:
            raise ValueError("an answer under a schema needs an eos_token_id to end with")
        if params.retriever is not None and params.recall == 0:
            raise ValueError("retriever has no effect with recall=0")
        for name, neutral in SAMPLING.items():
            if not params.do_sample and getattr(params, name) not in (neutral, 0):
                raise ValueError(f"{name} has an effect only with do_sample=True")
        return params

    @property
    def asked_recall(self) -> int | None:
        """A retriever asks for recall too."""
        return RECALL_TOKENS if self.recall is None and self.retriever is not None else self.recall

    def masked_ids(self, n_generated: int) -> frozenset[int]:
        """The ids that cannot come after this many tokens."""
        if n_generated < self.min_new_tokens:
            return self.eos_token_id | self.stop_token_ids
        return self.eos_token_id if self.ignore_eos else frozenset()


NAMES = frozenset(one.name for one in fields(SamplingParams)) - {"grammar"} | {"json_schema"}


def _parse(name: str, value: Any, vocab_size: int) -> Any:
    match name:
        case "max_new_tokens" | "min_new_tokens" | "top_k" | "prompt_lookup_num_tokens" | "repeat_last_n" | "recall":
            return check_int(name, value)
        case "retriever":
            if not callable(value):
                raise TypeError("retriever must be a callable that takes (question, passages)")
            return value
        case "selector":
            check_type(name, value, Selector, "a selector such as QuestSelector(256), or None")
            value.validate()
            return value
        case "top_logprobs":
            return min(check_int(name, value), vocab_size)
        case "grammar":
            return value
        case "presence_penalty" | "frequency_penalty":
            return check_number(name, value, -LARGEST_BIAS, LARGEST_BIAS)
        case "logit_bias":
            check_type(name, value, Mapping, "a dict from token ids to numbers")
            return {
                one: check_number(name, value[one], -LARGEST_BIAS, LARGEST_BIAS)
                for one in _ids(name, value, vocab_size)
            }
        case "seed":
            return check_int(name, value, None)
        case "include_stop_string" | "ignore_eos" | "do_sample":
            check_type(name, value, bool, "True or False")
            return value
        case "temperature":
            return check_number(name, value, 0, ends="[)")
        case "repetition_penalty":
            return check_number(name, value, 0, ends="()")
        case "top_p" | "min_p":
            return check_number(name, value, 0, 1)
        case "eos_token_id" | "stop_token_ids":
            value = value.tolist() if hasattr(value, "tolist") else value
            return _ids(name, _several(name, value, numbers.Integral), vocab_size)
        case "stop_strings":
            strings = _several(name, value, str)
            for string in strings:
                check_type(name, string, str, "a string or a list of strings")
            if "" in strings:
                raise ValueError("stop_strings holds an empty string, which would match at once")
            return strings
        case "logits_processor":
            processors = (value,) if callable(value) and not isinstance(value, list) else _several(name, value)
            if not all(map(callable, processors)):
                raise TypeError("logits_processor must be a callable or a list of callables")
            return processors
    raise TypeError(f"unknown option {name!r}")


def _ids(name: str, values: Iterable[Any], vocab_size: int) -> frozenset[int]:
    ids = frozenset(check_int(name, one, None) for one in values)
    if outside := sorted(one for one in ids if not 0 <= one < vocab_size):
        raise ValueError(f"{name} holds {outside[0]}, which is outside the vocabulary of {vocab_size} tokens")
    return ids


def _several(name: str, value: Any, single: Any = ()) -> tuple[Any, ...]:
    if isinstance(value, single):
        return (value,)
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} cannot be {value!r}")
    return tuple(value)
