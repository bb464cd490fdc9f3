"""How soon `kvpress-like serve` answers in a conversation, and how long a long prompt holds up another stream.

    python -m benchmarks.serve_chat DOCUMENT.txt [--ratio 0.5]

It holds a ten-turn chat on 2,000 tokens of the document, kills the server, and goes on with a new one. While one
client streams, another then sends 4,000 tokens: as a system message, and as the last user turn. Flags that it does not
know go to the server.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import openai

from .serve import QUESTIONS, running_server

TURNS = [*QUESTIONS, "Which word occurs most often?", "Is the text hard to read?"]


@dataclass
class Answer:
    text: str
    times: list[float]
    """When it was asked, and when each chunk came."""
    usage: Any
    context_bytes: int

    @property
    def first_token(self) -> float:
        return self.times[1] - self.times[0]

    @property
    def cached(self) -> int:
        return self.usage.prompt_tokens_details.cached_tokens


async def ask(url: str, messages: list[Any], n_tokens: int, times: list[float] | None = None, **fields: Any) -> Answer:
    text, size, times = "", 0, [] if times is None else times
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": fields}
        times.append(time.perf_counter())
        stream = await client.chat.completions.create(model="", messages=messages, max_tokens=n_tokens, **options)
        async for chunk in stream:
            for choice in chunk.choices:
                times.append(time.perf_counter())
                text += choice.delta.content
                size = getattr(choice, "compression", {}).get("cache_bytes", size)
    return Answer(text, times, chunk.usage, size)


def said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


async def converse(url: str, messages: list[Any], questions: list[str], n_tokens: int) -> list[Answer]:
    """Each turn is sent as soon as the last has ended."""
    answers = []
    for question in questions:
        messages.append(said("user", question))
        answers.append(last := await ask(url, messages, n_tokens))
        messages.append(said("assistant", last.text))
        print(
            f"turn {len(messages) // 2:2}: {last.first_token:.3f} s, {last.cached} of {last.usage.prompt_tokens} cached"
        )
    return answers


async def stall(url: str, messages: list[Any]) -> tuple[float, float]:
    """The seconds until a long prompt's first token, and the longest that a running stream waited meanwhile."""
    times: list[float] = []
    stream = asyncio.create_task(ask(url, [said("user", "Count from 1 to 2000.")], 4000, times, ignore_eos=True))
    while len(times) < 5:
        await asyncio.sleep(0.05)
    long = await ask(url, messages, 1)
    await asyncio.sleep(0.3)
    stream.cancel()
    assert times[-1] > long.times[-1], "the stream has stopped"
    return long.first_token, max(b - a for a, b in pairwise(times) if b > long.times[0])


def settled_health(url: str) -> Any:
    time.sleep(1)  # the end of a turn is stored after its reply
    return httpx.get(f"{url}/health", trust_env=False).json()


def warm_up(url: str) -> None:
    asyncio.run(ask(url, [said("system", "Be brief. " * 50), said("user", "Hello")], 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("document", type=Path, help="a UTF-8 text of at least twice --tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--no-stalls", action="store_true", help="only hold the chat")
    arguments, flags = parser.parse_known_args()

    from transformers import AutoTokenizer

    tokenizer, count = AutoTokenizer.from_pretrained(arguments.model), arguments.tokens
    ids = tokenizer.encode(arguments.document.read_text("utf-8-sig")[: 20 * count], verbose=False)
    if len(ids) < 2 * count:
        parser.error(f"{arguments.document} has {len(ids)} tokens, and {2 * count} are needed")
    messages, long = [said("system", tokenizer.decode(ids[:count]))], tokenizer.decode(ids[: 2 * count])
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--model", arguments.model, "--context-dir", folder]
        with running_server(*flags) as (url, process):
            warm_up(url)
            before = settled_health(url)
            first, *later = asyncio.run(converse(url, messages, TURNS, arguments.new_tokens))
            health = settled_health(url)
            process.kill()
        waits = [answer.first_token for answer in later]
        print(f"hits: {sum(answer.cached > 0 for answer in later)} of {len(later)}")
        print(
            f"median: {statistics.median(waits):.3f} s, {first.first_token / statistics.median(waits):.1f} times sooner"
        )
        print(f"slowest later turn: {max(waits):.3f} s")
        for name in ("cache_bytes", "disk_bytes"):
            shares = ((health[name] - before[name]) / answer.context_bytes for answer in (first, later[-1]))
            print("{}: {:.2f} times the first turn's context, {:.2f} times the last's".format(name, *shares))
        with running_server(*flags) as (url, _):
            warm_up(url)
            print("after a kill and a restart:")
            asyncio.run(converse(url, messages, ["Thank you. Anything else?"], 1))
            prompts = {
                "system message": [said("system", f"1. {long}"), said("user", TURNS[0])],
                "last user turn": [said("system", "Be brief."), said("user", f"2. {long}")],
            }
            for name, prompt in () if arguments.no_stalls else prompts.items():
                total, longest = asyncio.run(stall(url, prompt))
                print(f"a long {name} takes {total:.2f} s; a stream waits {longest:.3f} s, {longest / total:.1%} of it")


if __name__ == "__main__":
    main()
