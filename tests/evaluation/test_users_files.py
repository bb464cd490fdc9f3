"""What a run reads from the user, and what of the user's it leaves alone."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kvpress_like.evaluation import runner, write_report
from kvpress_like.evaluation.config import make_config
from kvpress_like.evaluation.sources import load_samples

SMALL = {"presses": "knorm", "ratios": 0.5, "limit": 2}
ROW = b'{"context": "c", "question": "q", "answer": "a"'


def samples(path, **settings):
    return load_samples(make_config(**{"dataset": path, **settings}), None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["run.json", "summary.json", "report.html", "timings.jsonl", "records.jsonl", ".lock"])
def test_a_file_that_no_run_wrote_is_refused_before_any_work(run, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"format": 1}')
    with pytest.raises(ValueError, match=name):
        run(**SMALL)
    assert contents(tmp_path) == {tmp_path / "out" / name: b'{"format": 1}'}


def test_kvpresss_own_results_are_not_replaced(run, tmp_path):
    assert run(**SMALL, kvpress_output=True)[1] == run(**SMALL, kvpress_output=True)[1]
    [config] = (tmp_path / "out").glob("*knorm*/config.yaml")
    config.write_text("press_name: knorm\n")
    (tmp_path / "new" / config.parent.name).mkdir(parents=True)
    (tmp_path / "new" / config.parent.name / "metrics.json").write_text("51.2")
    before = contents(tmp_path)
    for folder in ("out", "new"):
        with pytest.raises(ValueError, match="is not a result of this run"):
            run(folder, **SMALL, kvpress_output=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["page.html", "score.svg"])
def test_a_report_replaces_only_a_report(run, tmp_path, name):
    run(**SMALL)
    for _ in range(2):
        write_report(tmp_path / "out", tmp_path / "page.html", tmp_path)
    (tmp_path / name).write_text("<svg>mine</svg>")
    with pytest.raises(ValueError, match=f"{name} exists"):
        write_report(tmp_path / "out", tmp_path / "page.html", tmp_path)
    assert (tmp_path / name).read_text() == "<svg>mine</svg>"


def test_answers_scored_by_an_earlier_metric_are_scored_again(run, tmp_path):
    summary, records = run(**SMALL, answered=0.5)
    folder = tmp_path / "out"
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["metrics_version"]
    (folder / "run.json").write_text(json.dumps(manifest))
    old = [record | {"score": 0.123, "metrics": {"contains_all": 0.123}} for record in records.values()]
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in old))
    assert write_report(folder, tmp_path / "page.html")[0]["results"] == summary["results"]
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in old[:-1]) + '{"torn')
    assert run(**SMALL, answered=0.5)[1] == records


BAD = {
    "damaged.jsonl.gz": (gzip.compress(ROW + b"}")[:10] + b"\xff" * 40, "is damaged"),
    "plain.jsonl.gz": (ROW + b"}", "not a gzip file"),
    "deep.jsonl": (b"[" * 50000, "nested too deeply"),
    "text.parquet": (ROW, "cannot be read as a Parquet file"),
    "twice.jsonl": (ROW + b"}\n" + ROW + b', "answer": "b"}', "line 2 has two columns named answer"),
    "case.jsonl": (ROW + b', "Answer": "b"}', "two columns named answer"),
    "twice.csv": (b"ID,context,question,answer,id\n1,c,q,a,2\n", "two columns named id"),
    "merged.csv": (b"context,question,answer\nc,q,a\n,r,b\n", "line 3: the context is blank"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(ValueError, match=f"{name}.*{BAD[name][1]}"):
        samples(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "doubt"),
    [
        ("dates,c,q,a\n,c,r,b", "blank task"),
        ("dates,c,q,a\nDates.,c,r,b", "'dates' and 'Dates.' are scored as two tasks"),
        ("dates,,q,a\ndates,,r,b", "blank in 2 of 2 rows"),
    ],
)
def test_doubtful_rows_are_read_as_they_are_with_a_warning(tmp_path, rows, doubt):
    (tmp_path / "rows.csv").write_text(f"task,context,question,answer\n{rows}\n")
    with pytest.warns(UserWarning, match=doubt):
        assert len(samples(tmp_path / "rows.csv")) == 2


def test_every_column_is_read_in_any_letter_case(tmp_path):
    row = {"ID": ["x7"], "CONTEXT": ["c"], "Question": ["q"], "Answers": [{"Text": ["a"]}], "Max New Tokens": [9]}
    pq.write_table(pa.table(row), tmp_path / "rows.parquet")
    [own] = samples(tmp_path / "rows.parquet")
    assert (own.columns, own.answer, own.max_new_tokens) == ({"id": "x7"}, ["a"], 9)
    header = "Task,Context,Question,Answers,Answer Prefix,Max_New_Tokens,Length,All_Classes"
    (tmp_path / "rows.csv").write_text(f"{header}\ntrec,c,q,City,,9,5000,\"['City', 'Date']\"\n")
    [one] = samples("longbench-e", data_path=tmp_path / "rows.csv")
    assert (one.columns["groups"], one.columns["all_classes"]) == (["4-8k"], ["City", "Date"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("presses: [keydiff]\nseed: 1\npresses: [knorm]", "line 3 gives 'presses' a second time"),
        ("presses: [{name: snapkv, options: {window_size: 4, window_size: 8}}]", "'window_size' a second time"),
        ("presses: snapkv(window_size=4, window_size=8)", "window_size twice"),
        ("tasks: " + "[" * 600 + "]" * 600, "nested too deeply"),
    ],
    ids=["key", "inner key", "option", "depth"],
)
def test_a_suite_loses_no_setting(tmp_path, text, cause):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        make_config(tmp_path / "suite.yaml")


def test_a_suite_may_override_what_it_merges(tmp_path):
    (tmp_path / "suite.yaml").write_text("presses: [&one {name: knorm, label: a}, {<<: *one, label: b}]")
    assert [spec.label for spec in make_config(tmp_path / "suite.yaml").presses] == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "4096 tokens is beyond the model's 2048"),
        ({"context_lengths": [512, 32768]}, "32768 tokens is beyond"),
        ({"dataset": "needle_in_haystack", "context_lengths": 8192}, "8192 tokens is beyond"),
        ({"context_lengths": 10**9, "max_context_length": 512}, "less than or equal to 16777216"),
        ({"context_lengths": 4096, "max_context_length": 512}, "accepted"),
        ({"presses": "rerotation_snapkv", "prefill_chunk_size": 256}, "accepted"),
    ],
)
@pytest.mark.parametrize("loaded", [True, False])
def test_an_impossible_length_is_refused_before_any_sample(
    pipe, model_folder, tmp_path, monkeypatch, settings, cause, loaded
):
    def accepted(*_):
        raise ValueError("accepted")

    monkeypatch.setattr(runner, "load_samples", accepted)
    with pytest.raises(ValueError, match=cause):
        config = make_config(output_dir=tmp_path, model=None if loaded else model_folder, **settings)
        runner.run(config, pipe if loaded else None)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.md.gz"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xef\xbb\xbf \r\n", "is empty or blank"),
        (b"%PDF-1.4\n", "is a PDF"),
        ("context".encode("utf-16-le"), "is not UTF-8"),
        (b"a" * 2**20 + b"\0", "is not UTF-8"),
    ],
    ids=["blank", "pdf", "wide", "binary"],
)
def test_a_file_with_no_text_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        samples(tmp_path / name)
