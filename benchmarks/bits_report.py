"""Prints the tables of docs/results.md, and draws its plot, from the files of `bits.py quality`.

python benchmarks/bits_report.py 135M.jsonl 360M.jsonl --plot docs/images/bits.svg
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from fitted_report import print_table
from matplotlib import rcParams
from matplotlib.figure import Figure

Lines = list[dict[str, Any]]
CURVES = {
    "kvzip:": ("KVzip and fewer bits", "#e69f00"),
    "bits:": ("Fewer bits", "#999999"),
    "fitted:": ("FittedPress and fewer bits", "#0072b2"),
}


def read(path: Path) -> dict[str, Lines]:
    variants = defaultdict(list)
    for line in map(json.loads, path.read_text().splitlines()):
        variants[line["variant"]].append(line)
    return variants


def pooled(lines: Lines, measure: str) -> list[float]:
    return [value for line in lines for value in line[measure]]


def smaller(lines: Lines) -> float:
    return sum(line["full_bytes"] for line in lines) / sum(line["cache_bytes"] for line in lines)


def print_quality(variants: dict[str, Lines]) -> None:
    rows = []
    for name, lines in variants.items():
        kls, f1, needles = [fmean(line["kl"]) for line in lines], pooled(lines, "f1"), pooled(lines, "needles")
        kl = f"{fmean(pooled(lines, 'kl')):.2g} ({min(kls):.2g} to {max(kls):.2g})"
        removed = 1 - sum(line["kept_entries"] for line in lines) / sum(line["total_entries"] for line in lines)
        scores = f"{100 * fmean(f1):.0f}" if f1 else "", f"{sum(needles):.0f} of {len(needles)}" if needles else ""
        rows.append([name, f"{removed:.2f}", f"{smaller(lines):.1f}×", kl, *scores])
    print_table(["Variant", "Ratio", "Smaller", "KL", "F1", "Needles"], rows)


def draw(axes: Any, variants: dict[str, Lines], title: str) -> None:
    for start, (label, colour) in CURVES.items():
        own = (lines for name, lines in variants.items() if name.startswith(start))
        if points := sorted((100 / smaller(lines), fmean(pooled(lines, "kl"))) for lines in own):
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
    axes.set(xscale="log", yscale="log", xlabel="% of a 16-bit cache's bytes", title=title)
    axes.set_xticks([2, 4, 10, 25, 50], ["2", "4", "10", "25", "50"])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.grid(alpha=0.3)


def main(files: list[Path], plot: Annotated[Path | None, typer.Option()] = None) -> None:
    figure = Figure(figsize=(1 + 4 * len(files), 3.8), layout="constrained")
    [grid] = figure.subplots(1, len(files), squeeze=False, sharey=True)
    for path, axes in zip(files, grid, strict=True):
        variants = read(path)
        sizes = [line["context_tokens"] for line in variants["full"]]
        counts = f"{len(sizes)} passages of {min(sizes)}-{max(sizes)} tokens"
        print(f"{path}: {counts}, {len(pooled(variants['full'], 'kl'))} answer tokens\n")
        print_quality(variants)
        draw(axes, variants, f"SmolLM2-{path.stem}")
    if plot:
        grid[0].set_ylabel("KL from the full cache (lower is better)")
        figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bits"})
        figure.savefig(plot, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
