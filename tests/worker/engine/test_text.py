import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.worker.emulated.language import ToyTokenizer, encode, expected_answer
from pdrouter.worker.engine.text import Detokenizer, StopStrings

TOY = ToyTokenizer()
TEXT = st.text(st.sampled_from("ab é你😀\n\0\ufffd"), max_size=60)


@given(st.text())
def test_the_toy_tokenizer_is_reversible(text):
    assert TOY.decode(encode(text), True) == text


@given(st.text(min_size=1), st.integers(0, 9))
def test_an_emulated_answer_continues_from_any_cut(prompt, cut):
    sent = expected_answer(prompt, cut)
    assert sent + expected_answer(prompt + sent, 9 - cut) == expected_answer(prompt, 9)
    assert len(encode(prompt + sent)) == len(encode(prompt)) + cut


@given(TEXT, TEXT)
def test_only_an_incomplete_character_is_held_back(prompt, answer):
    detokenizer = Detokenizer(TOY, encode(prompt), skip_special=True)
    tokens, sent = encode(answer), ""
    for count, token in enumerate(tokens, 1):
        sent += detokenizer.add(token)
        assert sent == TOY.decode(tokens[:count], True).rstrip("\ufffd")
    assert sent + detokenizer.flush() == answer


@given(
    st.lists(st.text("abc", max_size=4), max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stopping_does_not_depend_on_where_tokens_divide(pieces, stops):
    def through(pieces):
        strings, sent = StopStrings(stops, include_stop=False), ""
        for piece in pieces:
            text, stop = strings.add(piece)
            sent += text
            if stop:
                return sent, stop
        return sent + strings.flush(), None

    text, stop = through(pieces)
    assert (text, stop) == through("".join(pieces))
    assert "".join(pieces).startswith(text + (stop or ""))
    assert not any(stop in text for stop in stops)


@pytest.mark.parametrize(
    ("pieces", "include_stop", "sent"),
    [
        (["a", "b", "c"], False, ["a", "b", "c"]),
        (["aE", "N", "x"], False, ["a", "", "ENx"]),
        (["aE", "N", "Dx"], False, ["a", "", ""]),
        (["aE", "NDx"], True, ["a", "END"]),
    ],
)
def test_only_the_possible_start_of_a_stop_string_is_held_back(pieces, include_stop, sent):
    strings = StopStrings(["END"], include_stop)
    assert [strings.add(piece)[0] for piece in pieces] == sent
