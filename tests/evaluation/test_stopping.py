import pytest

from kvpress_like.evaluation import stopping
from kvpress_like.evaluation.stats import estimate, pareto_front


def run(script, budget=None, slack=0):
    """`.` in the script is EOS."""
    pieces = ["" if piece == "." else piece for piece in script]
    eos = [index for index, piece in enumerate(script) if piece == "."]
    return stopping.Unstopped(pieces, eos, len(script) - slack if budget is None else budget, slack)


def outcomes(*runs, stop_at=(), strings=()):
    return {
        policy: [(o.text, o.tokens, o.model_calls, o.text_after_eos) for o in found]
        for policy, _, found in stopping.replay(runs, stop_at, strings)
    }


def test_an_unchecked_first_token_matters_only_after_an_immediate_eos():
    found = outcomes(run(".ab.c"), run("a.bcd"))
    assert found["exact"] == [("", 1, 1, False), ("a", 2, 2, False)]
    assert found["first token unchecked"] == [("ab", 4, 4, True), ("a", 2, 2, False)]
    assert found["never stop"] == [("abc", 5, 5, True), ("abcd", 5, 5, True)]


def test_a_second_eos_revives_a_row_only_while_another_runs():
    assert outcomes(run("a.b.cdef"), run("uvwxy.zz"))["finished flag toggled"] == [
        ("acdef", 6, 8, True),
        ("uvwxy", 6, 8, False),
    ]
    assert outcomes(run("a.b.cdef"), run("uv.xyzzz"))["finished flag toggled"] == [
        ("a", 2, 3, False),
        ("uv", 3, 3, False),
    ]


def test_a_shared_budget_favours_the_short_prompt():
    found = outcomes(run("x" * 15, slack=5), run("x" * 10))
    assert [row[1] for row in found["exact"]] == [10, 10]
    assert [row[1] for row in found["budget shared in a batch"]] == [15, 10]


def test_eos_hides_a_stop_string_only_within_one_step():
    found = outcomes(run(["a", "STOP", "b", ".", "c"]), run(["a", "STOP", "b", "c", "."]), stop_at=["STOP"])
    assert [row[0] for row in found["stop at 'STOP'"]] == ["a", "a"]
    assert [row[0] for row in found["EOS over 'STOP'"]] == ["aSTOPb", "a"]


def test_the_string_that_ends_first_wins_then_the_longest():
    assert stopping.stop(run(["xa", "bcd"]), ["abcd", "b"]).text == "xa"
    assert stopping.stop(run(["xa", "bcd"]), ["bc", "abc"]).text == "x"


@pytest.mark.parametrize(
    ("ids", "loop"),
    [([9] + [1] * 12, True), ([9] + [1, 2, 3, 4, 5] * 3, True), ([1, 2, 3, 4, 5, 6] * 2, False), ([1] * 5, False)],
)
def test_loops(ids, loop):
    assert stopping.ends_in_loop(ids) is loop


def rows(contexts, each, task="t", **columns):
    return [{"context": f"{task}{c}", "task": task, "columns": columns} for c in range(contexts) for _ in range(each)]


def test_questions_on_one_context_do_not_narrow_the_interval():
    few = estimate(rows(20, 1), [c % 2 for c in range(20)])
    many = estimate(rows(20, 30), [c % 2 for c in range(20) for _ in range(30)])
    assert many == pytest.approx(few)
    assert few == pytest.approx({"mean": 0.5, "low": 0.5 - 1.96 * 0.5 / 20**0.5, "high": 0.72}, abs=0.035)
    assert estimate(rows(1, 30), [0, 1] * 15) == {"mean": pytest.approx(0.5), "low": None, "high": None}


def test_tasks_count_equally_and_rows_by_their_weight():
    assert estimate(rows(9, 1, "a") + rows(1, 1, "b"), [1] * 9 + [0])["mean"] == pytest.approx(0.5)
    assert estimate(rows(1, 1, weight=3) + rows(1, 1, weight=1), [1, 0])["mean"] == pytest.approx(0.75)


def test_pareto_front():
    assert pareto_front([(1, 0.9), (0.5, 0.9), (0.5, 0.4), (0.2, 0.3)]) == [False, True, False, True]
    assert pareto_front([(0.251, 0.2), (0.252, 0.9), (0.253, 0.9)]) == [False, True, True]
