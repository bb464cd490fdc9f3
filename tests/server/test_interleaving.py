"""Long work pauses for the other rows. Here it does so at every chance, so that no test depends on a clock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpress_like.engine import scheduler as scheduling
from kvpress_like.engine import tasks

from ..tiny import TEXT
from .serving import CHAT, PATIENCE, serving, wait_for
from .test_concurrency import connect

LONG = TEXT * 8
SHORT = {"max_tokens": 6, "ignore_eos": True}
WORK = {
    "document": {"document": LONG, "ratio": 0.5},
    "replay": {"document": LONG[:600], "press": "kvzip"},
    "question": {"question": LONG},
    "folds": {"question": LONG[:80], "max_cache_bytes": 100_000, "max_tokens": 100},
}


@pytest.fixture
def gated(pipe, monkeypatch):
    """A server whose long work stops at its first pause until `go` is set. `log` has what ran in its pauses."""
    monkeypatch.setattr(tasks, "LONGEST_SLICE", 0)
    with serving(pipe) as clients, ThreadPoolExecutor(3) as clients.pool:
        clients.paused, clients.go, clients.log = threading.Event(), threading.Event(), []
        scheduler, pausing = clients.server.worker.scheduler, scheduling.pausing

        def watched(meanwhile):
            def at_pause():
                clients.paused.set()
                assert clients.go.wait(PATIENCE)
                clients.log.append([len(request.sequence.token_ids) for request in scheduler.running])
                meanwhile()

            return pausing(at_pause)

        monkeypatch.setattr(scheduling, "pausing", watched)
        yield clients
        clients.go.set()
        wait_for(clients.idle)
        assert not scheduler.batch.tails.places


@pytest.mark.parametrize("work", WORK)
def test_a_short_request_passes_long_work_and_neither_changes(gated, served, work):
    requests = [SHORT | WORK[work], SHORT | {"document": "Hi.", "question": "Who?"}]
    futures = [gated.pool.submit(gated.ask, CHAT, **requests[0])]
    assert gated.paused.wait(PATIENCE)
    futures.append(gated.pool.submit(gated.ask, CHAT, **requests[1]))
    wait_for(lambda: gated.health()["waiting"])
    gated.go.set()
    answers = [future.result() for future in futures]
    assert len({counts[0] for counts in gated.log if counts}) >= 3
    assert answers == [served.ask(CHAT, **request) for request in requests]


def test_a_second_long_prompt_waits_and_then_shares_the_first(gated):
    futures = [gated.pool.submit(gated.post, CHAT, messages=[{"role": "user", "content": LONG}], **SHORT) for _ in "ab"]
    wait_for(lambda: gated.paused.is_set() and gated.health()["waiting"])
    gated.go.set()
    cached = [future.result().json()["usage"]["prompt_tokens_details"]["cached_tokens"] for future in futures]
    assert (min(cached), max(cached) > 1000) == (0, True)


@pytest.mark.parametrize("role", ["system", "user"])
def test_a_hang_up_ends_long_work_at_its_next_pause(gated, role):
    messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Who?"}]
    gated.go.set()
    gated.post(CHAT, messages=messages, max_tokens=0)
    for event in (gated.go, gated.paused, gated.log):
        event.clear()
    messages[role == "user"]["content"] = LONG
    with connect(gated, CHAT, messages=messages):
        assert gated.paused.wait(PATIENCE)
    wait_for(lambda: gated.health()["requests"] == 0)
    gated.go.set()
    wait_for(gated.idle)
    assert len(gated.log) == 1
