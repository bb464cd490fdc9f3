"""Accuracy against bytes on drawn pages of text, and the time that a second question takes. See docs/results.md.

    python benchmarks/images.py accuracy results/images.jsonl
    python benchmarks/images.py time

The same command resumes. The vision tower runs once for each page.
"""

import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import mean, median, stdev
from typing import Any

import typer
from PIL import Image, ImageDraw, ImageFont

import kvpress_like as kv
from kvpress_like.frontend.loading import load_pipeline

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PRESSES, RATIOS = "adakv_snapkv,expected_attention,kvzip", (0.5, 0.75, 0.9)
GOODS = (
    "apples bananas candles carpets chairs clocks drums hammers helmets jackets kettles ladders lamps lemons mirrors "
    "onions pencils pillows plates radios ropes shovels spoons tables tents towels trumpets wallets"
)
SIDE, N_LINES, N_QUESTIONS = 1024, 12, 8
QUESTION = "How many {} are there?\nAnswer briefly."
ANSWERING = {"max_new_tokens": 8}

app = typer.Typer(help=__doc__)


def draw_page(seed: int) -> tuple[Image.Image, dict[str, str]]:
    """A stock list, and questions about some of its lines with their answers."""
    rng, page = Random(seed), Image.new("RGB", (SIDE, SIDE), "white")
    stock = {name: str(rng.randrange(100, 1000)) for name in rng.sample(GOODS.split(), N_LINES)}
    lines = [f"Number of {name}: {count}" for name, count in stock.items()]
    ImageDraw.Draw(page).multiline_text((80, 60), "\n".join(lines), "black", ImageFont.load_default(48), spacing=32)
    return page, {QUESTION.format(name): stock[name] for name in rng.sample(list(stock), N_QUESTIONS)}


def shown(page: Image.Image, *texts: str) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [{"type": "image", "image": page}, *({"type": "text", "text": t} for t in texts)]}
    ]


def open_model(dtype: str, longest_edge: int) -> Any:
    pipe = load_pipeline(MODEL, dtype=dtype)
    pipe.processor.image_processor.size = {"longest_edge": longest_edge}
    return pipe


@app.command()
def accuracy(
    records: Path, pages: int = 12, presses: str = PRESSES, dtype: str = "float32", longest_edge: int = SIDE
) -> None:
    """An answer is right if its first number is the page's."""
    records.parent.mkdir(parents=True, exist_ok=True)
    rows = [json.loads(line) for line in records.read_text().splitlines()] if records.exists() else []
    settings = [("no_press", 0.0), *((name, ratio) for name in presses.split(",") for ratio in RATIOS)]
    done = {(row["page"], row["press"], row["ratio"]) for row in rows}
    missing = {seed: [one for one in settings if (seed, *one) not in done] for seed in range(pages)}
    pipe = open_model(dtype, longest_edge) if any(missing.values()) else None
    for seed in filter(missing.get, missing):
        page, asked = draw_page(seed)
        variants = [kv.Variant(kv.make_press(name, ratio or None)) for name, ratio in missing[seed]]
        contexts = [context for context, _ in pipe.compress_many(shown(page), variants)]
        results = pipe(contexts, questions=list(asked), **ANSWERING)
        for (name, ratio), context, result in zip(missing[seed], contexts, results, strict=True):
            numbers = [re.findall(r"\d+", answer)[:1] for answer in result["answers"]]
            right = mean(found == [wanted] for found, wanted in zip(numbers, asked.values(), strict=True))
            own = {"right": right, "bytes": context.nbytes, "answers": result["answers"]}
            rows.append({"page": seed, "press": name, "ratio": ratio} | own)
        records.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print("| Press | Ratio | MB | Right, % |\n|---|---|---|---|")
    for name, ratio in settings:
        own = [row for row in rows if (row["press"], row["ratio"]) == (name, ratio)]
        right, size = [100 * row["right"] for row in own], mean(row["bytes"] for row in own) / 1e6
        error = stdev(right) / len(right) ** 0.5 if len(right) > 1 else float("nan")
        print(f"| `{name}` | {ratio} | {size:.1f} | {mean(right):.0f} ± {error:.0f} |")


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(*args, **kwargs), time.perf_counter() - began


@app.command("time")
def timing(dtype: str = "float32", longest_edge: int = SIDE, press: str = "kvzip", ratio: float = 0.75) -> None:
    """The first question about a page, later ones from its saved context, and one by Transformers' `generate`."""
    pipe, (page, asked) = open_model(dtype, longest_edge), draw_page(0)
    first, *later = asked
    pipe("Warm up.", question="Ready?", **ANSWERING)
    context, reading = seconds(pipe.compress, shown(page), press=kv.make_press(press, ratio))
    result, answering = seconds(pipe, context, question=first, **ANSWERING)
    print(f"{pipe.backend}\n{context}: the first question takes {reading + answering:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        context.save(path := Path(folder, "page.safetensors"))
        context, loading = seconds(kv.CompressedContext.load, path)
    times = [seconds(pipe, context, question=question, **ANSWERING)[1] for question in later]
    print(f"Loading takes {loading:.3f} s, and a later question {median(times):.3f} s (median of {len(times)})")

    def generate() -> str:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = pipe.processor.apply_chat_template(shown(page, first), **options).to(pipe.device, pipe.model.dtype)
        ids = pipe.model.generate(**inputs, do_sample=False, **ANSWERING)[0, inputs["input_ids"].shape[1] :]
        return pipe.tokenizer.decode(ids, skip_special_tokens=True)

    answer, whole = seconds(generate)
    print(f"generate takes {whole:.2f} s. It says {answer!r}, and the compressed page {result['answer']!r}")


if __name__ == "__main__":
    app()
