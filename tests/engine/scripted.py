"""The real decode loop over a model that follows a script."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from kvpress_like.engine.cache import SequenceCache
from kvpress_like.engine.params import SamplingParams
from kvpress_like.engine.request import Request
from kvpress_like.engine.scheduler import Scheduler
from kvpress_like.engine.sequence import SequenceState
from kvpress_like.inputs.prompts import AnswerStart

PIECES = [b"<eos>", b"<end>", b"<tag>", b"a", b"b", b"STOP", b"ST", b"OP", b"xSTOPy", b" ", b"\xf0\x9f", b"\x98\x80"]
PIECES += [b"P\xf0\x9f", b"z"]
EOS, END, TAG, A, B, STOP, ST, OP, XSTOPY, SPACE, SMILE_1, SMILE_2, P_SMILE_1, FILLER = range(len(PIECES))


class Vocabulary:
    special_ids = frozenset({EOS, END, TAG})

    def decode(self, ids):
        return b"".join(PIECES[i] for i in ids).decode(errors="replace")

    def answer_start(self, prompt):
        return AnswerStart()


@dataclass
class Case:
    """The model wants script[i] as token i, and the script's last token for ever after. Its second choice is FILLER."""

    script: list
    options: dict = field(default_factory=dict)
    prompt: tuple = (A,)
    context: tuple = ()

    def wants(self, i):
        return self.script[min(i, len(self.script) - 1)]

    def row(self):
        context = SimpleNamespace(
            step_press=None,
            decode_press=None,
            layers={},
            n_tokens=len(self.context),
            nbytes=0,
            compression={},
            supports_rollback=True,
            token_text="".join(map(chr, self.context)),
            token_tensor=torch.tensor(self.context, dtype=torch.long),
        )
        row = SequenceState(
            SequenceCache(context, self.prompt), SamplingParams.parse(self.options, len(PIECES), [EOS]), Vocabulary()
        )
        row.case, row.chunks = self, []
        return row


class ScriptedBatch:
    shares_calls = True
    runner = SimpleNamespace(device=torch.device("cpu"))

    def __init__(self, rows):
        self.calls, self.held, self.rows = [], {}, {row.cache: row for row in rows}

    def step(self, feeds):
        self.calls.append([self.rows[feed.sequence] for feed in feeds])
        rows = []
        for feed in feeds:
            held = self.held[feed.sequence] = self.held.get(feed.sequence, [])[: feed.start] + list(feed.tokens)
            row = self.rows[feed.sequence]
            known = row.prompt + row.token_ids
            assert held[: len(known)] == known, "the cache must hold the prompt and the accepted tokens, and no more"
            for length in range(len(held) - feed.n_logits + 1, len(held) + 1):
                logits = torch.zeros(len(PIECES))
                logits[FILLER] = 5
                logits[row.case.wants(length - len(row.prompt))] = 10
                rows.append(logits)
        return torch.stack(rows)

    def of(self, context):
        return self

    def nbytes(self, row, context, n_tail):
        return n_tail

    def release(self, row):
        self.held.pop(row, None)


def run(*cases):
    """The finished rows, each with its streamed `chunks`, and the batch."""
    batch = ScriptedBatch(rows := [case.row() for case in cases])
    by_context = {id(row.context): row for row in rows}
    scheduler = Scheduler(batch, lambda context, *rest: by_context[id(context)], len(rows))
    scheduler.submit(Request(row.context, row.prompt, row.params) for row in rows)
    for _ in scheduler.run():
        for row in rows:
            row.chunks.append(row.answer.release())
    assert not batch.held
    return rows, batch


def answer(script, prompt=(A,), context=(), **options):
    return run(Case(script, options, prompt, context))[0][0]
