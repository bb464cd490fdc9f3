"""The API reference is current, and the links between the docs lead somewhere."""

import pkgutil
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

import kvpress_like as kv
from docs import make_api
from kvpress_like.evaluation import evaluate
from kvpress_like.evaluation.report import charts

from .tiny import TEXT

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def without_code_blocks(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", without_code_blocks(page))):
        if re.match(r"\w+:", link):
            continue
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    assert broken_links(page) == []


def test_broken_links_are_noticed(tmp_path):
    (tmp_path / "b.md").write_text("# The `b` page\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["b.md", "b.md#the-b-page", "b.md#twice-1", "#here", "https://example.com/c.md"]
    bad = ["c.md", "b.md#comment", "b.md#twice-2", "#there"]
    (tmp_path / "a.md").write_text("# Here\n`x[0](y)` " + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(tmp_path / "a.md") == bad


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run `python -m docs.make_api`"


def test_the_api_reference_has_every_export_and_only_public_paths():
    page = make_api.render()
    headings = set(re.findall(r"^### `(kvpress_like[\w.]+)`", page, re.MULTILINE))
    assert {f"kvpress_like.{name}" for name in kv.__all__} <= headings
    assert all(pkgutil.resolve_name(path) is not None for path in headings)
    modules = set(re.findall(r"kvpress_like\.([\w.]+)\.\w", page))
    assert modules <= {"press", "prefill", *make_api.MODULES}
    assert "transformers." not in page and "CompressionConfig" not in page


def test_the_way_of_a_request_names_files_and_what_they_define():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| (.+?) \|", page, re.MULTILINE)
    assert len(steps) > 10
    for file, names in steps:
        source = (ROOT / "kvpress_like" / file).read_text(encoding="utf-8")
        assert all(re.search(rf"(def|class) {name}\b", source) for name in re.findall(r"`(\w+)`", names)), file


def test_the_codec_and_the_selector_of_the_docs_are_short_and_run_save_and_sweep(pipe, tmp_path, monkeypatch):
    before, section = (ROOT / "docs/writing-a-press.md").read_text(encoding="utf-8").split("## Codecs and selectors")
    imports = re.findall(r"^(?:import \S+(?: as \w+)?|from \S+ import \w+)$", before, re.MULTILINE)
    blocks = [*imports, *re.findall(r"```python\n(.*?)```", section, re.DOTALL)]
    scope = {"pipe": pipe, "text": TEXT, "question": "Who?"}
    assert all(len(block.splitlines()) < 20 for block in blocks)
    monkeypatch.chdir(tmp_path)
    Path("all.py").write_text("\n".join(blocks))
    found = runpy.run_path("all.py", scope)
    n_entries, n_heads = found["context"].n_entries, 6
    assert found["context"].nbytes == 2 * (n_entries + n_heads * 16) * 8 * 2 + 4 * n_entries  # and their positions
    assert found["out"]["details"]["read_bytes"] < found["out"]["details"]["final_cache_bytes"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(charts, "draw", lambda summary: {})
    Path("docs_parts.py").write_text("\n".join(block for block in blocks if "pipe" not in block))
    own = {"codecs": "docs_parts.py:LowRank", "selectors": "docs_parts.py:FewChannels", "presses": "knorm"}
    rows = [{"context": TEXT, "question": "Who?", "max_new_tokens": 2}]
    summary = evaluate(pipe=pipe, dataset=rows, memory_shares=0.2, fidelity=True, progress=False, **own)
    *_, both, selected = summary["results"]
    assert summary["errors"] == [] and both["kept_share"] > 0.5 and 0.19 < both["memory_share"] <= 0.2
    assert selected["memory_share"] == 1 and selected["kl"]["mean"] > 0
