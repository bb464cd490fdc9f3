"""Keys and salts keep clients apart, and a deleted context leaves nothing behind."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import kvpress_like as kv

from ..released.answers import open_pipeline
from ..tiny import TEXT
from .serving import CHAT, PATIENCE, Clients, Talk, chat, serving, wait_for
from .test_concurrency import OPTIONS, Steps, held, start  # noqa: F401
from .test_lasting import CONTEXTS, OTHER, files, settle

SECRET = "The code is 4711, and the safe is under the stairs."
TURNS = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
SERVERS_PRESS = kv.StreamingLLMPress(0.5, n_sink=5)
# What the release before API keys had their own contexts called the files of `chat()`, on the recorded model.
EARLIER = {
    "9ee8b10fb9d73d04-162-27a60f3fda08d6ae093453b4c3645f79-document": None,
    "03c7c699a1d0a937-162-27a60f3fda08d6ae093453b4c3645f79-document": kv.KnormPress(0.5),
    "bb20b6c795aa7578-162-27a60f3fda08d6ae093453b4c3645f79-document": SERVERS_PRESS,
}


def cached(clients, **fields):
    response = clients.post(CHAT, max_tokens=1, **fields).json()
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def names(clients):
    return {one["name"]: one["context_tokens"] for one in clients.http.get(CONTEXTS).json()["data"]}


def holding(pipe, folder):
    return [one for one in files(folder) if SECRET in pipe.tokenizer.decode(kv.CompressedContext.load(one).token_ids)]


@pytest.mark.parametrize("on_disk", [False, True])
def test_each_key_has_its_own_contexts(pipe, tmp_path, on_disk):
    settings = {"context_dir": tmp_path} if on_disk else {}
    with serving(pipe, api_keys=("alice", "robert"), **settings) as alice, closing(Clients(alice.url, "robert")) as bob:
        assert [cached(one) > 0 for one in (alice, bob, alice, bob)] == [False, False, True, True]
        mine = alice.http.post(CONTEXTS, json={"name": "a", "text": SECRET}).json()["context_tokens"]
        tries = bob.http.get(f"{CONTEXTS}/a"), bob.http.delete(f"{CONTEXTS}/a"), bob.post(CHAT, context="a")
        assert ([one.status_code for one in tries], names(bob)) == ([404] * 3, {})
        his = bob.http.post(CONTEXTS, json={"name": "a", "text": TEXT}).json()["context_tokens"]
        assert [cached(one, context="a") for one in (alice, bob)] == [mine, his]
        bob.http.delete(f"{CONTEXTS}/a")
        assert (names(alice), cached(alice) > 0) == ({"a": mine}, True)
    if on_disk:
        paths = list(tmp_path.rglob("*"))
        assert not any(b"alice" in bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths)
        for keys, found in ((("robert", "alice"), {}), ((), {}), (("alice",), {"a": mine})):
            with serving(pipe, api_keys=keys, **settings) as clients:
                assert (names(clients), cached(clients) > 0) == (found, bool(found))


def test_what_is_in_the_folder_goes_to_the_first_key_and_to_no_other(tmp_path):
    pipe = open_pipeline(Path(__file__).parents[1] / "released/efcf030/model")
    (tmp_path / "prefixes").mkdir()
    pipe.compress(OTHER).save(tmp_path / "tower.safetensors")
    for name, press in EARLIER.items():
        context = pipe.compress(chat()[:1], press=press)
        context.save(tmp_path / f"prefixes/{name}.safetensors")
    with serving(pipe, api_keys=("a", "b"), context_dir=tmp_path) as first, closing(Clients(first.url, "b")) as second:
        assert (cached(second), names(second), cached(first, cache_salt="s")) == (0, {}, 0)
        assert (cached(first), list(names(first))) == (162, ["tower"])
    settings = {"context_dir": tmp_path, "press": SERVERS_PRESS, "press_name": "streaming_llm"}
    with serving(pipe, api_keys=("b", "a"), **settings) as second, closing(Clients(second.url, "a")) as first:
        assert (cached(second, press="knorm"), names(second)) == (0, {})
        assert (cached(first), cached(first, press="knorm"), cached(first, context="tower") > 0) == (162, 162, True)


def test_a_salt_separates_stored_contexts_and_those_in_flight(held):  # noqa: F811
    futures = start(held, [{"cache_salt": salt} for salt in "aba"])
    held.steps.gate.set()
    assert len({future.result().text for future in futures}) == 1
    assert "kvpress_cache_hits_total 1.0" in held.http.get("/metrics").text
    assert [cached(held, cache_salt=salt) > 0 for salt in ("a", "b", "c", "")] == [True, True, False, False]


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "metadata"])
def test_each_end_user_has_their_own_stored_contexts(served, field):
    def found(name):
        asked = {"messages": chat(document=f"{field} {TEXT}"), "max_tokens": 1}
        if field != "metadata":
            return cached(served, messages=asked["messages"], **{field: name})
        response = served.http.post("/v1/messages", json=asked | {field: {"user_id": name}})
        return response.json()["usage"]["cache_read_input_tokens"]

    assert [found(name) > 100 for name in (None, "ann", "bo", "ann", None)] == [False, False, False, True, True]


def test_anothers_text_cannot_be_confirmed_token_by_token(served):
    def found(text):
        return cached(served, messages=chat(document=text), cache_salt=str(count))

    counts = []
    for count in range(18, 36):
        found(SECRET)
        counts.append(found(SECRET[:count].ljust(60, "?")))
    assert sorted({*counts}) == [16, 32]


@pytest.mark.parametrize("on_disk", [False, True])
def test_put_replaces_a_context_with_no_gap_and_leaves_nothing_of_the_old(pipe, tmp_path, on_disk):
    settings = {"context_dir": tmp_path} if on_disk else {}
    with serving(pipe, max_rows=1, **settings) as clients, ThreadPoolExecutor(2) as clients.pool:
        for name, text in (("a", SECRET), ("b", TEXT)):
            assert clients.http.put(f"{CONTEXTS}/{name}", json={"text": text}).is_success
        old, new = (clients.ask(CHAT, context=name, **OPTIONS) for name in "ab")
        cached(clients, context="a", messages=TURNS)
        wait_for(clients.idle)
        clients.steps = Steps(clients.server.worker)
        running, waiting = start(clients, [{"context": "a"}, {"context": "a", "stream": True, "press": "no_press"}])
        clients.server.planner.named.add("a", pipe.compress(TEXT), replace=True)  # a PUT would wait behind them
        clients.steps.gate.set()
        assert (running.result(), waiting.result()) == (old, new) and old != new
        assert clients.http.put(f"{CONTEXTS}/b", json={"text": OTHER}).json()["context_tokens"] == cached(
            clients, context="b"
        )
        for fields in ({"name": "c", "text": TEXT}, {"text": TEXT * 20}):
            assert clients.http.put(f"{CONTEXTS}/a", json=fields).status_code == 400
        assert clients.ask(CHAT, context="a", **OPTIONS) == new
        settle(clients)
        memory = clients.server.store.memory
        texts = [pipe.tokenizer.decode(memory.peek(key).token_ids) for key in memory.keys()]  # noqa: SIM118
        assert (holding(pipe, tmp_path), any(SECRET in text for text in texts)) == ([], False)


def test_a_request_is_planned_again_while_its_failed_attempt_is_still_being_released(pipe, monkeypatch):
    with serving(pipe, max_rows=1) as clients, ThreadPoolExecutor(2) as clients.pool:
        scheduler, failed = clients.server.worker.scheduler, []
        check, advance = scheduler.check, scheduler.advance

        def noting():
            failed[:] = [request for request in scheduler.running if request.error]
            return check()

        def late():
            wait_for(lambda: not failed or scheduler.queue.waiting)
            advance()

        monkeypatch.setattr(scheduler, "check", noting)
        monkeypatch.setattr(scheduler, "advance", late)
        assert clients.http.put(f"{CONTEXTS}/a", json={"text": SECRET}).is_success
        clients.steps = Steps(clients.server.worker)
        running, waiting = start(clients, [{"context": "a"}, {"context": "a", "press": "no_press"}])
        clients.server.planner.named.add("a", pipe.compress(TEXT), replace=True)
        clients.steps.gate.set()
        assert running.result() != waiting.result() == clients.ask(CHAT, context="a", **OPTIONS)


@pytest.mark.parametrize("on_disk", [False, True])
def test_delete_removes_all_that_holds_the_text(pipe, tmp_path, on_disk):
    with serving(pipe, **({"context_dir": tmp_path} if on_disk else {})) as clients:
        clients.http.post(CONTEXTS, json={"name": "tower", "text": OTHER})
        for fields in ({}, {"context": "tower", "messages": TURNS}):
            cached(clients, **fields)
        settle(clients)
        before, health = files(tmp_path), clients.health()
        clients.http.post(CONTEXTS, json={"name": "secret", "text": SECRET})
        for fields in ({"context": "secret"}, {"context": ["tower", "secret"], "cache_salt": "s", "press": "knorm"}):
            cached(clients, messages=TURNS, **fields)
        for fields in ({}, {"cache_salt": "s"}, {"user": "u"}):
            cached(clients, messages=chat(document=f"Note: {SECRET}"), **fields)
        settle(clients)
        assert len(holding(pipe, tmp_path)) > 4 or not on_disk
        assert clients.http.delete(f"{CONTEXTS}/secret").is_success
        assert (files(tmp_path), clients.health()) == (before, health)


def test_delete_reaches_earlier_runs_and_other_servers(pipe, tmp_path):
    (partial := tmp_path / "prefixes/.kvpress-like-0.partial").mkdir(parents=True)
    (context := pipe.compress(SECRET)).save(tmp_path / "secret.safetensors")
    context.save(partial / "file.safetensors")
    pipe.extend(context, "More").save(
        tmp_path / f"prefixes/{'0' * 16}-{context.n_tokens + 4}-{'0' * 32}-turn.safetensors"
    )
    with serving(pipe, context_dir=tmp_path) as first:
        cached(first, context="secret", messages=TURNS, cache_salt="s")
        settle(first)
        with serving(pipe, context_dir=tmp_path) as second:
            assert second.http.delete(f"{CONTEXTS}/secret").is_success
        assert files(tmp_path) == []
        wait_for(lambda: first.health()["memory_bytes"] == 0)


def test_after_delete_no_pending_write_or_running_answer_is_kept(pipe, tmp_path):
    with serving(pipe, context_dir=tmp_path) as clients:
        clients.http.post(CONTEXTS, json={"name": "secret", "text": SECRET})
        steps, talk = Steps(clients.server.worker), Talk(clients, None, context="secret")
        talk.messages += TURNS[:2]
        clients.server.store._disk.submit(steps.gate.wait, PATIENCE)
        (asking := threading.Thread(target=talk.ask, args=["Which code?"])).start()
        wait_for(lambda: steps.sizes)
        assert clients.http.delete(f"{CONTEXTS}/secret").is_success
        steps.gate.set()
        asking.join()
        settle(clients)
        assert (len(talk.messages[-1]["content"]), files(tmp_path), clients.health()["memory_bytes"]) == (8, [], 0)
