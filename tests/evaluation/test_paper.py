"""Equal bytes, and the tables and figures of a paper."""

import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from pypdfium2 import PdfDocument

from kvpress_like.evaluation import evaluate, write_report
from kvpress_like.evaluation.report import charts, tables

from .conftest import records_in
from .test_command import read_csv

LABEL = r"=a_b & 50% #1 {x} ~^ \input{no} $y$ <b>|*z* [q](r)"


def text_of(pdf):
    with PdfDocument(pdf) as pages:
        return "".join(page.get_textpage().get_text_range() for page in pages)


@pytest.fixture(scope="module")
def paper(pipe, tmp_path_factory):
    """The shipped suite, smaller and on the tiny model."""
    folder = tmp_path_factory.mktemp("paper")
    settings = {"tasks": ["qa_1", "chat_recall", "perplexity"], "context_lengths": 600, "samples_per_task": 1}
    settings |= {"presses": [{"name": "adakv_snapkv", "label": LABEL}], "memory_shares": [0.3, 0.07]}
    return folder, evaluate("paper", pipe=pipe, model=None, output_dir=folder, progress=False, **settings)


def test_each_size_is_reached_in_three_ways(paper):
    folder, summary = paper
    assert summary["errors"] == []
    table = tables.equal_bytes(summary)
    methods = [(row[0], row[1]) for row in table.rows]
    assert methods == [
        ("100%", "full cache"),
        *(("30%", method) for method in ("eviction", "quantization", "both")),
        *(("7%", method) for method in ("eviction", "quantization (over the size)", "both")),
    ]
    assert {"Score", "Multi-turn score", "KL", "Perplexity"} <= {*table.header}
    evicted = next(one for one in summary["results"] if one["press"] == LABEL)
    assert 0.29 < evicted["memory_share"] <= 0.3
    assert 0.2 < evicted["chat_peak_share"] < 0.33  # a chat's size is set before its answers' lengths are known
    for record in records_in(folder).values():
        if record["press"] == LABEL and record["task"] != "chat_recall":
            assert record["size_bytes"] == pytest.approx(record["size_share"] * record["full_bytes"], abs=1)
            assert record["cache_bytes"] <= record["size_bytes"]
            assert record["kept_share"] == 1 or record["cache_bytes"] > 0.95 * record["size_bytes"]
        elif record["press"] == LABEL:
            assert record["peak_cache_bytes"] <= record["size_bytes"]


def test_a_ceiling_is_reached_in_three_ways_too(run):
    summary, _ = run(presses="knorm", ratios=[], max_cache_bytes=75_000, bits=8, limit=1)
    _, quantized, evicted, both = summary["results"]
    assert (evicted["stored_bits"], both["stored_bits"], quantized["kept_share"]) == ([], ["8"], 1)
    assert all(result["peak_cache_bytes"] <= 75_000 for result in (quantized, evicted, both))
    assert evicted["kept_share"] < both["kept_share"]


def test_the_exports_hold_the_figures_and_keep_text_as_text(paper):
    folder, summary = paper
    rows = read_csv(folder / "export/summary.csv")
    assert [float(row["perplexity"]) for row in rows] == [one["perplexity"]["mean"] for one in summary["results"]]
    assert rows[-1]["press"] == f"'{LABEL}"
    page = MarkdownIt().enable("table").render((folder / "export/summary.md").read_text("utf-8"))
    assert f"<td>{LABEL.replace('&', '&amp;').replace('<b>', '&lt;b&gt;')}</td>" in page
    for name in ("score", "kl", "perplexity", "turns"):
        assert (folder / f"export/{name}.svg").stat().st_size
        assert r"\input{no}" in text_of(folder / f"export/{name}.pdf")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(paper, tmp_path):
    shutil.copy(paper[0] / "export/summary.tex", tmp_path)
    start = r"\documentclass{article}\usepackage{booktabs}\usepackage{graphicx}"
    (tmp_path / "paper.tex").write_text(start + r"\begin{document}\input{summary}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    assert "quantization" in text_of(tmp_path / "paper.pdf")


def test_points_stand_at_their_true_values_on_log_axes(paper):
    results = paper[1]["results"]
    [axes] = charts._against_memory(results, "kl", "").axes
    drawn = {tuple(point) for line in axes.lines for point in line.get_xydata()}
    assert drawn == {(100 * one["memory_share"], one["kl"]["mean"]) for one in results if one["kl"]["mean"]}
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")


@pytest.mark.parametrize("points", [[(0.53125, 2.1)], [(1.0, 1.0)], [(0.55, 0.06), (0.9, 0.08)]])
def test_a_log_axis_has_width_however_close_the_points_are(paper, points):
    pressed = paper[1]["results"][-1]
    results = [pressed | {"memory_share": share, "kl": {"mean": kl, "low": None, "high": None}} for share, kl in points]
    [axes] = charts._against_memory(results, "kl", "").axes
    for axis, values in (axes.xaxis, [100 * share for share, _ in points]), (axes.yaxis, [kl for _, kl in points]):
        low, high = axis.get_view_interval()
        assert low < min(values) and max(values) < high
        assert high > 3.9 * low


def test_an_export_replaces_its_own_files_and_older_charts_alone(run, tmp_path):
    run(limit=1, export=True)
    export = tmp_path / "out/export"
    older = '<svg role="img" width="9" font-family="system-ui, sans-serif" font-size="12" fill="#1f2328"></svg>'
    (export / "score.svg").write_text(older)
    write_report(tmp_path / "out", tmp_path / "page.html", export=export)
    (export / "summary.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"summary\.tex exists"):
        run(limit=2, export=True)
    assert (export / "summary.tex").read_text() == "mine" and len(records_in(tmp_path / "out")) == 5
