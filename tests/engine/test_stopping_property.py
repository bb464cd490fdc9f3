"""The loop against an oracle that takes one token at a time and works on the whole text."""

import codecs

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from .scripted import END, EOS, FILLER, PIECES, TAG, B, Case, Vocabulary, run

TOKENS = st.integers(0, len(PIECES) - 1)
STOPS = ["STOP", "TO", "ab", "a", "😀", "P😀", "g>a", "<tag>", "zz", "OPx", " a "]


@st.composite
def cases(draw):
    script = draw(st.lists(TOKENS, min_size=1, max_size=14))
    budget = draw(st.integers(0, 16))
    options = {
        "max_new_tokens": budget,
        "min_new_tokens": draw(st.just(0) | st.integers(0, budget)),
        "eos_token_id": draw(st.sampled_from([[EOS], [EOS, END], []])),
        "stop_token_ids": draw(st.sampled_from([[], [TAG], [B]])),
        "stop_strings": draw(st.lists(st.sampled_from(STOPS), max_size=3)),
        "include_stop_string": draw(st.booleans()),
        "ignore_eos": draw(st.booleans()),
        "prompt_lookup_num_tokens": draw(st.sampled_from([0, 1, 6])),
    }
    prompt = draw(st.lists(TOKENS, min_size=1, max_size=6))
    # A context that holds the script makes drafts that are accepted, and that run past the row's end.
    context = draw(st.sampled_from([[], prompt + script + script]) | st.lists(TOKENS, max_size=20))
    return Case(script, options, tuple(prompt), tuple(context))


def oracle(case):
    """The tokens, the text, the reason and the stop."""
    o, tokens, characters = case.options, [], []
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pending = ""  # replacement characters count as unfinished until something follows them

    def visible(cut=None):
        rest = pending + decoder.decode(b"", final=True) if cut is None else ""
        return "".join(c for c, hidden in characters[:cut] if not hidden) + rest

    for i in range(1, o["max_new_tokens"] + 1):
        token = case.wants(i - 1)
        early = i <= o["min_new_tokens"]
        if (token in o["eos_token_id"] and (early or o["ignore_eos"])) or (token in o["stop_token_ids"] and early):
            token = FILLER
        tokens.append(token)
        if token in o["eos_token_id"] or token in o["stop_token_ids"]:
            return tokens, visible(), "eos" if token in o["eos_token_id"] else "stop", token
        before, added = len(characters), pending + decoder.decode(PIECES[token])
        certain = added.rstrip("\ufffd")
        pending = added[len(certain) :]
        characters += [(c, token in Vocabulary.special_ids and c != "\ufffd") for c in certain]
        text = "".join(c for c, _ in characters)
        for end in range(before + 1, len(text) + 1) if not early else ():
            if stop := max((s for s in o["stop_strings"] if text[:end].endswith(s)), key=len, default=None):
                return tokens, visible(end if o["include_stop_string"] else end - len(stop)), "stop", stop
    return tokens, visible(), "length", None


@seed(20260101)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(cases(), min_size=1, max_size=4))
def test_the_loop_equals_the_oracle(batch):
    rows, model = run(*batch)
    for case, row in zip(batch, rows, strict=True):
        assert (row.token_ids, row.answer.text, row.finish_reason, row.stop) == oracle(case)
        assert "".join(row.chunks) == row.answer.text
        assert row.model_calls == sum(row in call for call in model.calls) <= len(row.token_ids)
        assert case.options["prompt_lookup_num_tokens"] or row.model_calls == len(row.token_ids)
    assert len(model.calls) == max(row.model_calls for row in rows)
