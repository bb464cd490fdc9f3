"""Keys from a file, their limits, fairness between them, and the log."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise

import httpx
import pytest

from kvpress_like.engine import tasks
from kvpress_like.server.keys import ApiKey, read_keys
from kvpress_like.server.settings import Settings

from ..tiny import TEXT
from .serving import CHAT, NAME, PATIENCE, Clients, body, chat, serving, wait_for
from .test_concurrency import OPTIONS, Steps, start
from .test_lasting import CONTEXTS, settle
from .test_owners import cached
from .test_responses import RESPONSES

FILE = "name,key,max_requests,max_stored_bytes,access\nZoë,s3same,4,2MB,\nprometheus,0pen,,,metrics\n"
KEYS = (ApiKey("Zoë", "s3same", 4, 2_000_000), ApiKey("prometheus", "0pen", metrics_only=True))


@contextmanager
def team(pipe, limits=None, **settings):
    keys = (ApiKey("alice", "a-secret", **limits or {}), ApiKey("bob", "b-secret"), KEYS[1])
    with (
        serving(pipe, listed_keys=keys, **settings) as alice,
        closing(Clients(alice.url, "b-secret")) as bob,
        ThreadPoolExecutor(8) as alice.pool,
    ):
        yield alice, bob


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n,,,,\r\n\r\n"),
        "# Ours\n" + FILE.replace(",", " ; ").replace("name", "Name").replace("max_requests", "Max Requests"),
        FILE.replace(",", "\t").replace("metrics", "METRICS").replace("\t4", "\t4.0").replace("2MB", "2 mb"),
        'key,"name",access,max_stored_bytes,max_requests,\n"s3same",Zoë,all,2000000,4,\n0pen,prometheus,metrics',
    ],
)
def test_a_file_of_keys_is_read_as_people_save_it(tmp_path, text):
    (file := tmp_path / "keys.csv").write_bytes(text.encode())
    assert read_keys(file) == KEYS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must have a header"),
        (FILE.partition("\n")[2], "line 1: column 1 of the header"),
        (FILE.replace(",key,", ",,"), "needs the columns name and key"),
        (FILE.replace("2MB", "1,5MB,all"), "line 2: it has a cell under no column"),
        (FILE.replace("2MB", "s3same"), "line 2: max_stored_bytes"),
        (FILE.replace(",4,", ",0,"), "line 2: max_requests"),
        (FILE.replace("metrics", "admin"), "line 3: access"),
        (FILE.replace("0pen", ""), "line 3: key"),
        (FILE.replace("0pen", "s3same"), "'Zoë' and 'prometheus' are the same"),
        (FILE.replace("prometheus", "Zoë"), "two API keys have the name"),
        (FILE.replace("2MB,", "2MB,metrics"), "nobody could use the model"),
        (FILE * 20_000, "larger than"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_without_quoting_a_key(tmp_path, text, words):
    (file := tmp_path / "keys.csv").write_bytes(text.encode())
    with pytest.raises(ValueError, match=words) as caught:
        Settings((NAME,), listed_keys=read_keys(file))
    assert "s3same" not in str(caught.value)


def test_a_key_keeps_to_its_requests_and_one_reads_only_metrics(pipe):
    with team(pipe, {"max_requests": 2}) as (alice, bob), closing(Clients(alice.url, "0pen")) as watcher:
        alice.steps = Steps(alice.server.worker)
        futures = start(alice, [{}, {}])
        refusal = alice.post(CHAT)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert bob.http.post("/tokenize", json={"prompt": "a"}).is_success
        alice.steps.gate.set()
        assert [future.result().new_tokens for future in futures] == [12, 12] and alice.post(
            CHAT, max_tokens=1
        ).is_success
        assert [one.status_code for one in (watcher.post(CHAT), *map(watcher.http.get, (CONTEXTS, "/api/tags")))] == [
            403
        ] * 3
        assert f'kvpress_responses_total{{route="{CHAT}",status="429"}} 1.0' in watcher.http.get("/metrics").text


def pipelined(clients, *requests):
    """The responses to requests sent in one write, so that each begins the moment the one before it is answered."""
    sent = b""
    for i, (line, data) in enumerate(requests, 1):
        content, connection = json.dumps(data) if data else "", "close" if i == len(requests) else "keep-alive"
        headers = f"Host: localhost\r\nAuthorization: Bearer {clients.key}\r\nConnection: {connection}"
        sent += f"{line} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(clients.url).port), PATIENCE) as connection:
        connection.sendall(sent)
        with connection.makefile() as received:
            return received.read()


@pytest.mark.parametrize(("fields", "status"), [({}, 200), ({"stream": True}, 200), ({"n": 0}, 400)])
def test_an_answered_request_is_counted_and_has_left_its_place_before_the_next_begins(pipe, fields, status):
    ask = f"POST {CHAT}", body(CHAT) | {"max_tokens": 1} | fields
    with team(pipe, {"max_requests": 1}) as (alice, _):
        received = pipelined(alice, ask, ask, ("GET /metrics", None), ask, ("GET /health", None))
    assert list(map(int, re.findall(r"HTTP/1.1 (\d+)", received))) == [status, status, 200, status, 200]
    assert f'kvpress_responses_total{{route="{CHAT}",status="{status}"}} 2.0' in received
    assert '"requests": 0' in received


def test_a_flood_takes_neither_the_queue_nor_the_seats_from_another_key(pipe):
    with team(pipe, max_rows=2, max_queue=2) as (alice, bob):
        alice.steps, order = Steps(alice.server.worker), []
        flood = start(alice, [{"question": f"{i}?", "max_tokens": 40} for i in range(4)])
        assert alice.post(CHAT).json()["error"]["code"] == "queue_full"
        alice.steps.fault = lambda feeds: alice.steps.gate.clear() if len(alice.steps.sizes) == 5 else None
        alice.steps.gate.set()
        wait_for(lambda: len(alice.steps.sizes) > 5)
        his = alice.pool.submit(bob.ask, CHAT, max_tokens=2)
        wait_for(lambda: alice.health()["waiting"] == 3)
        for future in (*flood, his):
            future.add_done_callback(order.append)
        alice.steps.gate.set()
        assert (his.result().new_tokens, [one.result().new_tokens for one in flood], order[0]) == (2, [40] * 4, his)
        assert alice.steps.sizes[6:8] == [1, 2]  # his first token comes before the next step of hers


def test_long_prompts_of_two_keys_are_read_by_turns_and_neither_changes(pipe, served, monkeypatch):
    monkeypatch.setattr(tasks, "LONGEST_SLICE", 0)
    resume, owners = tasks.Tasks._resume, []

    def noted(self, work):
        wait_for(lambda: owners or alice.server.worker.scheduler.queue.waiting)
        owners.append(work.owner)
        return resume(self, work)

    asked = {"document": TEXT * 3, "press": "snapkv", **OPTIONS}
    expected = served.ask(CHAT, **asked)
    with team(pipe) as (alice, bob), monkeypatch.context() as patch:
        patch.setattr(tasks.Tasks, "_resume", noted)
        futures = [alice.pool.submit(alice.ask, CHAT, **asked)]
        wait_for(lambda: alice.health()["running"])
        futures.append(alice.pool.submit(bob.ask, CHAT, **asked))
        assert [future.result() for future in futures] == [expected] * 2
    assert sum(a != b for a, b in pairwise(owners)) > 4


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_flood_evicts_only_its_own_contexts(pipe, tmp_path, on_disk):
    limits = {"context_dir": tmp_path, "context_dir_bytes": 800_000, "cache_bytes": 0} if on_disk else {}
    with team(pipe, **{"cache_bytes": 1_600_000} | limits) as (alice, bob):
        cached(bob), settle(alice)
        documents = [chat(document=f"{i} {TEXT}") for i in range(12)]
        for messages in documents:
            cached(alice, messages=messages), settle(alice)
        assert [cached(bob) > 0, cached(alice, messages=documents[-1]) > 0] == [True, True]
        assert cached(alice, messages=documents[0]) == 0


@pytest.mark.parametrize("on_disk", [False, True])
def test_contexts_and_responses_keep_to_their_keys_quota(pipe, tmp_path, on_disk):
    def stored():
        settle(alice)
        return alice.health()["disk_bytes" if on_disk else "cache_bytes"]

    def respond(size):
        return alice.http.post(RESPONSES, json={"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "x" * size}})

    with team(pipe, {"max_stored_bytes": 400_000}, **({"context_dir": tmp_path} if on_disk else {})) as (alice, bob):
        for i in range(4):
            cached(alice, messages=chat(document=f"{i} {TEXT}"))
            assert 100_000 < stored() <= 400_000
        first = respond(330_000).json()
        assert stored() - on_disk * 330_000 < 70_000 and alice.http.get(f"{RESPONSES}/{first['id']}").is_success
        too_large = respond(400_000).json()
        assert (too_large["store"], "too large to store" in too_large["warnings"][0]) == (False, True)
        assert alice.http.post(CONTEXTS, json={"name": "a", "text": TEXT * 2}).is_success
        assert alice.http.get(f"{RESPONSES}/{first['id']}").status_code == 404
        refusal = alice.http.post(CONTEXTS, json={"name": "b", "text": TEXT * 2})
        assert (refusal.status_code, "max_stored_bytes" in refusal.text, stored() <= 400_000) == (413, True, True)
        assert alice.http.put(f"{CONTEXTS}/a", json={"text": TEXT * 2 + "!"}).is_success
        assert bob.http.post(CONTEXTS, json={"name": "b", "text": TEXT * 4}).is_success


def test_each_request_logs_one_line_and_none_of_its_text(pipe, capsys):
    with team(pipe, log_level="info") as (alice, _), closing(Clients(alice.url, "private")) as stranger:
        asked = {
            "messages": [{"role": "user", "content": "private", "private": 1}],
            "max_tokens": 3,
            "ignore_eos": True,
        }
        responses = [alice.post(CHAT, **asked, stream=stream) for stream in (False, True)]
        responses += [alice.http.get(f"{CONTEXTS}/private?private"), alice.http.get("/private"), stranger.post(CHAT)]
        alice.health()
    out, err = capsys.readouterr()
    lines = {line["id"]: line for line in map(json.loads, out.splitlines())}
    whole, streamed, *rest = (lines.pop(response.headers["x-request-id"]) for response in responses)
    assert (lines, "private" in out + err, "secret" in out + err) == ({}, False, False)
    for line, response in zip((whole, streamed), responses, strict=False):
        assert (line["key"], line["route"], line["status"], line["new_tokens"]) == ("alice", CHAT, 200, 3)
        assert (line["request_bytes"], line["response_bytes"]) == (len(response.request.content), len(response.content))
        assert line["prompt_tokens"] == responses[0].json()["usage"]["prompt_tokens"]
        assert 0 < line["prompt_seconds"] < line["seconds"] and line["warnings"] == 1
    assert [(one["key"], one["route"], one["status"]) for one in rest] == [
        ("alice", f"{CONTEXTS}/{{name}}", 404),
        (None, None, 404),
        (None, CHAT, 401),
    ]
