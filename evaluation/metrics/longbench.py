"""The scorers of LongBench, LongBench-E and LongBench-v2 (github.com/THUDM/LongBench)."""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from . import text


def _count(prediction: str, reference: str) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(reference) / len(numbers) if numbers else 0.0


def _retrieval(prediction: str, reference: str) -> float:
    return _count(prediction, re.sub(r"^(Paragraph |段落)", "", reference))


def _code(prediction: str, reference: str) -> float:
    # The official figure is difflib's ratio. RapidFuzz computes another one, which changes some scores.
    lines = prediction.lstrip("\n").split("\n")
    line = next((line for line in lines if not any(mark in line for mark in ("`", "#", "//"))), "")
    return round(100 * SequenceMatcher(None, line, reference).ratio()) / 100


def _classification(prediction: str, reference: str, classes: Sequence[str]) -> float:
    named = [name for name in classes if name in prediction]
    for name in named:  # Removing while walking skips the next entry. The official scores depend on it.
        if name in reference and name != reference:
            named.remove(name)
    return 1 / len(named) if reference in named else 0.0


_SCORERS: dict[str, Callable[[str, str], float]] = {
    **dict.fromkeys(
        ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique", "triviaqa"), text.f1
    ),
    "multifieldqa_zh": text.chinese_f1,
    **dict.fromkeys(("gov_report", "qmsum", "multi_news", "samsum"), text.set_rouge_l),
    **dict.fromkeys(("dureader", "vcsum"), text.chinese_rouge),
    "passage_count": _count,
    **dict.fromkeys(("passage_retrieval_en", "passage_retrieval_zh"), _retrieval),
    **dict.fromkeys(("lcc", "repobench-p"), _code),
}
TASKS = (*_SCORERS, "trec", "lsht")
CHINESE_TASKS = ("multifieldqa_zh", "dureader", "vcsum", "passage_retrieval_zh", "lsht")
E_TASKS = tuple(task for task in TASKS if task not in (*CHINESE_TASKS, "narrativeqa", "musique", "qmsum"))
BUCKETS = ("0-4k", "4-8k", "8k+")


def score(task: str, prediction: str, references: Sequence[str], classes: Sequence[str] | None) -> float:
    if task in ("trec", "triviaqa", "samsum", "lsht"):
        prediction = prediction.lstrip("\n").split("\n")[0]
    if task in _SCORERS:
        return max(_SCORERS[task](prediction, reference) for reference in references)
    if classes is None:
        raise ValueError(f"The LongBench task {task} needs the row's all_classes.")
    return max(_classification(prediction, reference, classes) for reference in references)


def bucket(length: int) -> str:
    """LongBench-E's name for a row's length."""
    return BUCKETS[min(length // 4000, 2)]


def score_v2(prediction: str, letter: str) -> float:
    plain = prediction.replace("*", "")
    choice = re.search(r"The correct answer is \(([A-D])\)", plain) or re.search(
        r"The correct answer is ([A-D])", plain
    )
    return float(choice is not None and choice[1] == letter)
