"""`serve --replicas`, on a local Ray cluster whose processes are really killed."""

import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import openai
import psutil
import pytest

from kvpress_like.cli.serve import serve
from kvpress_like.server.hosting import Port
from kvpress_like.server.replicas import session_of

from ..tiny import TEXT, tiny_tokenizer
from .serving import CHAT, NAME, Clients, chat, wait_for

LETTERS = {"max_tokens": 4, "ignore_eos": True, "logit_bias": {str(i): 50 for i in tiny_tokenizer().encode("xyz")}}


def test_a_conversation_keeps_its_session_in_each_protocol():
    def session(key="a", **body):
        return session_of(key, json.dumps(body).encode())

    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}]}
    later = [{"role": "assistant", "content": "Ho"}, {"role": "user", "content": "So?"}]
    first = session(input="Hi")
    assert session(messages=[marked]) == session(messages=[{"role": "user", "content": "Hi"}, *later]) == first
    assert session(input="So?", previous_response_id=f"resp_{first}{'0' * 32}") == first
    assert len({first, session("b", input="Hi"), session(input="Ho"), session(prompt="Ha"), session(messages=[1])}) == 5


def children():
    return {one for one in psutil.Process().children(recursive=True) if one.status() != "zombie"}


@pytest.fixture
def clients(model_folder, tmp_path, monkeypatch):
    """The command runs on a thread, which spares one import of PyTorch. `processes` gives those that it has started."""
    ports, earlier = [], children()
    monkeypatch.setattr(Port, "handle_signals", lambda port: ports.append(port))
    flags = {"served_model_name": [NAME], "port": 0, "device": "cpu", "api_key": ["k"], "context_dir": tmp_path}
    with ThreadPoolExecutor(10) as pool:
        command = pool.submit(serve, model_folder, replicas=2, **flags)
        wait_for(lambda: ports or command.done())
        assert ports, command.exception()
        with closing(Clients(ports[0].url, "k")) as clients:
            clients.pool, clients.processes = pool, lambda: children() - earlier
            yield clients
        left = clients.processes()
        ports[0].drain()
        command.result()
    wait_for(lambda: not any(one.is_running() and one.status() != "zombie" for one in left))


def test_a_killed_replica_fails_only_its_requests_and_nothing_leaves_loopback(clients):
    def turn(messages):
        messages.append({"role": "user", "content": f"Turn {len(messages)}?"})
        response = clients.post(CHAT, messages=messages, **LETTERS).json()
        messages.append(response["choices"][0]["message"])
        return response["usage"]["prompt_tokens_details"]["cached_tokens"] / response["usage"]["prompt_tokens"]

    pool, chats = clients.pool, [chat(document=f"{i} {TEXT * 2}")[:1] for i in range(8)]
    assert (max(pool.map(turn, chats)), min(pool.map(turn, chats)) > 0.85) == (0, True)
    stored = clients.openai.responses.create(model=NAME, input=TEXT, max_output_tokens=1)
    assert clients.http.get("/metrics").text.count("kvpress_waiting{replica=") == clients.health()["replicas"] == 2
    commands = {one: " ".join(one.cmdline()) for one in clients.processes()}
    addresses = {end.ip for one in commands for c in one.net_connections() for end in (c.laddr, c.raddr) if end}
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), addresses
    assert not any("dashboard/dashboard.py" in command for command in commands.values())

    wait_for(lambda: not clients.health()["running_bytes"])  # all has reached the disk
    create = partial(clients.openai.chat.completions.create, model=NAME, messages=chat(), max_tokens=1800, n=4)
    whole = pool.submit(create, extra_body={"ignore_eos": True})
    stream = create(extra_body={"ignore_eos": True}, stream=True)
    wait_for(lambda: clients.health()["running"] == 8)
    before = {one: one.cpu_times().user for one, command in commands.items() if "ServeReplica" in command}
    wait_for(lambda: any(one.cpu_times().user > seconds + 0.3 for one, seconds in before.items()))
    max(before, key=lambda one: one.cpu_times().user - before[one]).kill()
    assert whole.exception().status_code == 503
    with pytest.raises(openai.APIError, match="send it again"):
        list(stream)
    assert min(pool.map(turn, chats)) > 0.85
    assert clients.openai.responses.create(input="?", previous_response_id=stored.id, max_output_tokens=1).id
    with create(extra_body={"ignore_eos": True}, stream=True):
        assert clients.health()["running"]
    wait_for(clients.idle)
