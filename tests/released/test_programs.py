"""A program that was written against a release keeps working."""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import kvpress_like as kv

from ..tiny import QUESTIONS, TEXT
from .answers import from_text
from .api import REQUIRED, arguments, breaks, broken_arguments, spelled
from .commands import describe_commands
from .snapshots import losses, read


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*/api.json")), ids=lambda file: file.parent.name)
def test_the_documented_names_and_arguments_are_still_there(file):
    assert [one for path, old in read(file).items() for one in breaks(path, old)] == []


def test_a_star_import_gives_the_same_names(release):
    lists = read(release / "lists.json")
    assert lists["task"] == kv.TASK
    for module, names in lists["__all__"].items():
        assert set(names) <= set(importlib.import_module(module).__all__)


def test_a_name_gives_the_same_press(release):
    old = read(release / "presses.json")
    assert losses(old, {name: spelled(kv.make_press(name)) for name in old}, tolerance=0) == []


def test_the_pipeline_takes_every_option(release, pipe):
    """None stands for an option's default, and an unknown option is refused whatever its value."""
    lists, short = read(release / "lists.json"), {"question": "Who?", "max_new_tokens": 1}
    options = dict.fromkeys(lists["call_options"]) | short
    expected = pipe(TEXT, **short)
    assert losses(expected, pipe(TEXT, **options)) == []
    assert pipe.compress(TEXT, **dict.fromkeys(lists["compress_options"])).compression == expected["compression"]
    del options["batch_size"]
    stream = pipe.stream(TEXT, **options)
    assert "".join(stream) == stream.result["answer"] == expected["answer"]
    with pytest.raises(TypeError, match="no_such_option"):
        pipe(TEXT, no_such_option=None)


def test_calls_give_the_same_results(release, pipe):
    for name, old in read(release / "calls.json").items():
        assert losses(old["expected"], from_text(pipe, old["text"], old["call"]), where=name) == []


def test_an_answer_has_50_tokens_by_default(pipe):
    """A recorded answer may end before that."""
    assert len(pipe(TEXT, QUESTIONS[0], ignore_eos=True)["details"]["token_ids"]) == 50


def test_the_examples_of_writing_a_press_run(release, pipe):
    page = (release / "writing-a-press.txt").read_text(encoding="utf-8").partition("## Codecs")[0]
    examples, results = re.findall(r"```python\n(.*?)```", page, re.DOTALL), []

    def noting(*args, press, **options):
        results.append((press, pipe(*args, press=press, **options)))

    scope = {"__name__": __name__, "pipe": noting, "text": TEXT, "question": QUESTIONS[0]}
    for example in examples:
        exec(example, scope)
    assert len(results) == page.count("\npipe(") > 0
    for press, result in results:
        assert result["details"]["token_ids"]
        pressed = result["compression"]["kept_entries"] < result["compression"]["total_entries"]
        assert pressed == (press.needs != kv.Needs.STEPS)


def test_what_the_docs_reach_through_other_objects_is_there(pipe):
    """The classes of these objects are not exported, so no snapshot has them."""
    seen, replayed = [], []

    @dataclass
    class LookingPress(kv.BasePress):
        own_needs = kv.Needs.LAYERS | kv.Needs.QUERIES | kv.Needs.CONTEXT

        def press_layer(self, layer):
            tokens, site = layer.tokens[-4:], layer.site
            assert (tokens.queries.shape[2], len(tokens.hidden), len(tokens.positions)) == (4, 4, 4)
            seen.append(layer.memo.get(key="layer", compute=lambda: (site.index, site.module.layer_idx)))
            return layer

        def press_context(self, prefill):
            prefill.replay([5, 6], observe=lambda one: replayed.append(one.tokens.queries.shape[2]))
            return prefill

    [(context, timing)] = pipe.compress_many(TEXT, [kv.Variant(LookingPress())])
    assert seen == [(index, index) for index in context.layers]
    assert replayed == [2] * len(seen)
    assert {type(timing.prefill), type(timing.scoring), type(timing.selection)} == {float}


def test_commands_and_flags_are_still_there(release):
    old, new = read(release / "commands.json"), describe_commands()
    assert losses(old, new, tolerance=0) == []
    added = [(command, flag) for command in old for flag in new[command] if flag not in old[command]]
    assert [(command, flag) for command, flag in added if "default" not in new[command][flag]] == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1, *, c=3: None, ["the default of c was 2 and is 3"]),
        (lambda a, b, *, c=2: None, [f"the default of b was 1 and is {REQUIRED!r}"]),
        (lambda a, b=1, *, c=2, new: None, ["new is new and required"]),
    ],
)
def test_only_a_change_that_breaks_a_call_counts(function, expected):
    assert list(broken_arguments(arguments(lambda a, b=1, *, c=2: None), arguments(function))) == expected
