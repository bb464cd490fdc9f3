"""What reuse and batching gain in `kvpress-like serve`, as its clients see it.

    python -m benchmarks.serve DOCUMENT.txt

Each round asks two questions about a new copy of the document, and times their first tokens. Then one client asks
eight questions in turn, and eight clients ask them at once.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai

QUESTIONS = [
    "What is this text about?",
    "Which people does the text name?",
    "Which places does the text name?",
    "What happened first?",
    "What were the consequences?",
    "Which numbers matter most here?",
    "Summarize the last paragraph.",
    "Suggest a title for the text.",
]


@contextmanager
def running_server(*flags: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """The URL and the process of a server on a free loopback port."""
    command = [sys.executable, "-m", "kvpress_like", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        relay = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("Serving"):
                    break
            else:
                sys.exit("the server did not start")
            relay.start()
            yield line.split()[-1], process
            process.terminate()
            process.wait(30)
            relay.join()
        finally:
            process.kill()


async def measure(url: str, document: str, arguments: argparse.Namespace) -> list[dict[str, float]]:
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    async def ask(text: str, question: str, n_tokens: int) -> tuple[str, float, openai.types.CompletionUsage]:
        """The answer, the seconds until its first text, and the usage."""
        began, first, answer = time.perf_counter(), None, ""
        async for chunk in await client.chat.completions.create(
            model=arguments.model,
            messages=[{"role": "system", "content": text}, {"role": "user", "content": question}],
            max_tokens=n_tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ):
            first = first or time.perf_counter()
            answer += "".join(choice.delta.content or "" for choice in chunk.choices)
        assert first is not None and chunk.usage is not None
        return answer, first - began, chunk.usage

    rounds = []
    await ask(document[:500], QUESTIONS[0], 2)  # so that one-time costs do not flatter the second question
    for number in range(arguments.rounds):
        text = f"{number + 1}. {document}"
        (_, first, _), (_, second, usage) = [await ask(text, question, 1) for question in QUESTIONS[:2]]
        began = time.perf_counter()
        alone = [await ask(text, question, arguments.new_tokens) for question in QUESTIONS]
        middle = time.perf_counter()
        together = await asyncio.gather(*(ask(text, question, arguments.new_tokens) for question in QUESTIONS))
        end = time.perf_counter()
        one = sum(answer[2].completion_tokens for answer in alone) / (middle - began)
        eight = sum(answer[2].completion_tokens for answer in together) / (end - middle)
        rounds.append(
            {
                "cached_tokens": usage.prompt_tokens_details.cached_tokens,
                "first_question_seconds": first,
                "second_question_seconds": second,
                "times_sooner": first / second,
                "one_client_tokens_per_second": one,
                "eight_clients_tokens_per_second": eight,
                "times_the_throughput": eight / one,
                "same_answers": sum(a[0] == b[0] for a, b in zip(alone, together, strict=True)),
            }
        )
    await client.close()
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("document", type=Path, help="a UTF-8 text, which is cut to --tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--press", default="adakv_snapkv")
    parser.add_argument("--ratio", default="0.5")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer.encode(arguments.document.read_text("utf-8-sig"), add_special_tokens=False, verbose=False)
    if len(ids) < arguments.tokens:
        parser.error(f"{arguments.document} has {len(ids)} tokens, and --tokens is {arguments.tokens}")
    flags = "--model", arguments.model, "--press", arguments.press, "--ratio", arguments.ratio
    with running_server(*flags) as (url, _):
        rounds = asyncio.run(measure(url, tokenizer.decode(ids[: arguments.tokens]), arguments))
    columns = {name: [round(one[name], 3) for one in rounds] for name in rounds[0]}
    for name, values in columns.items():
        print(f"{name:32} median {statistics.median(values):<8g} rounds {json.dumps(values)}")


if __name__ == "__main__":
    main()
