"""Conversations generated offline, for any length and tokenizer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from kvpress_like.inputs.template import Template

from ..config import EvalConfig
from . import filler
from .ruler import read_essay
from .sample import Sample

FACTS = {
    "dog's name": "Biscuit Pepper Rufus Waffles",
    "favourite colour": "turquoise crimson violet amber",
    "home town": "Lisbon Glasgow Denver Osaka",
    "job": "plumber dentist librarian pilot",
    "sister's name": "Ingrid Paloma Nadia Beatrice",
    "favourite fruit": "mango papaya apricot cherry",
    "car": "Volvo Subaru Peugeot Mazda",
    "locker number": "417 862 395 158",
    "favourite instrument": "cello trumpet banjo oboe",
    "best friend's name": "Tobias Lamar Henrik Diego",
    "favourite sport": "fencing rowing archery badminton",
    "birth month": "February September November April",
    "favourite drink": "lemonade cocoa cider espresso",
    "cat's name": "Mochi Pickles Juniper Socks",
    "street": "Chestnut Harbour Orchard Linden",
    "favourite flower": "tulip orchid daffodil lavender",
    "teacher's name": "Okafor Lindqvist Moreau Tanaka",
    "lucky number": "73 58 29 46",
    "favourite bird": "heron puffin falcon robin",
    "hobby": "pottery knitting origami juggling",
}
TOKENS_A_FACT = 128  # of the chat's length, until all the facts are in use
QUESTIONS = 5  # about a document

Chat = tuple[str, list[Sample]]
Grow = Callable[[int], Chat]
"""A chat with so much filler."""


def _turn(question: str, answer: Sequence[str], prefix: str, max_new_tokens: int) -> Sample:
    return Sample("", "", "", question, [*answer], prefix, max_new_tokens)


def _recall(rng: Random, length: int, essay: Sequence[str]) -> Grow:
    """The user tells facts, each followed by idle prose, and then asks for them in another order."""
    names = rng.sample(list(FACTS), min(max(length // TOKENS_A_FACT, 2), len(FACTS)))
    facts = {name: rng.choice(FACTS[name].split()) for name in names}
    asked = [
        _turn(f"What did I say my {name} is?", [facts[name]], f"You said your {name} is", 6)
        for name in rng.sample(names, len(names))
    ]
    start = rng.randrange(len(essay))

    def grow(n_words: int) -> Chat:
        words = [essay[(start + n) % len(essay)] for n in range(n_words * len(names))]
        prose = (words[n * n_words : (n + 1) * n_words] for n in range(len(names)))
        told = (" ".join([f"My {name} is {facts[name]}.", *idle]) for name, idle in zip(names, prose, strict=True))
        return "", [*(replace(_turn(text, [], "Noted.", 1), columns={"scripted": True}) for text in told), *asked]

    return grow


def _document(rng: Random) -> Grow:
    """A document on invented towns, and a turn for each of some questions on it."""
    towns = rng.sample(filler.questions(1), len(filler.questions(1)))
    places = [rng.random() for _ in towns]

    def grow(n_others: int) -> Chat:
        shown = sorted(range(min(QUESTIONS + n_others, len(towns))), key=places.__getitem__)
        text = "".join(f"{towns[number].documents[0]}\n\n" for number in shown)
        return text, [_turn(f"{town.text} Answer briefly.", town.answer, "", 16) for town in towns[:QUESTIONS]]

    return grow


def generate(config: EvalConfig, tokenizer: Any, name: str, length: int, count: int) -> Iterator[Sample]:
    """Chats of one task that fit the length, with their template and their longest answers."""
    if not (template := Template(tokenizer)).exists:
        raise ValueError(f"{name} needs a tokenizer with a chat template, and this one has none.")

    def size(chat: Chat) -> int:
        context, turns = chat
        said = [(("user", turn.question), ("assistant", turn.answer_prefix)) for turn in turns]
        messages = [{"role": role, "content": text} for pair in said for role, text in pair]
        text = context + "".join(template.around(messages, "", config.enable_thinking))
        return len(tokenizer.encode(text, verbose=False)) + sum(turn.max_new_tokens for turn in turns)

    def fitted(grow: Grow) -> Chat:
        if (needed := size(grow(0))) > length:
            raise ValueError(f"{name} needs {needed} tokens with this tokenizer: raise --context-length.")
        return grow(filler.most_that_fits(lambda amount: size(grow(amount)) > length, 0, length))

    essay = read_essay(config)
    for number in range(count):
        rng = Random(f"{config.seed}/{name}/{length}/{number}")
        context, turns = fitted(_recall(rng, length, essay) if name == "chat_recall" else _document(rng))
        columns = {"context_length": length, "groups": [f"{length} tokens"]}
        yield Sample(f"{name}/{length}/{number}", name, context, "", [], columns=columns, turns=turns)
