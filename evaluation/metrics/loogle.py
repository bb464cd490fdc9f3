"""The scorers of LooGLE (github.com/bigai-nlco/LooGLE) that need no further model or corpus."""

import ast
import json
import warnings

from ..extras import require
from . import text

CLOZE = "shortdep_cloze"
TASKS = ("shortdep_qa", "longdep_qa", "longdep_summarization", CLOZE)


def generation(prediction: str, reference: str) -> dict[str, float]:
    prediction = prediction if prediction.strip() else "None"
    rouge = text.set_rouge(prediction, reference)
    sentence_bleu = require("nltk.translate.bleu_score", "metrics").sentence_bleu
    with warnings.catch_warnings(action="ignore"):  # NLTK advises smoothing, which the official scorer does without.
        bleu1, bleu4 = sentence_bleu([reference.split()], prediction.split(), [(1, 0, 0, 0), (0, 0, 0, 1)])
    recalls = {name: rouge[name]["r"] for name in ("rouge-l", "rouge-1", "rouge-2")}
    return {**recalls, "bleu1": float(bleu1), "bleu4": float(bleu4)}


def cloze(prediction: str, reference: str) -> dict[str, float]:
    masks = json.loads(reference)
    try:
        with warnings.catch_warnings(action="ignore"):
            filled = ast.literal_eval(prediction.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        filled = None
    pairs = [(filled.get(mask), name) for mask, name in masks.items()] if isinstance(filled, dict) else []
    exact = sum(guess == name for guess, name in pairs)
    partial = sum(isinstance(guess, str) and not set(guess.split()).isdisjoint(name.split()) for guess, name in pairs)
    return {"exact_match": exact / len(masks), "partial_match": partial / len(masks)}
