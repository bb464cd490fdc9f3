import pytest
import torch

from kvpress_like.engine.params import SamplingParams

from .scripted import END, EOS, FILLER, OP, P_SMILE_1, SMILE_1, SMILE_2, ST, STOP, TAG, XSTOPY, A, B, Case, answer, run


def outcome(row):
    return row.answer.text, row.finish_reason, row.stop


def test_fault_first_token_is_checked():
    row = answer([EOS, A])
    assert outcome(row) == ("", "eos", EOS)
    assert (row.token_ids, row.model_calls) == ([EOS], 1)


def test_fault_eos_does_not_hide_a_stop_string_in_the_same_step():
    row = Case([A], {"stop_strings": "STOP"}).row()
    row.unchecked = [(token, 0.0) for token in (A, STOP, B, EOS)]
    row.check()
    assert outcome(row) == ("a", "stop", "STOP")
    assert row.token_ids == [A, STOP]


def test_a_stop_string_inside_an_accepted_draft_ends_the_row_there():
    row = answer([A, STOP, B, EOS], context=(B, A, A, STOP, B, B), stop_strings="STOP", prompt_lookup_num_tokens=5)
    assert outcome(row) == ("a", "stop", "STOP")
    assert row.token_ids == [A, STOP]


def test_fault_each_budget_counts_from_the_rows_own_prompt():
    rows, _ = run(*(Case([B], {"max_new_tokens": 10}, prompt=(A,) * n) for n in (1, 6)))
    assert [(len(row.token_ids), row.finish_reason) for row in rows] == [(10, "length")] * 2


@pytest.mark.parametrize("lookup", [0, 7])
def test_fault_minimum_and_ignore_eos_hold_under_speculation(lookup):
    row = answer([A, EOS], min_new_tokens=64, max_new_tokens=96, prompt_lookup_num_tokens=lookup)
    assert (row.token_ids, row.finish_reason) == ([A, *[FILLER] * 63, EOS], "eos")
    assert row.model_calls < 20 if lookup else row.model_calls == 65
    row = answer([A, EOS], ignore_eos=True, max_new_tokens=150, prompt_lookup_num_tokens=lookup)
    assert (row.token_ids, row.finish_reason) == ([A, *[FILLER] * 149], "length")
    assert row.model_calls < 30 if lookup else row.model_calls == 150


def test_fault_a_second_eos_does_not_revive_a_row():
    (first, second), batch = run(Case([EOS, A, EOS]), Case([B, B, B, B, EOS]))
    assert (first.token_ids, second.answer.text) == ([EOS], "bbbb")
    assert batch.calls == [[first, second], *[[second]] * 4]


@pytest.mark.parametrize("eos", [END, [END], (END, TAG), torch.tensor([END]), range(END, TAG)])
def test_eos_in_any_form(eos):
    assert outcome(answer([A, EOS, END], eos_token_id=eos)) == ("a", "eos", END)


def test_no_eos_runs_to_the_budget():
    assert answer([EOS], eos_token_id=[], max_new_tokens=3).token_ids == [EOS] * 3


@pytest.mark.parametrize(
    ("script", "options", "expected", "count"),
    [
        ([A, B, EOS], {"max_new_tokens": 3}, ("ab", "eos", EOS), 3),
        ([A, B], {"max_new_tokens": 1}, ("a", "length", None), 1),
        ([A], {"max_new_tokens": 0}, ("", "length", None), 0),
        ([A, B], {"stop_token_ids": [B]}, ("a", "stop", B), 2),
        ([EOS, B], {"stop_token_ids": [B], "ignore_eos": True}, ("z", "stop", B), 2),
        ([A, ST, OP, B], {"stop_strings": "STOP"}, ("a", "stop", "STOP"), 3),
        ([A, XSTOPY], {"stop_strings": "STOP"}, ("ax", "stop", "STOP"), 2),
        ([A, XSTOPY], {"stop_strings": "STOP", "include_stop_string": True}, ("axSTOP", "stop", "STOP"), 2),
        ([XSTOPY], {"stop_strings": ["xSTOP", "TO", "STO"]}, ("x", "stop", "STO"), 1),
        ([A, SMILE_1, SMILE_2, B], {"stop_strings": "😀"}, ("a", "stop", "😀"), 3),
        ([A, P_SMILE_1, SMILE_2], {"stop_strings": "aP"}, ("", "stop", "aP"), 2),
        ([A, SMILE_1], {"max_new_tokens": 2}, ("a\ufffd", "length", None), 2),
        ([A, TAG, B, EOS], {}, ("ab", "eos", EOS), 4),
        ([A, TAG, B], {"stop_strings": "<tag>"}, ("a", "stop", "<tag>"), 2),
        ([A, TAG, B, EOS], {"stop_strings": "ab"}, ("ab", "eos", EOS), 4),
        ([STOP, A, STOP], {"stop_strings": "STOP", "min_new_tokens": 1}, ("STOPa", "stop", "STOP"), 3),
        ([A, STOP], {"stop_strings": "STOP", "max_new_tokens": 2}, ("a", "stop", "STOP"), 2),
    ],
)
def test_the_check(script, options, expected, count):
    row = answer(script, **options)
    assert outcome(row) == expected
    assert len(row.token_ids) == len(row.logprobs) == row.model_calls == count
    assert "".join(row.chunks) == expected[0]


def test_a_stop_that_starts_in_the_prompt_does_not_match():
    assert outcome(answer([OP, EOS], prompt=(ST,), stop_strings="STOP")) == ("OP", "eos", EOS)


def test_streaming_holds_back_only_what_is_uncertain():
    row = answer([A, ST, B, SMILE_1, SMILE_2, ST, EOS], stop_strings="STOP")
    assert row.chunks == ["", "a", "", "STb", "", "😀", "", "ST"]


@pytest.mark.parametrize(
    "options", [{"ignore_eos": True}, {"min_new_tokens": 5}, {"ignore_eos": True, "do_sample": True}]
)
def test_the_mask_yields_when_a_processor_leaves_only_eos(options):
    def only_eos(ids, scores):
        return scores.where(torch.arange(scores.shape[1]) == EOS, -torch.inf)

    assert outcome(answer([A], logits_processor=[only_eos], **options)) == ("", "eos", EOS)


@pytest.mark.parametrize("lookup", [0, 4])
def test_a_processor_sees_each_accepted_position_once(lookup):
    seen = []

    def watch(ids, scores):
        seen.append(ids.tolist())
        return scores

    script, context = [A, B, ST, EOS], (A, A, B, OP, OP)
    answer(script, context=context, logits_processor=watch, prompt_lookup_num_tokens=lookup)
    assert seen == [[[*context, A, *script[:i]]] for i in range(4)]


def test_logprobs_are_the_models_own():
    assert answer([EOS], ignore_eos=True, max_new_tokens=1).logprobs == [pytest.approx(-5.007, abs=1e-3)]


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": -3},
        {"max_new_tokens": 2.5},
        {"max_new_tokens": True},
        {"min_new_tokens": 51},
        {"stop_strings": ["a", ""]},
        {"stop_strings": [1]},
        {"stop_token_ids": [100]},
        {"eos_token_id": -1},
        {"eos_token_id": "2"},
        {"temperature": 0.5},
        {"temperature": 0, "do_sample": True},
        {"top_p": float("nan"), "do_sample": True},
        {"ignore_eos": "false"},
        {"logits_processor": [3]},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SamplingParams.parse(options, 100)
