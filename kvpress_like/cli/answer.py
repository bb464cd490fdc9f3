"""`ask` and `compress`."""

import json
import re
import sys
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from . import common
from .common import StageBars, choose_press, open_pipeline, stderr
from .documents import SAVED, Documents, check_output, read_documents

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        help="UTF-8 texts, PDFs, folders, images, contexts from `compress`, or - for standard input.", metavar="FILE..."
    ),
]
Images = Annotated[list[Path] | None, typer.Option(help="An image, for a vision-language model. Repeatable.")]
MaxNewTokens = Annotated[int, typer.Option(help="The budget of each answer.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer at this string. Repeatable.")]
Temperature = Annotated[float, typer.Option(help="Sample at this temperature; 0 is greedy.")]
Lookup = Annotated[int, typer.Option(help="Speculate with drafts of up to this length.")]
MaxContext = Annotated[int | None, typer.Option(help="Truncate the context to this many tokens.")]
Thinking = Annotated[bool, typer.Option("--enable-thinking", help="Switch on the chat template's thinking mode.")]
Recall = Annotated[
    int | None,
    typer.Option(help="The most tokens to read again for a question; 0 for none. Default: 512 if no press is named."),
]
Codec = Annotated[
    str | None, typer.Option(help="Store entries with kivi, transform or file.py:Class, as in 'kivi(bits=4)'.")
]
Selector = Annotated[
    str | None, typer.Option(help="Read entries through quest, topk or file.py:Class, as in 'quest(budget=128)'.")
]
Sources = Annotated[bool, typer.Option("--sources", help="Print the passages that were read again for each answer.")]
Seed = Annotated[int | None, typer.Option(help="Seeds sampling and random presses.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

ADVICE = "For a smaller cache, give --max-cache-bytes or --ratio, or --press auto to have the ratio chosen."
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a document could make the model write terminal commands


def ask(
    model: common.Model,
    question: Annotated[list[str], typer.Option(help="Repeat it for several, which are answered as one batch.")],
    file: Files = None,
    image: Images = None,
    press: common.PressName = None,
    ratio: common.Ratio = None,
    budget: common.Budget = None,
    max_cache_bytes: common.MaxCacheBytes = None,
    bits: common.Bits = None,
    codec: Codec = None,
    press_option: common.PressOptions = None,
    recall: Recall = None,
    selector: Selector = None,
    sources: Sources = False,
    max_new_tokens: MaxNewTokens = 50,
    stop: Stop = None,
    answer_prefix: Annotated[str, typer.Option(help="Text that the answer goes on from.")] = "",
    temperature: Temperature = 0.0,
    seed: Seed = None,
    prompt_lookup_num_tokens: Lookup = 0,
    prefill_chunk_size: common.ChunkSize = None,
    max_context_length: MaxContext = None,
    enable_thinking: Thinking = False,
    as_json: AsJson = False,
    allow_other_weights: common.OtherWeights = False,
    device: common.Device = None,
    dtype: common.Dtype = None,
    attention: common.Attention = None,
    trust_remote_code: common.TrustRemoteCode = False,
    gguf_file: common.GgufFile = None,
    weight_bits: common.WeightBits = None,
) -> None:
    """Answer questions about documents.

    With no press, ratio or size, nothing is removed. A ratio or a size alone gets the press that stays closest to
    the full cache, and the passages that match a question are read again. With --max-cache-bytes alone, a text may
    be of any length. --press auto also chooses the ratio.
    """
    documents = some_documents(file, image)
    options = decoding_options(max_new_tokens, stop, temperature, seed, prompt_lookup_num_tokens, recall)
    options |= part_option("selector", selector)
    options |= {"answer_prefix": answer_prefix, "enable_thinking": enable_thinking or None}
    sizes = prefill_chunk_size, max_context_length
    reading = reading_options(press, ratio, budget, max_cache_bytes, bits, press_option, *sizes, codec=codec)
    pipe = open_pipeline(model, device, dtype, attention, trust_remote_code, gguf_file, weight_bits)
    documents = documents.taken_by(pipe, allow_other_weights)
    with StageBars() as progress:
        context = documents.context(pipe, reading | {"seed": seed, "progress": progress})
    extended = documents.saved and documents.text is not None
    options |= {"max_cache_bytes": max_cache_bytes} if extended else reading
    if len(question) == 1 and not as_json:
        with StageBars() as progress:
            stream = pipe.stream(context, question[0], progress=progress, **options)
            first = next(stream, "")
        for chunk in chain([first], stream):
            write(chunk)
        write("\n")
        write(cited(stream.result["details"]) * sources)
        details, compression = [stream.result["details"]], stream.result["compression"]
    else:
        asked = {"question": question[0]} if len(question) == 1 else {"questions": question}
        with StageBars() as progress:
            result = pipe(context, progress=progress, **asked, **options)
        if as_json:
            print(json.dumps(result))
            return
        for one, answer, own in zip(question, result["answers"], result["details"], strict=True):
            write(f"Q: {one.strip()}\nA: {answer}\n{cited(own) * sources}\n")
        details, compression = result["details"], result["compression"]
    stderr.print(_savings(compression), soft_wrap=True)
    for number, one in enumerate(details, 1):
        stderr.print(f"Answer{f' {number}' * (len(details) > 1)} stopped: {_ending(one)}.", soft_wrap=True)
    if max_cache_bytes is not None:
        stderr.print(f"The most that an answer held was {decimal(max(one['peak_cache_bytes'] for one in details))}.")
    elif press is None and compression["kept_entries"] == compression["total_entries"] and isinstance(context, str):
        stderr.print(ADVICE, soft_wrap=True)


def compress(
    model: common.Model,
    file: Files = None,
    image: Images = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it. Default: FILE's name plus .safetensors.")
    ] = None,
    press: common.PressName = None,
    ratio: common.Ratio = None,
    budget: common.Budget = None,
    max_cache_bytes: common.MaxCacheBytes = None,
    bits: common.Bits = None,
    codec: Codec = None,
    press_option: common.PressOptions = None,
    seed: Seed = None,
    prefill_chunk_size: common.ChunkSize = None,
    max_context_length: MaxContext = None,
    enable_thinking: Thinking = False,
    as_json: AsJson = False,
    allow_other_weights: common.OtherWeights = False,
    device: common.Device = None,
    dtype: common.Dtype = None,
    attention: common.Attention = None,
    trust_remote_code: common.TrustRemoteCode = False,
    gguf_file: common.GgufFile = None,
    weight_bits: common.WeightBits = None,
) -> None:
    """Compress documents once, and save them for `ask` and `chat`. Saved contexts are joined, or pressed again.

    The files of a folder are read apart, so that running this again reads only those that have changed.
    """
    documents, sizes = some_documents(file, image), (prefill_chunk_size, max_context_length)
    file = [*(file or ()), *(image or ())]
    options = reading_options(press, ratio, budget, max_cache_bytes, bits, press_option, *sizes, codec=codec)
    if documents.text is None and len(documents.saved) == 1 and not options:
        raise ValueError(f"{file[0]} is a saved context, which is compressed already: give a press, a size or --bits")
    if output is None and (len(file) > 1 or documents.saved or str(file[0]) == "-"):
        raise ValueError("give --output when the text comes from standard input, several files or a saved context")
    named = file[0].resolve() if file[0].is_dir() else file[0]
    check_output(output := output or named.with_name(named.name + SAVED))
    pipe = open_pipeline(model, device, dtype, attention, trust_remote_code, gguf_file, weight_bits)

    from .library import library

    documents = documents.taken_by(pipe, allow_other_weights)
    pipe.engine.check_saving()
    with StageBars() as progress:
        others = {"seed": seed, "enable_thinking": enable_thinking or None, "progress": progress}
        own = [one for one in documents.saved if Path(one.source or "").resolve() != output.resolve()]
        apart = len(file) == 1 and file[0].is_dir() and documents.files and not own
        context = library(pipe, documents.files, output, options, others) if apart else None
        context = context or documents.compressed(pipe, options, others)
    context.save(output)
    if as_json:
        print(json.dumps({"path": str(output), "compression": context.compression}))
    else:
        print(f"{_savings(context.compression)}\nSaved to {output}")


def some_documents(files: list[Path] | None, images: list[Path] | None) -> Documents:
    if not files and not images:
        raise typer.BadParameter("give a FILE or an --image")
    return read_documents(files or (), images or ())


def decoding_options(
    max_new_tokens: int, stop: list[str] | None, temperature: float, seed: int | None, lookup: int, recall: int | None
) -> dict[str, Any]:
    """The pipeline's options for answering, checked before the model loads."""
    from ..engine.params import SamplingParams

    options = {
        "max_new_tokens": max_new_tokens,
        "stop_strings": stop,
        "prompt_lookup_num_tokens": lookup,
        "recall": recall,
    }
    sampling = {"do_sample": temperature != 0, "temperature": temperature, "seed": seed}
    SamplingParams.parse(options | sampling, vocab_size=0)
    return options | sampling


def reading_options(
    press: str | None,
    ratio: float | None,
    budget: int | None,
    max_cache_bytes: str | None,
    bits: str | None,
    pairs: list[str] | None,
    chunk_size: int | None,
    max_length: int | None = None,
    codec: str | None = None,
) -> dict[str, Any]:
    """The pipeline's options for compressing, only those given: a saved context remembers the others."""
    from ..kv.bits import parse_bits
    from ..support.checks import check_int

    sizes = {"budget": budget, "prefill_chunk_size": chunk_size, "max_context_length": max_length}
    chosen = choose_press(press, ratio, budget, pairs, max_cache_bytes)
    options: dict[str, Any] = {name: check_int(name, size, 1) for name, size in sizes.items() if size is not None}
    options |= {} if max_cache_bytes is None else {"max_cache_bytes": max_cache_bytes}
    options |= {} if bits is None else {"bits": parse_bits(bits)}
    if press is not None:
        options["press"] = chosen
    elif ratio is not None:
        options["ratio"] = ratio
    return options | part_option("codec", codec)


def part_option(name: str, call: str | None) -> dict[str, Any]:
    """The pipeline's `codec` or `selector`, if the flag is given."""
    if call is None:
        return {}
    from ..evaluation.specs import parse_call
    from ..presses.own import build_codec, build_selector

    found = parse_call(call)
    return {name: (build_codec if name == "codec" else build_selector)(found["name"], **found["options"])}


def write(text: str) -> None:
    print(CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)


def cited(details: dict[str, Any]) -> str:
    lines = ["Read again, which is no proof of the answer:" if details["recalled"] else "Nothing was read again."]
    for one in details["recalled"]:
        place = "" if one["start"] is None else f", characters {one['start']} to {one['end']}"
        lines.append(f"- {one['document'] or 'the text'}{place}: {' '.join(one['text'].split())}")
    return "\n".join(lines) + "\n"


def _savings(compression: dict[str, Any]) -> str:
    kept, total = compression["kept_entries"], compression["total_entries"]
    held, full = compression["cache_bytes"], compression["full_bytes"]
    how = f" by {compression['chosen_press']}" if kept < total and "chosen_press" in compression else ""
    how += " as {}-bit keys and {}-bit values".format(*compression["bits"]) if "bits" in compression else ""
    return (
        f"Kept {kept:,} of {total:,} entries ({kept / total if total else 1:.0%}){how} "
        f"for {compression['context_tokens']:,} tokens: {decimal(held)} of {decimal(full)}, "
        f"{decimal(abs(full - held))} {'saved' if held <= full else 'more than with no press'}."
    )


def _ending(details: dict[str, Any]) -> str:
    reason = details["finish_reason"]
    why = {"eos": "the model ended it", "stop": f"it met {details['stop']!r}", "length": "it reached --max-new-tokens"}
    return f"{reason} ({why[reason]}) after {len(details['token_ids'])} tokens"
