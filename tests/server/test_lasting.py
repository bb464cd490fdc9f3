"""Contexts on disk, and contexts with names."""

import threading

import pytest

import kvpress_like as kv
from kvpress_like.server.storage.store import Key

from ..tiny import TEXT, tiny_model, tiny_pipeline
from .serving import CHAT, COMPLETION, OLLAMA_GENERATE, QUESTION, Talk, chat, serving, wait_for

CONTEXTS = "/v1/contexts"
OTHER = "The lighthouse has 112 steps, and its lamp turns twice a minute."


def files(folder):
    return sorted(folder.rglob("*.safetensors"))


def disk_bytes(folder):
    return sum(file.stat().st_size for file in [*files(folder), *folder.rglob("*.segment")])


def settle(clients):
    wait_for(clients.idle)
    clients.server.store.flush()


def test_another_server_goes_on_with_a_conversation(pipe, tmp_path):
    with serving(pipe, context_dir=tmp_path) as first, serving(pipe, context_dir=tmp_path, cache_bytes=0) as second:
        talk = Talk(first, TEXT * 3, ratio=0.5)
        *_, last = (talk.ask(f"Question {number}?") for number in range(4))
        settle(first)
        assert [file.stem.rpartition("-")[2] for file in files(tmp_path)].count("turn") == 2
        talk.clients = second
        del talk.messages[-2:]
        assert talk.ask("Question 3?") == last
        following = talk.ask("And?")
        assert following.cached == following.compression["context_tokens"] > last.cached
        settle(second)
        assert second.health()["disk_bytes"] == disk_bytes(tmp_path)


@pytest.mark.parametrize(("cache_bytes", "written"), [(2**30, 12), (0, 8)])
def test_a_burst_waits_for_a_slow_disk_where_memory_allows(pipe, tmp_path, cache_bytes, written):
    with serving(pipe, context_dir=tmp_path, cache_bytes=cache_bytes) as clients:
        store, stalled = clients.server.store, threading.Event()
        store._disk.submit(stalled.wait)
        keys = [Key("0" * 16, number, "0" * 32, "document") for number in range(1, 13)]
        for key in keys:
            store.put(key, pipe.compress(f"{key.n_tokens} {TEXT}"), None)
        stalled.set()
        store.flush()
        assert len(files(tmp_path)) == written


def test_only_the_same_model_and_press_find_a_context(pipe, tmp_path):
    def cached(pipe, n_sink):
        press = kv.StreamingLLMPress(0.5, n_sink=n_sink)
        with serving(pipe, context_dir=tmp_path, press=press, press_name="streaming_llm") as clients:
            return Talk(clients, TEXT * 3).ask("Who?").cached > 0

    other = tiny_pipeline(tiny_model(seed=1))
    assert [cached(pipe, 4), cached(pipe, 4), cached(pipe, 5), cached(other, 4)] == [False, True, False, False]
    (tuned := tiny_model()).model.layers[1].mlp.down_proj.weight.data[40, 7] += 1
    assert not cached(tiny_pipeline(tuned), 4)


def test_a_damaged_file_is_read_again(pipe, tmp_path):
    with serving(pipe, context_dir=tmp_path, cache_bytes=0) as clients:
        first = Talk(clients, TEXT * 3).ask("Who?")
        settle(clients)
        for file in files(tmp_path):
            file.write_bytes(file.read_bytes()[:-9])
        assert Talk(clients, TEXT * 3).ask("Who?") == first
        settle(clients)
        assert Talk(clients, TEXT * 3).ask("Who?").cached > 0


def test_the_folder_keeps_to_its_limit_and_spares_named_contexts(pipe, tmp_path):
    pipe.compress(TEXT * 3).save(mine := tmp_path / "mine.safetensors")
    (tmp_path / "notes.txt").write_text("Mine too.")
    limit = int(3.7 * mine.stat().st_size)
    with serving(pipe, context_dir=tmp_path, context_dir_bytes=limit, cache_bytes=0) as clients:
        hits = []
        for mark in "abacab":
            hits.append(Talk(clients, mark + TEXT * 3).ask("Who?").cached > 0)
            settle(clients)
            assert disk_bytes(tmp_path) <= limit
        assert hits == [False, False, True, False, True, False]
        assert "too large to keep" in clients.post(CHAT, messages=chat(document=TEXT * 10), max_tokens=1).text
        assert clients.http.post(CONTEXTS, json={"name": "big", "text": TEXT * 10}).status_code == 413
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.safetensors", "notes.txt", "prefixes"]


@pytest.fixture(params=["memory", "disk"])
def keeping(request, pipe, tmp_path):
    with serving(pipe, **({"context_dir": tmp_path} if request.param == "disk" else {})) as clients:
        yield clients


def test_named_contexts_are_made_asked_listed_and_deleted(keeping, pipe):
    press = kv.KnormPress(0.5)
    ferry, tower = pipe.compress(TEXT, press=press), pipe.compress(OTHER, press=press)
    for name, text in (("ferry", TEXT), ("tower", OTHER)):
        made = keeping.http.post(CONTEXTS, json={"name": name, "text": text, "press": "knorm"}).json()
    assert (made["id"], made["compression"]) == ("tower", tower.compression)
    listed = [(one["id"], one["context_tokens"]) for one in keeping.http.get(CONTEXTS).json()["data"]]
    assert listed == [("ferry", ferry.n_tokens), ("tower", tower.n_tokens)]
    for names, context in (("ferry", ferry), (["ferry", "tower"], pipe.join([ferry, tower]))):
        talk = Talk(keeping, None, context=names)
        said = talk.ask(QUESTION)
        assert (said.text, said.cached) == (pipe(context, QUESTION, **talk.as_options)["answer"], context.n_tokens)
        assert talk.ask("And?").cached >= said.cached
        assert talk.ask("So?").cached > said.cached + 50
    assert keeping.http.post(CONTEXTS, json={"name": "ferry", "text": OTHER}).status_code == 409
    assert keeping.http.delete(f"{CONTEXTS}/ferry").json()["deleted"]
    assert keeping.post(CHAT, context="ferry").status_code == keeping.http.get(f"{CONTEXTS}/ferry").status_code == 404
    keeping.http.post(CONTEXTS, json={"name": "ferry", "messages": chat(document=OTHER)[:1]})
    talk = Talk(keeping, None, context="ferry")
    assert talk.ask(QUESTION).text == pipe(chat(document=OTHER), **talk.as_options)["answer"]


def test_a_file_that_compress_wrote_is_served_on_every_route(pipe, tmp_path):
    context = pipe.compress(TEXT, press=kv.KVzipPress(0.5))
    context.save(tmp_path / "Ferry é.safetensors")
    tiny_pipeline(tiny_model(seed=1)).compress(TEXT).save(tmp_path / "foreign.safetensors")
    with serving(pipe, context_dir=tmp_path, press=kv.KnormPress(0.9), press_name="knorm") as clients:
        talk = Talk(clients, "Be brief.", context="Ferry é")
        expected = pipe(context, f"Be brief.\n\n{QUESTION}", **talk.as_options)["answer"]
        assert talk.ask(QUESTION).text == expected
        assert clients.post(OLLAMA_GENERATE, system="Be brief.", **talk.fields).json()["response"] == expected
        ids = pipe.tokenizer.encode(" It is late.")
        [scored] = pipe.engine.logprobs([(context, ids[:1], ids[1:])])
        [choice] = clients.post(COMPLETION, context="Ferry é", prompt=ids, echo=True, logprobs=0).json()["choices"]
        found = choice["logprobs"]["token_logprobs"][1 : len(ids)]
        assert found == pytest.approx(scored[range(len(found)), ids[1:]].tolist(), abs=1e-4)
        kept = Talk(clients, None, context="Ferry é", budget=20).ask("Who?").compression["kept_entries"]
        assert 114 <= kept <= 120  # each head leaves room for a pinned token, which the file's press may have evicted
        refusal = clients.post(CHAT, context="foreign")
        assert (refusal.status_code, "another model" in refusal.text, str(tmp_path) in refusal.text) == (
            400,
            True,
            False,
        )


def test_a_name_is_never_a_path(pipe, tmp_path):
    folder = tmp_path / "contexts"
    pipe.compress(TEXT).save(outside := tmp_path / "outside.safetensors")
    with serving(pipe, context_dir=folder) as clients:
        pipe.model.save_pretrained(folder)
        for name in ("../outside", str(outside.with_suffix("")), "..\\outside", "a\0b", "", "model", "prefixes/lock"):
            assert clients.post(CHAT, context=name).status_code == 404
            assert clients.http.post(CONTEXTS, json={"name": name, "text": "Hi"}).status_code in (400, 409)
        for name in ("..%2Foutside", "model"):
            assert clients.http.delete(f"{CONTEXTS}/{name}").status_code == 404
        assert clients.http.get(CONTEXTS).json()["data"] == []
    assert files(tmp_path) == [folder / "model.safetensors", outside]


def test_named_contexts_in_memory_count_against_its_limit(pipe):
    with serving(pipe, cache_bytes=300_000) as clients:
        statuses = [clients.http.post(CONTEXTS, json={"name": name, "text": TEXT}).status_code for name in "abc"]
        clients.http.delete(f"{CONTEXTS}/a")
        statuses.append(clients.http.post(CONTEXTS, json={"name": "c", "text": TEXT}).status_code)
        assert statuses == [200, 200, 413, 200]
        assert "too large to keep" in clients.post(CHAT, max_tokens=1).text
        assert Talk(clients, None, context="b").ask("Who?").cached > 0


def test_bits_are_a_setting_and_a_field_and_contexts_of_other_widths_are_not_mixed(pipe, tmp_path):
    with serving(pipe, context_dir=tmp_path, cache_bytes=0, bits=(8, 8)) as clients:
        for fields, bits in (({}, [8, 8]), ({"bits": [6, 4]}, [6, 4]), ({"bits": "3", "ratio": 0.5}, [3, 3])):
            talk = Talk(clients, TEXT * 3, **fields)
            first = talk.ask("Who?")
            settle(clients)
            second = talk.ask("And?")
            assert (first.cached, second.cached > 0, second.compression["bits"]) == (0, True, bits)
        for bad in (9, True, [4, 4, 4], "x"):
            response = clients.post(CHAT, messages=chat(), bits=bad)
            assert (response.status_code, response.json()["error"]["param"]) == (400, "bits")
