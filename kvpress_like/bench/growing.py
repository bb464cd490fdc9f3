"""Work whose cache grows under a ceiling: one long answer, and a chat."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import median

from ..chat import Chat
from ..compress.options import PrefillOptions
from ..engine.cache import SequenceCeiling
from ..engine.engine import Engine
from ..engine.request import Request
from ..inputs.prompts import ContextPrompt
from ..kv.config import CompressionConfig
from ..kv.context import CompressedContext
from .meter import Measurement, Meter, Task
from .suites import Work

STRETCH, PLAIN_TOKENS = 256, 48  # after each stretch of the answer, a plain row decodes so many tokens


@dataclass
class Growing:
    """A contender for a work with a `ceiling`."""

    engine: Engine
    work: Work
    config: CompressionConfig
    questions: list[str]
    full_bytes: int = 0

    def __call__(self, task: Task) -> Measurement:
        meter = Meter(self.engine.model)
        meter.reset()
        return (self._chat if self.work.turns else self._long_answer)(task, meter)

    def _read(self, ids: list[int], config: CompressionConfig, room: int = 0) -> CompressedContext:
        prompt = ContextPrompt(ids, self.engine.prompts.frame()[1])
        return self.engine.compress(prompt, [config], PrefillOptions(seed=0, room=room))[0][0]

    def _long_answer(self, task: Task, meter: Meter) -> Measurement:
        """A plain row with as many entries as the ceiling allows takes turns with it, so both feel any noise."""
        engine, question = self.engine, task.questions[0]
        ceiling = SequenceCeiling(engine.compressor(self.config, PrefillOptions(seed=0)))
        context, prefill = meter.timed(lambda: self._read(task.context, self.config, ceiling.sizes.tail(0)))
        size = max(1, (self.work.ceiling or 0) - PLAIN_TOKENS // 2)
        plain = self._read(list(islice(cycle(task.context), size)), CompressionConfig())

        def answer(
            start: CompressedContext, prompt: list[int], count: int, limit: SequenceCeiling | None = None
        ) -> Request:
            return Request(
                start, prompt, engine.sampling_params({"eos_token_id": [], "max_new_tokens": count}), None, limit
            )

        request, scheduler = answer(context, question, task.new_tokens, ceiling), engine.scheduler(1)
        first = meter.timed(partial(scheduler.finish, [answer(context, question, 1, ceiling)]))[1]
        scheduler.submit([request])
        steps, seconds, plain_seconds, resident = scheduler.run(), 0.0, [], []
        while scheduler.queue.waiting or scheduler.running:
            seconds += meter.timed(lambda: list(islice(steps, STRETCH)))[1]
            resident.append(meter.held())
            others = [answer(plain, question[-1:], PLAIN_TOKENS)]
            plain_seconds.append(meter.timed(partial(engine.scheduler(1).finish, others))[1] / PLAIN_TOKENS)
        row, quarter = request.sequence, max(1, len(resident) // 4)
        self.full_bytes = (len(task.context) + len(question) + task.new_tokens) * engine.runner.token_bytes
        more = {
            "plain_token_s": sum(plain_seconds) / len(plain_seconds),
            "early_resident_bytes": max(resident[:quarter]),
            "late_resident_bytes": max(resident[-quarter:]),
        }
        held = row.details["peak_cache_bytes"]
        return Measurement(
            prefill, first, seconds, cache_bytes=held, model_calls=row.model_calls, more=more, **meter.peaks()
        )

    def _chat(self, task: Task, meter: Meter) -> Measurement:
        engine, firsts, lengths, held = self.engine, [], [], []
        options = {"max_new_tokens": task.new_tokens, "ignore_eos": True, "seed": 0}
        room = SequenceCeiling(engine.compressor(self.config)).sizes.tail(0)
        context, prefill = meter.timed(lambda: self._read(task.context, self.config, room))
        chat, began = Chat(lambda: engine, context, {}, options), time.perf_counter()
        for question in islice(cycle(self.questions), self.work.turns if len(task.context) == self.work.tokens else 2):
            stream, asking = meter.timed(partial(chat.stream, question))
            firsts.append(asking + meter.timed(partial(next, stream, ""))[1])
            lengths.append(chat.context.n_tokens)
            list(stream)
            held.append((stream.result or {})["details"]["peak_cache_bytes"])
        seconds, peaks = (time.perf_counter() - began) / len(firsts), meter.peaks()
        self.full_bytes = chat.context.compression["full_bytes"]
        history = list(chat.context.token_ids[: int(median(lengths[-5:]))])
        more = {
            "early_first_s": median(firsts[1:6]),
            "late_first_s": median(firsts[-5:]),
            "slowest_first_s": max(firsts),
            "reread_s": meter.timed(lambda: self._read(history, CompressionConfig()))[1],
        }
        return Measurement(prefill, median(firsts), seconds, cache_bytes=max(held), more=more, **peaks)
