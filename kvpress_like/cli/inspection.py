"""`inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from . import common
from .answer import Files, Images, MaxContext, Recall, Seed, reading_options, some_documents


def inspect(
    model: common.Model,
    file: Files = None,
    image: Images = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("inspect.html"),
    press: common.PressName = None,
    ratio: common.Ratio = None,
    budget: common.Budget = None,
    max_cache_bytes: common.MaxCacheBytes = None,
    bits: common.Bits = None,
    press_option: common.PressOptions = None,
    question: Annotated[str | None, typer.Option(help="Mark the passages that this question has read again.")] = None,
    recall: Recall = None,
    seed: Seed = None,
    prefill_chunk_size: common.ChunkSize = None,
    max_context_length: MaxContext = None,
    allow_other_weights: common.OtherWeights = False,
    device: common.Device = None,
    dtype: common.Dtype = None,
    attention: common.Attention = None,
    trust_remote_code: common.TrustRemoteCode = False,
    gguf_file: common.GgufFile = None,
    weight_bits: common.WeightBits = None,
) -> None:
    """Write a page that shows which tokens and heads a context keeps, and where its bytes go.

    A saved context is shown as it is. Documents are first compressed, as by `compress`.
    """
    documents, sizes = some_documents(file, image), (prefill_chunk_size, max_context_length)
    options = reading_options(press, ratio, budget, max_cache_bytes, bits, press_option, *sizes)
    if recall is not None and question is None:
        raise ValueError("--recall needs a --question")

    from ..evaluation.report.inspection import check_output, write_inspection

    check_output(output)
    pipe = common.open_pipeline(model, device, dtype, attention, trust_remote_code, gguf_file, weight_bits)
    documents = documents.taken_by(pipe, allow_other_weights)
    with common.StageBars() as progress:
        context = documents.compressed(pipe, options, {"seed": seed, "progress": progress})
    if not context.holds_entries:
        raise ValueError("this model or press keeps its entries in a Transformers Cache, which cannot be inspected")
    name = ", ".join(one.name for one in [*(file or ()), *(image or ())])
    engine, context, spans = pipe.engine, pipe.engine.adopt(context), ()
    if question is not None:
        prompt = engine.prompts.question(question, context)
        spans = engine.cache(context, prompt, engine.sampling_params({"recall": recall})).recalled.spans
    write_inspection(context, pipe.tokenizer, name, output, question, spans)
    print(f"Page: {output}")
