"""The names of a call's options, and the checks of those that are plain values."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..compress.options import PrefillOptions
from ..engine import params as decoding
from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..inputs import tools as tooling
from ..inputs.tools import Tools
from ..support.checks import check_int, check_type, suggest

OTHER_WEIGHTS = "allow_other_weights"
PREFILL = frozenset(
    {"press", "ratio", "budget", "bits", "codec", "prefill_chunk_size", "max_context_length", "cache", "tools"}
)
CONTEXT = PREFILL | {"max_cache_bytes", "enable_thinking", "allow_special_tokens", "seed", "progress", OTHER_WEIGHTS}
CALL = CONTEXT | decoding.NAMES | tooling.NAMES | {"question", "questions", "answer_prefix"}


def check_names(given: Mapping[str, Any], known: frozenset[str], task: str = "compressing") -> None:
    for name in given:
        if name in CALL and name not in known:
            kind = "compressing" if name in CONTEXT else "answering"
            raise TypeError(f"{name!r} is an option of {kind}, and has no effect on {task}")
        if name not in known:
            raise TypeError(f"unknown option {name!r}{suggest(name, known | {'batch_size'})}")


def parse_questions(given: Mapping[str, Any]) -> tuple[Sequence[str], bool]:
    question, questions = given.get("question"), given.get("questions")
    if questions is None:
        question = "" if question is None else question
        check_type("question", question, str, "a string (for several, use questions=[...])")
        return [question], True
    if question is not None:
        raise ValueError("give question or questions, not both")
    questions = questions.tolist() if hasattr(questions, "tolist") else questions
    if not isinstance(questions, list | tuple) or not all(isinstance(one, str) for one in questions):
        raise TypeError(f"questions must be a list of strings (for one, use question=...), not {questions!r:.60}")
    return questions, False


def answer_prefix(given: Mapping[str, Any]) -> str:
    prefix = "" if given.get("answer_prefix") is None else given["answer_prefix"]
    check_type("answer_prefix", prefix, str, "a string")
    return prefix


def parse_params(
    engine: Engine, given: Mapping[str, Any], tools: Tools, thinking: bool, count: int = 1
) -> list[SamplingParams]:
    """For each of so many answers."""
    own = {name: value for name, value in given.items() if name in decoding.NAMES}
    own["grammar"] = engine.grammars.reply(tools, own.pop("json_schema", None), thinking)
    budgets = own.get("max_new_tokens")
    if not isinstance(budgets, list | tuple):
        return [engine.sampling_params(own)] * count
    if len(budgets) != count:
        raise ValueError(f"max_new_tokens has {len(budgets)} values for {count} questions")
    return [engine.sampling_params(own | {"max_new_tokens": budget}) for budget in budgets]


def parse_reading(given: Mapping[str, Any]) -> PrefillOptions:
    seed = given.get("seed")
    seed = seed if seed is None else check_int("seed", seed, None)
    reading = PrefillOptions(given.get("prefill_chunk_size"), seed, given.get("cache"), given.get("progress"))
    flag(given, OTHER_WEIGHTS)
    if reading.progress is not None and not callable(reading.progress):
        raise TypeError("progress must be a callable that takes (stage, done, total)")
    return reading


def length_limit(given: Mapping[str, Any]) -> int | None:
    limit = given.get("max_context_length")
    return limit if limit is None else check_int("max_context_length", limit, 1)


def flag(given: Mapping[str, Any], name: str) -> bool:
    value = False if given.get(name) is None else given[name]
    check_type(name, value, bool, "True or False")
    return value


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(m, Mapping) and "role" in m for m in value)
    )
