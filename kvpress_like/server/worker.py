"""The one thread that runs the model: it drives the scheduler, and tells each ticket of its text."""

import time
from collections.abc import Sequence
from functools import partial

from ..generate.batch import Batch
from ..generate.interleaving import Interleaver, Job
from ..generate.row import Row
from ..generate.scheduler import Prefills, Request
from ..kv.context import CompressedContext
from .errors import explained, logger
from .metrics import Metrics
from .pieces import Delta, Ending, Piece, Usage
from .replies import Reply, prompt_tokens
from .store import Store
from .tickets import Ticket


class Worker:
    """`run` is for the model's thread; `submit`, `cancel`, `stop` and `status` are for any."""

    def __init__(self, store: Store, max_rows: int) -> None:
        self.engine, self.store = store.engine, store
        settings = {"prefills": Prefills.ONE_A_STEP, "make_room": store.clear, "isolate": True}
        self.scheduler = Interleaver(
            Batch(self.engine.backend), self.engine.row, max_rows, report=self._report, **settings
        )
        self.metrics = Metrics(self.status)
        self._tickets: dict[Request, Ticket] = {}
        self._stopped = False

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self.scheduler.changed:
            for ticket in tickets:
                plan, ticket.submitted_ns = ticket.plan, time.perf_counter_ns()
                job = Job(partial(self._context, ticket), plan.question, plan.options, plan.key, plan.ceiling)
                job.size, job.exclusive, job.started = plan.size, plan.exclusive, partial(self._started, ticket)
                job.finish = plan.keep_turn and partial(self._keep_turn, ticket)
                self._tickets[job] = ticket
                self.scheduler.submit([job])

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        with self.scheduler.changed:
            gone = set(tickets)
            for request in [request for request, ticket in self._tickets.items() if ticket in gone]:
                self.scheduler.cancel(request)
                del self._tickets[request]

    def stop(self) -> None:
        with self.scheduler.changed:
            self._stopped = True
            self.cancel(list(self._tickets.values()))
            self.scheduler.changed.notify()

    def status(self) -> dict[str, int]:
        return {"running": self.scheduler.n_rows, "waiting": len(self.scheduler.waiting), **self.store.status()}

    def run(self) -> None:
        scheduler = self.scheduler
        while scheduler.n_rows or not self._stopped:
            scheduler.turn()
            with scheduler.changed:
                scheduler.changed.wait_for(lambda: self._stopped or scheduler.waiting or scheduler.n_rows)

    def _context(self, ticket: Ticket) -> CompressedContext:
        context, ticket.n_cached, ticket.warnings = ticket.plan.context()
        return context

    def _started(self, ticket: Ticket, context: CompressedContext) -> None:
        plan = ticket.plan
        ticket.context = context if plan.keep_turn or plan.options is None else None
        if plan.scored is not None:
            ticket.echoed = prompt_tokens(self.engine, plan, context)

    def _keep_turn(self, ticket: Ticket, row: Row, batch: Batch) -> None:
        """The client has its answer by now, so a failure costs only the next turn some time."""
        assert ticket.plan.keep_turn is not None and ticket.context is not None
        try:
            if row.token_ids:
                ticket.plan.keep_turn(ticket.context, row, batch, ticket.reply.message())
        except Exception as error:
            logger.warning(f"A turn is not kept: {explained(error).message}")

    def _report(self, ended: Sequence[Request]) -> None:
        with self.scheduler.changed:
            last = {request: self._tickets.pop(request) for request in ended if not request.cancelled}
            running = {one: self._tickets[one] for one in self.scheduler.running if not one.cancelled}
        for request, ticket in (running | last).items():
            try:
                if request.error is not None:
                    raise request.error
                if request in last or request.row.token_ids:
                    self._tell(request, ticket, request in last)
            except Exception as error:
                self.cancel([ticket])
                ticket.notify(explained(error))

    def _tell(self, request: Request, ticket: Ticket, ended: bool) -> None:
        plan, row = ticket.plan, request.row
        n_cached = plan.n_context if request.reused else ticket.n_cached
        usage = Usage(plan.n_context + len(plan.question), n_cached, len(row.token_ids) if row else 0)
        if row is None:  # it asked for the context alone
            ticket.notify(Piece(ticket.index, Delta(), True, usage, None))
            return
        if ticket.reply is None:
            ticket.reply, ticket.answered_ns = Reply(self.engine, plan.form, row, ticket.echoed), time.perf_counter_ns()
            self.metrics.count_prompt(usage)
            self.metrics.queued.observe((request.admitted_ns - ticket.submitted_ns) / 1e9)
            self.metrics.first_token.observe((ticket.answered_ns - ticket.submitted_ns) / 1e9)
        self.metrics.generated.inc(ticket.reply.update())
        if (ended or ticket.streamed) and ((delta := ticket.reply.take()) or ended):
            ending = _ending(request, ticket) if ended else None
            ticket.notify(Piece(ticket.index, delta, not ticket.announced, usage, ending))
            ticket.announced = True


def _ending(request: Request, ticket: Ticket) -> Ending:
    row = request.row
    return Ending(
        finish_reason="length" if row.finish_reason == "length" else "tool_calls" if ticket.reply.calls else "stop",
        compression={**(request.compression or {}), "peak_cache_bytes": row.cache.peak_bytes}
        if request.ceiling
        else dict(request.compression or {}),
        warnings=[*ticket.plan.form.warnings, *ticket.warnings],
        queue_ns=request.admitted_ns - ticket.submitted_ns,
        prompt_ns=ticket.answered_ns - request.admitted_ns,
        decode_ns=time.perf_counter_ns() - ticket.answered_ns,
    )
