import json

import pytest

from pdrouter.engines.models import MAX_MODELS_BYTES, context_tokens, read_cards


def test_cards_pass_on_whole_and_nameless_ones_are_left_out():
    cards = [{"id": "base", "new": {"a": [1]}}, {"id": "sql", "parent": "base"}]
    reply = {"object": "list", "data": [cards[0], {"id": 7}, {}, None, "m", cards[1]]}
    assert read_cards(json.dumps(reply).encode()) == cards


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"<html>", id="a-page"),
        pytest.param(b'{"data": null}', id="no-list"),
        pytest.param(b'{"data": [{"id": "\xff"}]}', id="not-utf-8"),
        pytest.param(b'{"data": ' + b"[" * 100_000, id="deep"),
        pytest.param(b'{"data": []}' + b" " * MAX_MODELS_BYTES, id="large"),
        pytest.param(b'{"data": [' + b"[]," * 100_000 + b"0]}", id="many-values"),
    ],
)
def test_anything_else_is_a_value_error(reply):
    with pytest.raises(ValueError, match="list of models"):
        read_cards(reply)


@pytest.mark.parametrize(
    ("stated", "tokens"), [(8192, 8192), (None, None), (0, None), (True, None), (1 << 40, None)]
)
def test_the_context_is_a_plausible_count_or_unknown(stated, tokens):
    assert context_tokens({"id": "m", "max_model_len": stated}) == tokens
