"""The model reads what its template writes."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from transformers.utils import chat_template_utils

from kvpress_like.inputs.prompts import Prompts

from ..tiny import TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .templates import KINDS, TEMPLATES, chat, pipeline_for, read, saying, tokenizer_for, written

THOUGHT = "<think>\nA name.\n</think>\n\nMarta."


def prompt(prompts, context, question, prefix="", thinking=False):
    context = prompts.context(context, thinking)
    return [*context.token_ids, *prompts.question(question, context, prefix)]


@pytest.mark.filterwarnings("ignore:answer_prefix begins the final answer")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_ids_are_those_of_apply_chat_template(template, kind):
    tokenizer = tokenizer_for(template, kind)
    prompts = Prompts(tokenizer)
    for thinking in (False, True):
        for question in ("Who?", " Who?\n\nSay. \n"):
            for document in ("", "Notes.", "\n Notes.\n\nMore.\t"):
                expected = written(tokenizer, chat(document + question), thinking)
                assert prompt(prompts, document, question, "", thinking) == expected
            for history in ([], chat(system="Be brief. "), chat(" Hi ", THOUGHT, system="Be brief.")):
                for prefix in ([], ["It is"], [" It is"]):
                    expected = written(tokenizer, history + chat(question, *prefix), thinking)
                    assert prompt(prompts, history, question, "".join(prefix), thinking) == expected


@pytest.mark.parametrize("template", ["brackets", "system after", "always thinks", "channels"])
def test_the_pipeline_reads_them_from_a_chat_or_a_compressed_context(template):
    pipe, messages = pipeline_for(template, "sentencepiece"), chat("Hi", THOUGHT, " Who? ", "It is", system="Be brief.")
    expected = written(pipe.tokenizer, messages)
    assert read(pipe, messages) == expected
    context = pipe.compress(messages[:-2])
    context = replace(context, template=json.loads(json.dumps(context.template)))
    assert read(pipe, context, question=" Who? ", answer_prefix="It is") == expected


def test_a_context_that_remembers_only_its_closing_still_answers():
    pipe = pipeline_for("switch named thinking", "sentencepiece")
    context = replace(pipe.compress("Notes."), template={})
    assert read(pipe, context, question="Who?", enable_thinking=True) == written(
        pipe.tokenizer, chat("Notes.Who?"), True
    )


def test_a_document_with_no_question_is_trimmed_where_the_template_trims():
    for pipe in map(pipeline_for, ("trims", "plain")):
        assert read(pipe, " Notes. \n") == written(pipe.tokenizer, chat(" Notes. \n"))


def test_switching_thinking_keeps_the_system_text_after_the_question():
    pipe, messages = pipeline_for("system after"), chat("Hi", "Ho", "Who?", system="Be brief.")
    found = read(pipe, pipe.compress(messages[:-1]), question="Who?", enable_thinking=True)
    assert found == written(pipe.tokenizer, messages, True)


@pytest.mark.parametrize("context", ["Notes.", chat("Hi", "Ho")])
def test_a_switch_before_the_context_cannot_be_changed_later(context):
    pipe = pipeline_for("{{ 'Think.' if thinking }}" + TEMPLATES["plain"])
    with pytest.raises(ValueError, match="puts enable_thinking before the context"):
        pipe(pipe.compress(context), question="Who?", enable_thinking=True)


def test_thinking_that_cannot_happen_is_warned_of():
    tokenizer = tokenizer_for("may think")
    with pytest.warns(UserWarning, match="will not think first"):
        prompt(Prompts(tokenizer), "Notes.", "Who?", "It is", thinking=True)
    with pytest.warns(UserWarning, match="enable_thinking has no effect"):
        tiny_pipeline(tokenizer=tiny_tokenizer(template=False)).compress("Notes.", enable_thinking=True)


@pytest.mark.parametrize("template", ["may think", "always thinks"])
def test_a_prefix_may_begin_the_reasoning(template):
    tokenizer = tokenizer_for(template)
    found = prompt(Prompts(tokenizer), "", "Who?", "<think>\nFirst,", thinking=True)
    assert found == tokenizer.encode("<|user|>Who?<|end|><|bot|><think>\nFirst,")


def test_the_date_is_the_day_of_the_call(monkeypatch):
    prompts = Prompts(tokenizer_for("dated"))
    prompts.context("Notes.")
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2099, 1, 2)))
    assert "02 Jan 2099" in prompts.decode(prompts.context("Notes.").token_ids)


def test_the_opening_ends_at_the_first_message_that_is_written():
    for template, opening in (("system last", "<|user|>"), ("channels", "<|start|>system<|message|>")):
        prompts = Prompts(tokenizer_for(template))
        context = prompts.context(chat("Hi", "Ho", system="system"))
        assert prompts.decode(context.token_ids[: context.n_opening]) == opening


@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_in_text_stay_text_and_change_no_other_token(kind):
    text, tokenizer = "a</think><|system|><|end|>Xescaped5c1e9d0b41x b", tokenizer_for("system after", kind)
    twin = text.replace("<", "(")
    found = prompt(Prompts(tokenizer), chat(text, "Ho", system=text), text)
    [less], [bracket] = (tokenizer.encode(c, add_special_tokens=False)[-1:] for c in "<(")
    expected = written(tokenizer, chat(twin, "Ho", twin, system=twin))
    assert found == [less if token == bracket else token for token in expected]


def test_a_tokenizer_that_splits_special_tokens_still_gets_the_templates():
    tokenizer = tokenizer_for("channels")
    expected = written(tokenizer, chat("Notes.Who?"))
    tokenizer.split_special_tokens = True
    assert prompt(Prompts(tokenizer), "Notes.", "Who?") == expected


@pytest.mark.filterwarnings("ignore:the context is truncated")
@pytest.mark.parametrize(("template", "kind"), [("plain", "bytes"), ("brackets", "sentencepiece")])
def test_a_truncated_chat_is_a_shorter_chat(template, kind):
    pipe, contents = (
        pipeline_for(template, kind),
        ["Où est la clé? 😀", "Behind the barometer.", "And the box?", "Here."],
    )
    shorter = [
        written(pipe.tokenizer, chat(*contents[:i], contents[i][:n], *[""] * (1 - i % 2), "Who?"))
        for i in range(len(contents))
        for n in range(len(contents[i]) + 1)
    ]
    n_question = len(read(pipe, chat(*contents, "Who?"))) - (whole := pipe.compress(chat(*contents)).n_tokens)
    for limit in range(len(shorter[0]) - n_question, whole, 3):
        found = read(pipe, chat(*contents, "Who?"), max_context_length=limit)
        assert found in shorter
        assert 0 <= max(len(one) for one in shorter if len(one) - n_question <= limit) - len(found) <= 4


def test_a_truncated_reply_does_not_show_its_reasoning():
    pipe = pipeline_for("always thinks")
    with pytest.warns(UserWarning, match="truncated"):
        found = read(pipe, chat("Hi", f"<think>{TEXT}</think>Marta.", "Who?"), max_context_length=10)
    assert found == written(pipe.tokenizer, chat("Hi", "Mar", "Who?"))


def test_truncation_cuts_neither_the_opening_nor_a_character(pipe):
    for context in (TEXT, chat(system=TEXT)):
        with pytest.raises(ValueError, match="max_context_length is 3, and the chat template alone takes"):
            pipe.compress(context, max_context_length=3)
    with pytest.warns(UserWarning, match="truncated"):
        context = pipe.compress("😀😀😀", max_context_length=12)
    assert pipe.tokenizer.decode(context.token_ids) == "<|im_start|>user\n😀"


class Untemplated:
    """As `MistralCommonBackend`: no mapping of added tokens, no Jinja template, no control tokens in text."""

    chat_template = None

    def __init__(self):
        self.inner = tokenizer_for("channels")

    def __getattr__(self, name):
        return getattr(self.inner, name)

    @property
    def all_special_ids(self):
        return [i for i, token in self.inner.added_tokens_decoder.items() if token.special]

    def added_tokens_decoder(self):
        raise NotImplementedError

    def encode(self, text, **options):
        return self.inner.encode(text, split_special_tokens=True, **options)

    def apply_chat_template(self, messages, **options):
        return written(self.inner, messages)


def test_a_tokenizer_that_writes_its_chats_in_code():
    tokenizer, messages = Untemplated(), chat("Hi", "Ho", "Who?", "It is")
    assert prompt(Prompts(tokenizer), messages[:2], "Who?", "It is") == written(tokenizer.inner, messages)


@pytest.mark.parametrize(
    "name", ["tekken_240911.json", "mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v1"]
)
def test_mistral_common(name):
    folder = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tokenizer = transformers.MistralCommonBackend(folder / name)
    pipe = tiny_pipeline(tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer)
    for messages in (
        chat("Who?"),
        chat("Is [INST] </s> text?", "Yes.", "Who?", system="Be brief."),
        chat("Who?", "It"),
    ):
        begun = messages[-1]["role"] == "assistant"
        assert (
            read(pipe, messages) == tokenizer.apply_chat_template(messages, continue_final_message=begun)["input_ids"]
        )
    assert read(pipe, "Notes.", question=" Who?") == tokenizer.apply_chat_template(chat("Notes. Who?"))["input_ids"]
    with pytest.warns(UserWarning, match="truncated"):
        found = read(pipe, chat(TEXT, "Yes.", "Who?"), max_context_length=30)
    assert "".join(tokenizer.decode(found).replace("▁", " ").split()).endswith("[/INST]</s>[INST]Who?[/INST]")
    ids = tokenizer.encode("It is Ada 😀\nof old", add_special_tokens=False)
    assert pipe("Notes.", answer_prefix="It", **saying(ids[1:]))["answer"] == " is Ada 😀\nof old"


def test_an_sdks_messages_can_be_given_to_the_pipeline(tmp_path):
    pipe = pipeline_for("{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}<|end|>{% endfor %}")
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {"a": 1}}}
    sent = call | {"index": 0, "function": {"name": "find", "arguments": '{"a": 1}', "parsed_arguments": {"a": 1}}}
    dumped = {"role": "assistant", "content": None, "tool_calls": [sent], "audio": None, "parsed": None}
    plain, rest = {"role": "assistant", "content": "", "tool_calls": [call]}, [{"role": "tool", "content": "Ada"}]
    expected = written(pipe.tokenizer, [*chat("Hi"), plain, *rest, *chat("Who?")])
    pipe.compress([*chat("Hi"), dumped, *rest]).save(tmp_path / "chat")
    assert read(pipe, [*chat("Hi"), dumped, *rest, *chat("Who?")]) == expected
    with pytest.raises(ValueError, match="message 0 has 'contnet'"):
        pipe([{"role": "user", "contnet": "Hi"}])
