"""A conversation reads only its new tokens, and leaves few contexts behind."""

import base64
import io

import pytest

import kvpress_like as kv

from ..model.templates import pipeline_for
from ..model.vision import picture, turn, vision_pipeline
from ..tiny import TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .serving import CHAT, COMPLETION, OLLAMA_CHAT, TOOL_TEMPLATE, Talk, chat, serving, wait_for
from .test_tools import HERMES, TOOLS, saying, with_tools

DOCUMENT = TEXT * 6


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_with_no_press_each_turn_is_a_hit_and_answers_as_if_all_were_read(family):
    layers = {"layer_types": ["conv", "full_attention", "conv"]} if family == "lfm2" else {}
    pipe = tiny_pipeline(tiny_model(family, **layers))
    with serving(pipe) as clients:
        talk = Talk(clients, DOCUMENT)
        for number in range(5):
            said = talk.ask(f"Question {number}?")
            assert said.text == pipe(talk.messages[:-1], **talk.as_options)["answer"]
            assert number < 1 or said.cached == pipe.compress(talk.messages[:-2]).n_tokens
            assert (said.cached > 850) == (number > 0)
        assert clients.health()["cached_contexts"] == 3


@pytest.mark.parametrize("fields", [{"ratio": 0.5}, {"press": "knorm", "budget": 200}, {"press": "kvzip"}])
def test_a_pressed_conversation_keeps_its_size(pipe, fields):
    with serving(pipe) as clients:
        talk = Talk(clients, DOCUMENT[:700], **fields)
        for number in range(7):
            said = talk.ask(f"Question {number}?")
            target = fields.get("budget", said.compression["context_tokens"] / 2)
            assert target - 1 <= said.compression["kept_entries"] / 6 <= target + 2
            assert number < 2 or said.cached == said.compression["context_tokens"]
        assert clients.health()["cached_contexts"] == 3


def test_edits_regenerations_and_new_conversations_are_hits(pipe):
    with serving(pipe) as clients:
        talk = Talk(clients, DOCUMENT, ratio=0.5)
        n_document = talk.ask("One?").compression["context_tokens"]
        assert clients.health()["cached_contexts"] == 1  # a lone question leaves no copy
        *_, last = (talk.ask(question) for question in ("Two?", "Three?", "Four?"))
        del talk.messages[-2:]
        assert talk.ask("Four?") == last
        del talk.messages[-2:]
        assert talk.ask("Five?").cached == last.cached
        del talk.messages[3:]
        assert talk.ask("Six?").cached == n_document
        assert Talk(clients, DOCUMENT, ratio=0.5).ask("Seven?").cached == n_document
        assert Talk(clients, DOCUMENT, ratio=0.25).ask("Seven?").cached == 0


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_document_in_the_first_user_turn(pipe, system):
    with serving(pipe) as clients:
        talk = Talk(clients, system, ratio=0.5)
        first = talk.ask(f"{DOCUMENT}\n\nWho?")
        assert (first.compression["context_tokens"] > 850) == (system is None)
        assert talk.ask("When?").cached > 850


def test_a_conversation_that_is_first_seen_late_leaves_its_document(pipe):
    with serving(pipe) as clients:
        talk = Talk(clients, DOCUMENT)
        talk.messages += [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
        assert talk.ask("Who?").cached == 0
        assert Talk(clients, DOCUMENT).ask("When?").cached == pipe.compress(talk.messages[:1]).n_tokens // 16 * 16


def test_a_press_that_cannot_grow_reads_again_and_leaves_no_dead_copies(pipe):
    press = kv.make_press("kvcompose", 0.5)
    with serving(pipe, press=press, press_name="kvcompose") as clients:
        talk = Talk(clients, TEXT)
        said = [talk.ask(f"Question {number}?") for number in range(4)]
        assert said[-1].text == pipe(talk.messages[:-1], press=press, **talk.as_options)["answer"]
        assert clients.health()["cached_contexts"] == 2


def test_a_growing_completion_reuses_its_start(served):
    def cached(text):
        return served.post(COMPLETION, prompt=text).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(f"Log.\n{TEXT}\n\nNext:") == 0
    assert cached(f"Log.\n{TEXT}\n\nNext: a\n\nNext:") > 150


def test_a_ceiling_holds_through_long_turns_and_answers(pipe):
    with serving(pipe, max_cache_bytes=150_000) as clients:
        talk = Talk(clients, "Be brief.")
        said = [talk.ask(f"{DOCUMENT}\n\nWho?"), talk.ask("And?", max_tokens=300), talk.ask("So?")]
        assert said[0].compression["context_tokens"] > 850
        assert [one.cached > 850 for one in said] == [False, True, True]
        assert said[2].cached == said[2].compression["context_tokens"]
        assert all(100_000 < one.compression["peak_cache_bytes"] <= 150_000 for one in said)
        assert Talk(clients, DOCUMENT, max_cache_bytes="60KB").ask("Who?").compression["peak_cache_bytes"] <= 60_000
        for fields in ({"max_cache_bytes": "1MB"}, {"ratio": 0.5}, {"press": "no_press"}, {"max_cache_bytes": 100}):
            response = clients.post(CHAT, **fields)
            assert (response.status_code, "max_cache_bytes" in response.text) == (400, True)


def test_with_rerotation_a_conversation_outlasts_the_positions():
    pipe = tiny_pipeline(tiny_model(max_position_embeddings=256, num_hidden_layers=1))
    settings = {"press": kv.KeyRerotationPress(kv.KnormPress()), "press_name": "moving", "max_cache_bytes": 30_000}
    with serving(pipe, **settings) as clients:
        talk = Talk(clients, TEXT)
        assert [talk.ask(TEXT[:40]) for _ in range(6)][-1].cached > 400


def test_a_turn_whose_reasoning_the_template_drops_is_a_hit():
    with serving(pipeline_for("always thinks")) as clients, saying(clients, "Hm.</think>Ada."):
        talk = Talk(clients, TEXT, think=True, ignore_eos=False)
        said = [talk.ask(question) for question in ("One?", "Two?", "Three?")][-1]
    assert (said.text, said.cached) == ("Ada.", said.compression["context_tokens"])


def test_a_loop_of_tool_calls_is_a_hit():
    with with_tools(TOOL_TEMPLATE) as clients, saying(clients, HERMES):
        messages = chat()
        for _ in range(3):
            response = clients.post(CHAT, messages=messages, tools=TOOLS).json()
            wait_for(clients.idle)
            assert "error" not in response
            [choice], cached = response["choices"], response["usage"]["prompt_tokens_details"]["cached_tokens"]
            messages += [choice["message"], {"role": "tool", "content": "Wet"}]
        assert cached == choice["compression"]["context_tokens"]


def test_a_context_too_large_to_keep_is_reported(pipe):
    with serving(pipe, cache_bytes=100_000) as clients:
        assert "warnings" not in clients.post(CHAT, messages=chat(document="Hi."), max_tokens=1).json()
        for route in (CHAT, OLLAMA_CHAT):
            [note] = clients.post(route, messages=chat(document=route + TEXT), max_tokens=1).json()["warnings"]
            assert "too large to keep" in note


def test_inline_images_are_the_pipelines_and_each_is_its_own_context():
    def encoded(seed):
        picture(seed).save(file := io.BytesIO(), "PNG")
        return base64.b64encode(file.getvalue()).decode()

    pipe = vision_pipeline("qwen2_5_vl")
    with serving(pipe) as clients:
        assert "vision" in clients.ollama.show("tiny").capabilities
        for seed, hit in ((0, False), (1, False), (0, True)):
            talk = Talk(clients, None)
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(seed)}"}}
            said = talk.ask([image, {"type": "text", "text": "What?"}])
            assert (said.text, said.cached > 0) == (
                pipe([turn(picture(seed), "What?")], **talk.as_options)["answer"],
                hit,
            )
        second = talk.ask("Why?")
        history = [turn(picture(0), "What?"), *talk.messages[1:-1]]
        assert (second.text, second.cached > said.cached) == (pipe(history, **talk.as_options)["answer"], True)
        assert clients.ollama.generate("tiny", "What?", images=[encoded(0)], options=talk.fields).response == said.text
        text = {"type": "text", "text": "What?"}
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(0)}}
        asked = talk.fields | {"messages": [{"role": "user", "content": [block, text]}]}
        assert clients.http.post("/v1/messages", json=asked).json()["content"][0]["text"] == said.text
        parts = [{"type": "input_image", "image_url": image["image_url"]["url"]}, text | {"type": "input_text"}]
        asked = {"input": [{"role": "user", "content": parts}], "extra_body": talk.fields}
        response = clients.openai.responses.create(**asked)
        again = clients.openai.responses.create(input="Why?", previous_response_id=response.id, extra_body=talk.fields)
        assert (response.output_text, again.output_text) == (said.text, second.text)
        for bad in ("aGk=", __file__, f"{clients.url}/health"):
            response = clients.post(OLLAMA_CHAT, messages=[{"role": "user", "content": "What?", "images": [bad]}])
            assert response.status_code == 400


SIZES = {"no press": {}, "ratio": {"ratio": 0.5}, "ceiling": {"max_cache_bytes": 20_000}}
CHATS = {
    "system": (TEXT * 2, None, ["Who?", TEXT * 2, "When?", "Why?"]),
    "none": (None, None, ["Who?", TEXT[:90], "When?", TEXT[90:], "Why?"]),
    "document": (None, None, [f"{TEXT * 3}\n\nWho?", "When?", "Why?"]),
    "tools": ("Be brief.", TOOLS, ["When?", None, "Why?"]),
    "merging": (TEXT * 2, None, ["here?", "how?", "Why?", "how far?", "here?"]),
    "merging document": (None, None, [f"here: {TEXT * 3}\n\nWho?", "how?", "here?"]),
}


@pytest.fixture(scope="module")
def both():
    tokenizer = tiny_tokenizer()
    # This `t` and the `h` of a message are one token.
    tokenizer.chat_template = TOOL_TEMPLATE.replace("{{ m.content }}", "{{ 't' * (m.role == 'user') }}{{ m.content }}")
    pipe = tiny_pipeline(tiny_model(num_hidden_layers=1), tokenizer)
    with serving(pipe) as clients:
        yield pipe, clients


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CHATS)
def test_the_same_chat_gives_the_same_tokens_in_the_library_and_the_server(both, name, size):
    (pipe, clients), (system, tools, questions) = both, CHATS[name]
    messages = [{"role": "system", "content": system}] if system else []
    options = SIZES[size] | {"tools": tools, "seed": 0}
    own = pipe.chat([*messages] or None, **options)
    for number, question in enumerate(questions):
        question = question[:90] if number and question and size == "ratio" else question  # a fit magnifies rounding
        messages.append({"role": "user", "content": question} if question else {"role": "tool", "content": "Noon"})
        calls = {"tool_choice": {"type": "function", "function": {"name": "time"}}, "max_new_tokens": 80}
        turn = calls if tools and not number else {"max_new_tokens": 24, "ignore_eos": True}
        expected = own.ask(messages[-1:], **turn)
        fields = options | turn | {"messages": messages, "logprobs": True, "cache_salt": name}
        response = clients.post(CHAT, **fields).json()
        [choice], usage = response["choices"], response["usage"]
        wait_for(clients.idle)
        if name.startswith("merging"):
            whole = pipe.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert clients.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == whole
            assert usage["prompt_tokens"] == len(whole)
            assert number < 2 or usage["prompt_tokens_details"]["cached_tokens"] > len(whole) - 30
        messages.append(choice["message"])
        tokens, spelled = choice["logprobs"]["content"], pipe.engine.grammars.vocabulary.decode_bytes
        assert [bytes(one["bytes"]) for one in tokens] == [spelled([i]) for i in expected["details"]["token_ids"]]
        assert [one["logprob"] for one in tokens] == pytest.approx(expected["details"]["logprobs"], abs=1e-3)
        assert choice["compression"].items() >= expected["compression"].items()
    compression = own.context.compression
    assert (compression["kept_entries"] < compression["total_entries"]) == (size != "no press")


@pytest.mark.parametrize("fields", [{}, {"max_cache_bytes": "1MB"}, {"ratio": 0.5}])
def test_a_prefix_that_ends_inside_a_message_is_reused_if_nothing_was_evicted(both, fields):
    pipe, clients = both
    fields = fields | {"cache_salt": "clock"}
    Talk(clients, f"{TEXT} It is 9:00.", **fields).ask("Who?")
    said = (talk := Talk(clients, f"{TEXT} It is 9:01.", **fields)).ask("Who?")
    assert (said.cached > 150) == ("ratio" not in fields)
    assert "ratio" in fields or said.text == pipe(talk.messages[:-1], **talk.as_options)["answer"]
    assert Talk(clients, f"{TEXT} It is 9:02.", **fields | {"cache_salt": "other"}).ask("Who?").cached == 0


def test_so_is_one_that_ends_inside_the_question(both):
    pipe, clients = both
    Talk(clients, "Be brief.").ask(f"{DOCUMENT} Who?")
    said = (talk := Talk(clients, "Be brief.")).ask(f"{DOCUMENT} When?")
    assert (said.cached, said.text) == (848, pipe(talk.messages[:-1], **talk.as_options)["answer"])


@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("llama", {"press": "knorm"}), ("lfm2", {})])
def test_a_round_of_tools_that_the_template_rewrites_leaves_the_turns_before_it(family, fields):
    last = (
        "{% set s = namespace(at=0) %}{% for m in messages %}{% set s.at = loop.index if m.role == 'user' else s.at %}"
    )
    tokenizer, layers = tiny_tokenizer(), {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    marked = TOOL_TEMPLATE.replace("{{ m.content }}", "{{ '!' if loop.index > s.at }}{{ m.content }}")
    tokenizer.chat_template = last + "{% endfor %}" + marked
    with serving(tiny_pipeline(tiny_model(family, num_hidden_layers=2, **layers), tokenizer)) as clients:
        talk = Talk(clients, "Be brief.", **fields)
        talk.ask(TEXT)
        n_before = talk.ask("Rain?").compression["context_tokens"]
        for _ in range(3):
            talk.messages[-1] = {"role": "assistant", "tool_calls": [{"function": {"name": "time"}}]}
            talk.messages += [{"role": "tool", "content": "Noon"}]
            talk.messages += [clients.post(CHAT, messages=talk.messages, **talk.fields).json()["choices"][0]["message"]]
            wait_for(clients.idle)
        assert talk.ask("Thanks.").cached >= n_before > 190
