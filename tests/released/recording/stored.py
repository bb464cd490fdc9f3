"""The files that a release writes, and its answers."""

import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import kvpress_like as kv
from kvpress_like.evaluation import evaluate
from kvpress_like.evaluation.config import make_config

from ...tiny import QUESTIONS, TEXT
from ..answers import from_context, from_text, open_pipeline
from ..serving import command
from ..snapshots import read_lines
from .steady import steady, wide_margin

ASK = {"questions": QUESTIONS[:2], "max_new_tokens": 6}
ONE = {"question": QUESTIONS[0], "max_new_tokens": 6}
CALLS = {
    "defaults": {"question": QUESTIONS[0]},
    "ratio": ASK | {"press": {"name": "snapkv", "compression_ratio": 0.5}, "batch_size": 1},
    "budget": ONE | {"press": {"name": "keydiff"}, "budget": 40, "prefill_chunk_size": 64},
    "prompt": ONE | {"answer_prefix": "It is", "enable_thinking": True, "allow_special_tokens": True},
    "stopping": ONE | {"min_new_tokens": 2, "stop_strings": ["e"], "include_stop_string": True, "stop_token_ids": [5]},
    "eos": ONE | {"eos_token_id": [7], "ignore_eos": True, "repetition_penalty": 1.5, "prompt_lookup_num_tokens": 2},
    "sampling": ONE | {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 1},
}
CONTEXTS = {
    "head_wise": kv.AdaKVPress(kv.SnapKVPress(0.75, window_size=8)),
    "fitted": kv.FittedPress(compression_ratio=0.75),
    "rerotated": kv.KeyRerotationPress(kv.KeyDiffPress(0.75)),
    "decoding": kv.PrefillDecodingPress(kv.KeyDiffPress(0.75), kv.DecodingPress(kv.TOVAPress(), 2, 24)),
    "marked": kv.DMSPress(kv.KeyDiffPress(), threshold=0.0, sliding_window_size=16, decoding=True),
}
CALIBRATIONS = {
    "qfilter": {"name": "qfilter", "compression_ratio": 0.5},
    "expected_attention_stats": {"name": "expected_attention_stats", "compression_ratio": 0.5},
    # With these options, no cut falls between the equal scores that equal tokens have in the first layer.
    "kvzap_linear": {"name": "kvzap_linear", "threshold": -1.5, "sliding_window_size": 8},
    "lukv": {"name": "lukv", "compression_ratio": 0.5, "epsilon": 0.0},
}


def checked(pipe, answer, call):
    """The call and what `answer(call)` gives, once it is clear that rounding decides none of it."""
    answer(call | {"logits_processor": wide_margin})
    return {"call": call, "expected": steady(pipe, partial(answer, call), call)}


def calls(pipe):
    return {name: {"text": TEXT} | checked(pipe, partial(from_text, pipe, TEXT), call) for name, call in CALLS.items()}


def contexts(pipe):
    Path("contexts").mkdir()
    files = {f"contexts/{name}.safetensors": press for name, press in CONTEXTS.items()}
    for file, press in files.items():
        pipe.compress(TEXT, press, seed=0).save(file)
    chat = pipe.chat(TEXT, max_cache_bytes=14_000, max_new_tokens=4)
    chat.ask(QUESTIONS[2])
    others = {"chat": chat.context, "rounded": pipe.compress(TEXT, CONTEXTS["head_wise"], bits=(6, 4))}
    for name, context in others.items():
        context.save(f"contexts/{name}.safetensors")
    files = [*files, *(f"contexts/{name}.safetensors" for name in others)]
    return {file: checked(pipe, partial(from_context, pipe, file), ASK) for file in files}


def calibration_file(kind):
    [file] = Path("assets").rglob(f"{kind}.safetensors")
    return file.as_posix()


def calibrations(pipe):
    """They go to the store, so that its layout is recorded too."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text(" ".join([TEXT, *QUESTIONS] * 4))
        flags = ["--model", "model", "--dtype", "float32", "--device", "cpu", "--text", text]
        subprocess.run(**command("calibrate", *CALIBRATIONS, *flags, HF_ASSETS_CACHE="assets"), check=True)
    presses = [press | {"path": calibration_file(kind)} for kind, press in CALIBRATIONS.items()]
    answer = partial(from_text, pipe, TEXT)
    return {press["path"]: {"text": TEXT} | checked(pipe, answer, ONE | {"press": press}) for press in presses}


def records_with(pipe, settings):
    with tempfile.TemporaryDirectory() as folder:
        own = {key: value for key, value in settings.items() if key not in ("model", "dtype", "device")}
        evaluate(pipe=pipe, progress=False, **own | {"output_dir": folder})
        return read_lines(Path(folder, "records.jsonl"))


def cut_short(whole, folder):
    """Leave in `folder` what a kill halfway leaves of the run in `whole`: no summary, and a torn last record."""
    folder.mkdir()
    shutil.copy(whole / "run.json", folder)
    for name, torn in (("records.jsonl", 40), ("timings.jsonl", 0)):
        lines = (whole / name).read_bytes().splitlines(keepends=True)
        half = len(lines) // 2
        (folder / name).write_bytes(b"".join(lines[:half]) + lines[half][:torn])


def evaluation():
    rows = [
        {"context": text, "question": question, "answer": "the key", "max_new_tokens": 4}
        for text in (TEXT, TEXT[42:])
        for question in QUESTIONS[:2]
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    learned = {"name": "qfilter", "options": {"path": calibration_file("qfilter")}, "label": "qfilter"}
    settings = {
        "model": "model",
        "dtype": "float32",
        "device": "cpu",
        "dataset": "questions.jsonl",
        "presses": ["adakv_snapkv(window_size=8)", learned],
        "ratios": [0.5],
        "fidelity": True,
        "output_dir": "unfinished",
    }
    pipe = open_pipeline("model")
    steady(pipe, partial(records_with, pipe, settings), "the evaluation")
    with tempfile.TemporaryDirectory() as whole:
        summary = evaluate(progress=False, **settings | {"output_dir": whole})
        records = read_lines(Path(whole, "records.jsonl"))
        if errors := [record["error"] for record in records if record["error"]]:
            raise ValueError(errors[0])
        cut_short(Path(whole), Path("unfinished"))
    return {
        "settings": settings,
        "every_setting": make_config(None, **settings).model_dump(mode="json"),
        "records": records,
        "summary_keys": sorted(summary),
    }
