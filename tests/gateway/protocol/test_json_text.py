import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.gateway.protocol import json_text


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


TRICKY = st.text('[]{}",\\a', max_size=6)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


@given(VALUES, st.integers(0, 5), st.sampled_from([1, 2, 3, 50, 10_000]))
def test_depth_is_measured_as_a_parser_would(value, limit, step_bytes):
    try:
        list(json_text.check_shape(json.dumps(value).encode(), limit, step_bytes))
    except json_text.TooDeep:
        assert depth_of(value) > limit
    else:
        assert depth_of(value) <= limit


@pytest.mark.parametrize(
    ("item", "most"), [(b"0", json_text.MAX_VALUES + 1), (b'"["', json_text.MAX_ITEMS - 1)]
)
def test_values_are_counted_outside_strings_and_in_steps(item, most):
    def steps(count):
        return list(json_text.check_shape(b"[%b]" % b",".join([item] * count), 128))

    assert len(steps(most)) > 1
    with pytest.raises(json_text.TooMany):
        steps(most + 1)


@pytest.mark.parametrize("raw", [b'{"a":-Infinity}', b'{"a":"\\ud83c"}', '{"a":"é"}'.encode()])
def test_what_an_engine_writes_survives_an_edit(raw):
    assert json_text.write(json_text.read_object(raw)) == raw
