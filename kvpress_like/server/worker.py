"""The one thread that runs the model: it drives the scheduler, and tells each ticket of its text."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from ..engine.batch import Batch
from ..engine.request import Request
from ..engine.scheduler import Prefills, Scheduler
from ..engine.sequence import SequenceState
from ..kv.context import CompressedContext
from .errors import explained, logger
from .metrics import Metrics
from .planning.tickets import Plan, Ticket
from .protocols.pieces import Delta, Ending, Piece, Usage
from .replies import Reply, prompt_tokens
from .storage.memory import Memory, Need
from .storage.store import Store

SWEEP_SECONDS = 1  # between two looks for what other servers have deleted


class Job(Request):
    """A ticket as the scheduler's request, with its claim on memory."""

    def __init__(self, ticket: Ticket, store: Store, scheduler: Scheduler) -> None:
        plan, context = ticket.plan, partial(_context, ticket, store)
        finish = plan.keep_turn and partial(_keep_turn, ticket, store.memory, scheduler)
        super().__init__(
            context, plan.question, plan.params, plan.key, plan.ceiling, finish, plan.size, plan.exclusive, ticket.tag
        )
        self.ticket, self.engine, self.memory = ticket, store.engine, store.memory

    def claim(self, known: CompressedContext | None, alone: bool) -> bool:
        plan = self.ticket.plan
        context = plan.demand.context() if known is None else Need.of(known)
        return self.memory.claim(self.ticket, context + _sequence(plan, 0) + Need(plan.demand.start), force=alone)

    def started(self, context: CompressedContext) -> None:
        ticket, plan = self.ticket, self.ticket.plan
        ticket.context = context if plan.keep_turn or plan.params is None else None
        if plan.scored is not None:
            scored = replace(plan.scored, after=plan.named.open(ticket) if plan.named else None)
            ticket.echoed = prompt_tokens(self.engine, replace(plan, scored=scored), context)
        ticket.held = Need.of(context) + _sequence(plan, 0)
        self.memory.claim(ticket, ticket.held, force=True)

    def grow(self, force: bool = False) -> bool:
        ticket = self.ticket
        need = replace(_sequence(ticket.plan, len(self.sequence.token_ids)), contexts=ticket.held.contexts)
        if need != ticket.held and self.memory.claim(ticket, need, force or need.nbytes <= ticket.held.nbytes):
            ticket.held = need
        return need == ticket.held

    def release(self) -> None:
        """Its response may be a long time in sending, and must not hold the sequence's context for that long."""
        ticket = self.ticket
        ticket.reply, ticket.held = None, Need()
        if ticket.plan.params is not None:
            ticket.context = None
        self.memory.release(ticket)


class Worker:
    """`run` is for the model's thread; `submit`, `cancel`, `stop` and `status` are for any."""

    def __init__(self, store: Store, max_rows: int) -> None:
        self.engine, self.store, self.memory = store.engine, store, store.memory
        options = {"prefills": Prefills.ONE_A_STEP, "make_room": store.memory.clear, "isolate": True}
        self.scheduler = self.engine.scheduler(max_rows, **options)
        self.metrics = Metrics(self.status)
        self._tickets: dict[Request, Ticket] = {}
        self._stopped = False

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self.scheduler.queue.changed:
            for ticket in tickets:
                ticket.submitted_ns = time.perf_counter_ns()
                self._tickets[job := Job(ticket, self.store, self.scheduler)] = ticket
                self.scheduler.submit([job])

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        with self.scheduler.queue.changed:
            gone = set(tickets)
            for request in [request for request, ticket in self._tickets.items() if ticket in gone]:
                self.scheduler.queue.cancel(request)
                del self._tickets[request]

    def stop(self) -> None:
        with self.scheduler.queue.changed:
            self._stopped = True
            self.cancel(list(self._tickets.values()))
            self.scheduler.queue.changed.notify()

    def status(self) -> dict[str, int]:
        return {
            "running": self.scheduler.n_sequences,
            "waiting": len(self.scheduler.queue.waiting),
            **self.store.status(),
        }

    def run(self) -> None:
        scheduler, swept = self.scheduler, time.monotonic()
        with closing(scheduler):
            while scheduler.n_sequences or not self._stopped:
                self._report(scheduler.check())
                scheduler.advance()
                with scheduler.queue.changed:
                    scheduler.queue.changed.wait_for(
                        lambda: self._stopped or scheduler.queue.waiting or scheduler.n_sequences, SWEEP_SECONDS
                    )
                if time.monotonic() - swept >= SWEEP_SECONDS:
                    self.store.forget_orphans()
                    swept = time.monotonic()

    def _report(self, ended: Sequence[Request]) -> None:
        with self.scheduler.queue.changed:
            last = {request: self._tickets.pop(request) for request in ended if not request.cancelled}
            running = {one: self._tickets[one] for one in self.scheduler.running if not one.cancelled}
        for request, ticket in (running | last).items():
            try:
                if request.error is not None:
                    raise request.error
                if request in last or request.sequence.token_ids:
                    self._tell(request, ticket, request in last)
            except Exception as error:
                self.cancel([ticket])
                ticket.notify(explained(error))

    def _tell(self, request: Request, ticket: Ticket, ended: bool) -> None:
        plan, sequence = ticket.plan, request.sequence
        n_cached = plan.n_context if request.reused else ticket.n_cached
        n_prompt, n_stored = plan.n_context + len(plan.question), max(0, plan.n_context - n_cached)
        usage = Usage(n_prompt, n_cached, n_stored, len(sequence.token_ids) if sequence else 0)
        if sequence is None:  # it asked for the context alone
            ticket.notify(Piece(ticket.index, Delta(), True, usage, None))
            return
        if ticket.reply is None:
            ticket.reply, ticket.answered_ns = (
                Reply(self.engine, plan.form, sequence, ticket.echoed),
                time.perf_counter_ns(),
            )
            self.metrics.count_prompt(usage)
            self.metrics.queued.observe((request.admitted_ns - ticket.submitted_ns) / 1e9)
            self.metrics.first_token.observe((ticket.answered_ns - ticket.submitted_ns) / 1e9)
        self.metrics.generated.inc(ticket.reply.update())
        if (ended or ticket.streamed) and ((delta := ticket.reply.take()) or ended):
            ending = _ending(request, ticket) if ended else None
            usage = replace(usage, reasoning_tokens=ticket.reply.n_reasoning)
            ticket.notify(Piece(ticket.index, delta, not ticket.announced, usage, ending))
            ticket.announced = True


def _context(ticket: Ticket, store: Store) -> CompressedContext:
    if store.memory.is_over:  # it runs alone, so only what waits for the disk can still make room
        store.flush()
    context, ticket.n_cached, ticket.warnings = ticket.plan.context(ticket)
    return context


def _keep_turn(ticket: Ticket, memory: Memory, scheduler: Scheduler, sequence: SequenceState, batch: Batch) -> None:
    """The client has its answer by now, so a failure or a lack of room costs only the next turn some time."""
    plan = ticket.plan
    assert plan.keep_turn is not None and ticket.context is not None
    nbytes = ticket.held.nbytes + plan.demand.turn(ticket.context, len(sequence.prompt) + len(sequence.token_ids))
    too_large = scheduler.n_sequences == 1 and memory.is_over  # so its next turn is past the limit too
    claim = partial(memory.claim, ticket, Need.of(ticket.context, nbytes=nbytes), too_large)
    try:
        if sequence.token_ids:
            plan.keep_turn(ticket, claim, ticket.context, sequence, batch, ticket.reply.message())
    except Exception as error:
        logger.warning(f"A turn is not kept: {explained(error).message}")


def _sequence(plan: Plan, n_new: int) -> Need:
    now, most = plan.demand.sequence(n_new), plan.demand.sequence(plan.params.max_new_tokens if plan.params else 0)
    return Need(now + plan.demand.compacts, later=max(0, most - now))


def _ending(request: Request, ticket: Ticket) -> Ending:
    sequence = request.sequence
    return Ending(
        finish_reason="length"
        if sequence.finish_reason == "length"
        else "tool_calls"
        if ticket.reply.calls
        else "stop",
        stop_string=sequence.stop if isinstance(sequence.stop, str) else None,
        compression={**(request.compression or {}), "peak_cache_bytes": sequence.cache.peak_bytes}
        if request.ceiling
        else dict(request.compression or {}),
        recalled=ticket.reply.citations(),
        warnings=[*ticket.plan.form.warnings, *ticket.warnings],
        queue_ns=request.admitted_ns - ticket.submitted_ns,
        prompt_ns=ticket.answered_ns - request.admitted_ns,
        decode_ns=time.perf_counter_ns() - ticket.answered_ns,
    )
