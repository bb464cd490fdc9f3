"""The scorers of InfiniteBench (github.com/OpenBMB/InfiniteBench)."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from itertools import takewhile

from . import text

_SEPARATORS = "\n\"'.,?!{}"


def _blank(prediction: str, pieces: Sequence[str]) -> str:
    for piece in pieces:
        prediction = prediction.replace(piece, " ")
    return prediction


def _same_number(found: str, reference: str) -> bool:
    try:
        return Decimal(found) == Decimal(reference)
    except InvalidOperation:
        return False


def _first_digits(prediction: str, answers: Sequence[str]) -> float:
    return re.findall(r"[0-9]+", prediction)[:1] == [answers[0]]


def _kv_retrieval(prediction: str, answers: Sequence[str]) -> float:
    return answers[0] in _blank(prediction, _SEPARATORS + ":").split()


def _dialogue(prediction: str, answers: Sequence[str]) -> float:
    return answers[0] in _blank(prediction, _SEPARATORS + ":").upper().split()


def _code_run(prediction: str, answers: Sequence[str]) -> float:
    words = _blank(prediction, "\n`.'\":").split()
    return bool(words and re.fullmatch(r"[+-]?\d+", words[-1]) and _same_number(words[-1], answers[0]))


def _math_find(prediction: str, answers: Sequence[str]) -> float:
    number = re.search(r"\d+\.\d+|\d+", prediction)
    return number is not None and _same_number(number[0], answers[0])


def _math_calc(prediction: str, answers: Sequence[str]) -> float:
    pairs = zip(re.findall(r"[0-9]+", prediction), answers, strict=False)
    return len(list(takewhile(lambda pair: _same_number(*pair), pairs))) / len(answers)


def _after_marker(prediction: str, markers: Sequence[str], labels: Sequence[str]) -> bool | None:
    """Whether a label follows the first of the markers that is present; None without any marker."""
    for marker in markers:
        if marker in prediction:
            return prediction.split(marker, 1)[1][1:].startswith(tuple(labels))
    return None


def _choice(prediction: str, labels: Sequence[str]) -> float:
    prediction = prediction.strip()
    if not prediction:
        return False
    if prediction[0] in "ABCD":
        return prediction[0] in labels
    if prediction in labels:
        return True
    prediction = re.sub(" +", " ", _blank(prediction, _SEPARATORS))
    marked = _after_marker(prediction, ("answer is:", "answer:", "answer is", "option is"), labels)
    if marked is not None:
        return marked
    return next((word in labels for word in prediction.split() if word in "ABCD"), False)


def _code_debug(prediction: str, labels: Sequence[str]) -> float:
    prediction = prediction.strip()
    if prediction[:2] in (f"{labels[-1]}.", f"{labels[-1]}:"):
        return True
    prediction = re.sub(" +", " ", _blank(prediction, [*"\n`'\"-*", "Option", "option"]))
    return bool(_after_marker(prediction, ("answer is:", "is:", "answer:", "correct option is:"), labels))


def _chinese_qa(prediction: str, answers: Sequence[str]) -> float:
    return max(text.overlap_f1(text.clean_chinese(prediction), text.clean_chinese(answer)) for answer in answers)


SCORERS: dict[str, Callable[[str, Sequence[str]], float]] = {
    "passkey": _first_digits,
    "number_string": _first_digits,
    "kv_retrieval": _kv_retrieval,
    "code_run": _code_run,
    "code_debug": _code_debug,
    "math_find": _math_find,
    "math_calc": _math_calc,
    "longbook_qa_eng": lambda prediction, answers: max(text.f1(prediction, answer) for answer in answers),
    "longbook_qa_chn": _chinese_qa,
    "longbook_sum_eng": lambda prediction, answers: text.rouge(prediction, answers[0], "rougeLsum"),
    "longbook_choice_eng": _choice,
    "longdialogue_qa_eng": _dialogue,
}
