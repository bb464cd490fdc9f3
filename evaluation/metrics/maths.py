"""Answers in `\\boxed{...}`, for AIME25 and MATH-500."""

import re
import threading

from ..extras import require

_BOX = "boxed{"


def _after_box(prediction: str, last: bool) -> str | None:
    start = prediction.rfind(_BOX) if last else prediction.find(_BOX)
    return None if start < 0 else prediction[start + len(_BOX) :]


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for mark in re.finditer(r"\\.|[{}]", text):  # An escaped brace is content.
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return text[: mark.start()]
    return text


def same_value(guess: str, reference: str) -> bool:
    """Whether two LaTeX expressions have one value."""
    if "".join(guess.split()) == "".join(reference.split()):
        return True
    math_verify = require("math_verify", "metrics")
    # Its time limit is a signal, which only the main thread can set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    latex_only = [math_verify.LatexExtractionConfig()]
    gold, target = (
        math_verify.parse(f"$\\boxed{{{text}}}$", latex_only, parsing_timeout=seconds) for text in (reference, guess)
    )
    return bool(math_verify.verify(gold, target, timeout_seconds=seconds))


def value_match(prediction: str, reference: str) -> float:
    """Whether the last box, or the whole of a prediction without one, has the reference's value."""
    boxed = _after_box(prediction, last=True)
    return float(same_value(prediction if boxed is None else _up_to_closing_brace(boxed), reference))


def metrics(benchmark: str, prediction: str, reference: str) -> dict[str, float]:
    """`string_match` is the rule behind kvpress's published figures: the text up to the first `}`, as a string."""
    boxed = _after_box(prediction, last=benchmark == "aime25")
    literal = prediction if boxed is None and benchmark == "aime25" else boxed
    return {
        "string_match": float(literal is not None and literal.split("}")[0] == reference),
        "value_match": value_match(prediction, reference),
        "answered": float(boxed is not None),
    }
