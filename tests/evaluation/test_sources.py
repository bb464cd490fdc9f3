import csv
import gzip
import json
import re
from collections import Counter

import datasets
import pandas as pd
import pytest

from kvpress_like.evaluation import score
from kvpress_like.evaluation.config import make_config
from kvpress_like.evaluation.metrics import RULER_TASKS
from kvpress_like.evaluation.sources import data_hash, load_samples, published


class Pieces:
    """A tokenizer whose tokens are runs of up to `width` characters."""

    chat_template = None

    def __init__(self, width=4):
        self.pattern = re.compile(rf"\s?\S{{1,{width}}}|\s")

    def encode(self, text, **_):
        return self.pattern.findall(text)

    def decode(self, pieces, **_):
        return "".join(pieces)


def load(width=4, **settings):
    return load_samples(make_config(**settings), Pieces(width))


@pytest.mark.parametrize(("length", "width"), [(1024, 3), (8192, 5)])
def test_every_ruler_task_fills_its_length_and_holds_its_answer(length, width):
    samples = load(width, context_lengths=length, samples_per_task=2)
    assert Counter(sample.task for sample in samples) == dict.fromkeys(RULER_TASKS, 2)
    for sample in samples:
        prompt = Pieces(width).encode(sample.context + sample.question + sample.answer_prefix)
        assert 0.85 * length < len(prompt) + sample.max_new_tokens <= length, sample.id
        assert score("ruler-offline", sample.task, sample.context, sample.answer) == 1
        assert score("ruler-offline", sample.task, sample.question + sample.answer_prefix, sample.answer) < 1


def test_ruler_answers_follow_from_the_text():
    for sample in load(context_lengths=[1024, 4096], samples_per_task=2):
        body = sample.context.split("\n\n")[-1]
        if sample.task.startswith("niah"):
            needles = re.findall(r"secret \w+ for (\S+) is (\S+)\.", body)
            assert [value for key, value in needles if f" {key}" in sample.question] == sample.answer
            assert len(sample.answer) == (4 if sample.task in ("niah_multivalue", "niah_multiquery") else 1)
        if "needle_depth" in sample.columns:
            assert 100 * body.index(sample.answer[0]) / len(body) == pytest.approx(
                sample.columns["needle_depth"], abs=12
            )
        if sample.task == "vt":
            chain = [re.search(r"\d{5}", sample.question)[0]]
            while step := re.search(rf"VAR (\w+) = (?:VAR )?{chain[-1]}\n", body):
                chain.append(step[1])
            assert chain[1:] == sample.answer
        if sample.task in ("cwe", "fwe"):
            counts = [*Counter(re.findall(r"[a-z]+", body.split("\n")[1])).most_common(), ("", 0)]
            n = len(sample.answer)
            assert {word for word, _ in counts[:n]} == set(sample.answer) and counts[n - 1][1] > counts[n][1]


def test_ruler_depends_on_the_seed_and_not_on_the_selection():
    settings = {"context_lengths": 600, "tasks": ["vt", "qa_2"]}
    more = load(**settings, samples_per_task=3)
    assert load(**settings, limit=3) == [more[0], more[1], more[3]]
    assert data_hash(load(**settings, samples_per_task=3, seed=1)) != data_hash(more)


def test_ruler_takes_essay_and_questions_from_files(tmp_path):
    (tmp_path / "essay.txt").write_text("Tides rise {twice} a day. Boats wait.")
    rows = [{"context": f"Pier {n} is red.", "question": f"Pier {n}?", "answer": "red"} for n in range(3)]
    (tmp_path / "qa.json").write_text(json.dumps(rows))
    files = {"essay_file": tmp_path / "essay.txt", "qa_file": tmp_path / "qa.json"}
    needle, qa = load(context_lengths=400, tasks=["niah_single_2", "qa_1"], limit=2, **files)
    assert needle.context.count("Tides rise {twice}") > 10
    assert qa.question.endswith("Pier 0?") and qa.context.count("Pier 0") == 1 and "Pier 2" in qa.context


ROWS = [
    {"context": 'He said "no";\nthen, left. Café', "question": "What?", "answer": ["no", "it's no"]},
    {"context": "x" * 140_000, "question": "Which?", "answer": "007"},
]


def write_csv(path, separator=",", above="", header=("context", "question", "answer"), listing=json.dumps):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        file.write(above)
        cells = [[*row.values()] for row in ROWS]
        cells[0][2] = listing(cells[0][2])
        csv.writer(file, delimiter=separator).writerows([header, cells[0], [], ["", "", ""], cells[1]])


WRITERS = {
    "a.jsonl": lambda path: path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)), "utf-8"),
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "a.csv": write_csv,
    "B.CSV": lambda path: write_csv(path, ";", "My questions\n\n", (" Context", "QUESTION ", "Answers"), repr),
    "numpy.tsv": lambda path: write_csv(path, "\t", listing=lambda items: f"[{' '.join(map(repr, items))}]"),
    "a.parquet": lambda path: pd.DataFrame([ROWS[0], {**ROWS[1], "answer": ["007"]}]).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_users_file_reads_the_same_in_any_form(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert [(s.id, s.context, s.question, s.answer) for s in load(dataset=tmp_path / name)] == [
        ("qa/0", ROWS[0]["context"], "What?", ["no", "it's no"]),
        ("qa/1", ROWS[1]["context"], "Which?", ["007"]),
    ]


GOOD = '{"context": "c", "question": "q", "answer": 0}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"context": "c",\n', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + '\n{"text": "c", "question": "q"}', r"line 3: no context \(found: text, question\)"),
        ("a.jsonl", '{"context": "c", "question": "q"}', "line 1: no answer.*--fidelity"),
        ("a.jsonl", '{"context": null, "question": "q"}', "context must be text"),
        ("a.jsonl", GOOD.replace("}", ', "max_new_tokens": -3}'), "max_new_tokens must be"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "context,question,answer\nOne, two,q,a\n", "line 2: more cells"),
        ("a.csv", 'context,question,answer\n"One,q,a\nc,q,a\n', "quote is out of place"),
        ("a.csv", "c,q,a\n", "no header row"),
        ("a.csv", "context,question,answer\ncaf\xe9,q,a\n", "not UTF-8"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(ValueError, match=message):
        load(dataset=tmp_path / name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "rulr"}, "No dataset or file 'rulr'"),
        ({"tasks": "niah"}, "no task 'niah'"),
        ({"context_lengths": 100}, "needs .* tokens"),
        ({"needle_depths": 5}, "needle_depths does not apply"),
        ({"tasks": "vt", "limit": 1, "metric": "f1"}, "no metric 'f1'"),
        ({"ratios": [0.5, 1.5]}, "ratios: .* less than 1"),
        ({"ratio": 0.5}, "Unknown setting 'ratio'"),
        ({"stop_at": "."}, "add --stopping"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        load(**settings)


def test_selection_truncation_and_answered_twins(tmp_path):
    path = tmp_path / "a.jsonl"
    frame = pd.DataFrame({"context": "aaaa bbbb cccc dddd", "question": "q", "answer": list("abcdefghij")})
    frame.to_json(path, orient="records", lines=True)
    picked = load(dataset=path, fraction=0.3, seed=5)
    assert [sample.answer[0] for sample in picked] == sorted(frame.sample(frac=0.3, random_state=5).answer)
    assert [sample.answer[0] for sample in load(dataset=path, questions_per_context=2)] == ["c", "h"]
    samples = load(dataset=path, limit=4, answered=0.5, max_context_length=2, truncate="middle")
    assert [sample.answer_prefix for sample in samples] == ["", "a.", "", "", "c.", ""]
    assert samples[0].context == "aaaa dddd"


COMMON = {"context": "word " * 400, "question": "Q?", "answer_prefix": "A:", "max_new_tokens": 9}
# dataset: (folder, the schema's other columns, a right prediction)
SCHEMAS = {
    "ruler": ("4096", {"answer": ["12", "34"], "task": "vt"}, "34 12"),
    "longbench": ("trec", {"answers": ["City"], "task": "trec", "all_classes": ["City", "Date"], "length": 5}, "City"),
    "longbench-e": ("qasper_e", {"answers": ["yes"], "task": "qasper", "all_classes": None, "length": 4500}, "Yes."),
    "longbench-v2": (None, {"answer": "B", "difficulty": "easy", "length": "long"}, "The correct answer is (B)"),
    "loogle": ("shortdep_cloze", {"answer": '{"<mask-0>": "Ida"}', "task": "shortdep_cloze"}, "{'<mask-0>': 'Ida'}"),
    "infinitebench": ("passkey", {"answer": ["123"], "task": "passkey"}, "It is 123"),
    "zero_scrolls": (None, {"answer": "", "task": "qasper", "id": "x1", "input": "..."}, None),
    "needle_in_haystack": (None, {"needle": "\nThe key is here.\n"}, "The key is here."),
    "aime25": (None, {"answer": "70"}, r"\boxed{070}"),
    "math500": (None, {"answer": r"\frac{1}{2}"}, r"\boxed{\frac{1}{2}}"),
}


@pytest.fixture
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("name", published.HUB_IDS)
def test_a_published_benchmark_loads_from_a_local_copy(tmp_path, local_datasets, name):
    folder, columns, right = SCHEMAS[name]
    copy = tmp_path / "copy" / (folder or "data")
    copy.mkdir(parents=True)
    pd.DataFrame([{**COMMON, **columns, "unforeseen": 1}] * 2).to_parquet(copy / "test-00000-of-00001.parquet")
    settings = {"tasks": columns["task"]} if folder else {}
    if name == "needle_in_haystack":
        settings = {"context_lengths": 300, "needle_depths": [0, 100]}
    samples = load(dataset=name, data_path=tmp_path / "copy", **settings)
    assert [(s.question, s.answer_prefix, s.max_new_tokens) for s in samples] == [("Q?", "A:", 9)] * 2
    if right:
        first = samples[0]
        assert score(name, first.task, right, first.answer, **first.columns) == pytest.approx(1)
    if name == "needle_in_haystack":
        assert [s.context.split("The key")[0].count("word") for s in samples] == [0, 300 - 150 - 6]


def test_the_hub_is_asked_for_the_published_set_and_a_saved_one_loads(tmp_path, local_datasets, monkeypatch):
    table, asked = datasets.Dataset.from_list([{**COMMON, **SCHEMAS["longbench-e"][1]}]), []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or table)
    table.save_to_disk(tmp_path / "saved")
    assert load(dataset="longbench-e", tasks="qasper") == load(dataset="longbench-e", data_path=tmp_path / "saved")
    assert asked == [(("Xnhyacinth/LongBench",), {"data_dir": "qasper_e", "split": "test"})]
