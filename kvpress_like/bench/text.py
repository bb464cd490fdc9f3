"""The document and the questions that a benchmark reads."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random

from ..inputs.prompts import Prompts
from .meter import Task
from .suites import Work

TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
COPY = "\n\nRepeat the text above, word for word."
QUOTED_TOKENS = 16  # an answer that is to quote the context is started off with this many of its tokens

SHIPS = ("Heron", "Marigold", "Northern Star", "Petrel", "Good Intent", "Larkspur", "Meridian", "Two Sisters")
PORTS = ("Aldmouth", "Brenwick", "Calder Bay", "Dunmere", "Eastholm", "Fallow Point", "Gullhaven", "Harrowgate")
GOODS = ("wool", "salt", "timber", "cheese", "copper", "glass", "apples", "paper", "honey", "slate", "linen")
PEOPLE = ("Marta Lind", "Owen Pryce", "Ines Duarte", "Tomas Reel", "Ada Voss", "Karim Sale", "June Okafor")
EVENTS = (
    "Fog held her outside the breakwater until noon.",
    "A cracked boom was replaced at the owner's expense.",
    "The customs officer opened three crates and found nothing amiss.",
    "Two of the crew went ashore and were not seen again that week.",
    "Rain spoiled part of the cargo before it reached the warehouse.",
    "She left on the evening tide, sitting low in the water.",
)


@dataclass(frozen=True)
class Document:
    text: str
    questions: list[str]

    @classmethod
    def made_up(cls) -> "Document":
        """A harbour's log, the same on every run."""
        draw, days, questions = Random(0), [], []
        for day in range(1, 366):
            ship, port, goods, person, event = (draw.choice(one) for one in (SHIPS, PORTS, GOODS, PEOPLE, EVENTS))
            days.append(
                f"On day {day} the {ship} came in from {port} with {draw.randrange(12, 900)} crates of {goods}. "
                f"{person} signed for them and paid {draw.randrange(5, 99)} crowns in dues. {event}"
            )
            questions.append(f"\n\nWhat came in on day {day}, and who signed for it?")
        return cls("\n".join(days), questions)

    @classmethod
    def read(cls, path: Path) -> "Document":
        """Plain text, or a table as `eval` reads it, whose distinct contexts are joined."""
        from ..evaluation.sources import files

        if not TABLES & {suffix.lower() for suffix in path.suffixes[-2:]}:
            questions = [f"\n\nWhat does paragraph {n} of the text say?" for n in range(1, 65)]
            document = cls(files.read_text(path), questions)
        else:
            samples = files.read_samples(path, need_answers=False)
            contexts = dict.fromkeys(sample.context for sample in samples)
            document = cls("\n\n".join(contexts), [f"\n\n{sample.question}" for sample in samples])
        if not document.text.strip():
            raise ValueError(f"{path} holds no text")
        return document

    def task(self, work: Work, prompts: Prompts) -> Task:
        """The text is cut, or repeated, to the work's length, and so are the questions to their number."""
        prompt = prompts.context(self.text[: 32 * work.tokens + 1024])
        opening, body = prompt.token_ids[: prompt.n_opening], prompt.token_ids[prompt.n_opening :]
        context = [*opening, *islice(cycle(body), work.tokens)][: work.tokens]
        if work.quote:
            questions = [[*prompts.question(COPY, prompt), *body[:QUOTED_TOKENS]]] * work.questions
        else:
            questions = [prompts.question(one, prompt) for one in islice(cycle(self.questions), work.questions)]
        return Task(context, questions, work.new_tokens)
