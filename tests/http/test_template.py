"""An event fits a template only if a JSON parser would find it the same but for its values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.http.splice import Splice
from pdrouter.http.template import template_of, without_ids
from tests.gateway.proxy.relayed import Client

# As vLLM writes them. T stands for a text, and N for a number.
CHAT = b'data: {"id":"c","choices":[{"index":0,"delta":%b,"finish_reason":null,"token_ids":%b}]}'
SHAPES = {
    "text": CHAT % (b'{"content":"T"}', b"null"),
    "ids": CHAT % (b'{"content":"T"}', b"[N]"),
    "held-text": CHAT % (b"{}", b"[N]"),
    "two-texts": CHAT % (b'{"reasoning":"T","reasoning_content":"T"}', b"[N]"),
    "call": CHAT % (b'{"tool_calls":[{"index":0,"function":{"arguments":"T"}}]}', b"[N]"),
    "responses": b'event: a\ndata: {"delta":"T","item_id":"m","sequence_number":N,"type":"a"}',
    "number-first": b'event: a\ndata: {"type": "a", "sequence_number": N, "delta": "T"}',
    "messages": b'event: a\ndata: {"delta":{"type":"text_delta","text":"T"},"index":0}',
}
UNSPLICED = [SHAPES[name] for name in ("held-text", "two-texts", "number-first")]
TEXTS = [b"a", b" w1", b'\\"', b"\\\\", b"\\u00e9\\n", "亀".encode(), b'\\",\\"token_ids\\":[1]']
NUMBERS = [b"0", b"7", b"151643"]
NOT_TEXTS = [b"", b'"', b"\\", b"\\x", b"\n", b'a","error":"b', b'a"},"finish_reason":"stop']
NOT_NUMBERS = [b"", b"07", b"-1", b"1,", b"1_0", b"a", b'1],"error":[1', b"9" * 19]


def filled(shape, text=b"a", number=b"1"):
    return shape.replace(b"T", text).replace(b"N", number)


def framed(event):
    return b"%x\r\n%b\n\n\r\n" % (len(event) + 2, event)


class Spliced:
    heard = False

    def __init__(self, template):
        self.written, self.log, self.parsed = [], [], []
        self.splice = Splice(Client(self.written), self.log, self.log.clear)
        self.splice.expect(template)
        self.splice.stand_before(self, self)

    def receive(self, data):
        self.parsed.append(data)
        return True


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("hide_ids", [False, True])
def test_other_values_fit_and_the_log_gives_the_workers_event_back(shape, hide_ids):
    is_spliced = shape not in UNSPLICED
    template = template_of(filled(shape), hide_ids)
    spliced = Spliced(template)
    for text in TEXTS:
        for number in NUMBERS + [b"1,22,333"] * (b"[N]" in shape):
            event = filled(shape, text, number)
            want = filled(shape.replace(b"[N]", b"null") if hide_ids else shape, text, number)
            spliced.splice.data_received(framed(event))
            assert template.apply(event) == want
            if is_spliced:
                assert spliced.written.pop() == framed(want)
                piece = spliced.log.pop()
                assert template.event(piece) == event
                assert template.extra_tokens(piece) == number.count(b",")
    assert bool(spliced.parsed) is not is_spliced
    assert spliced.splice.extra_tokens == 2 * len(TEXTS) * (is_spliced and b"[N]" in shape)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_run_of_events_merges_into_one(shape):
    template = template_of(filled(shape))
    numbers = [b"%d" % at for at in range(len(TEXTS))]
    events = [filled(shape, *values) for values in zip(TEXTS, numbers, strict=True)]
    pieces = [event[len(template.head) : -len(template.tail)] for event in events]
    number = b",".join(numbers) if b"[N]" in shape else numbers[-1]
    assert template.merged(pieces) == filled(shape, b"".join(TEXTS), number)


def test_chunks_of_every_size_are_framed_rightly():
    shape = SHAPES["ids"]
    spliced = Spliced(template_of(filled(shape), hide_ids=True))
    texts = [b"a" * size for size in range(1, 500)]
    for text in texts:
        spliced.splice.data_received(framed(filled(shape, text)))
    wanted = [framed(filled(SHAPES["text"], text)) for text in texts]
    assert spliced.written == wanted


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_nothing_else_fits(shape):
    template = template_of(filled(shape), hide_ids=True)
    events = {filled(shape, text=text) for text in NOT_TEXTS}
    events |= {filled(shape, number=number) for number in NOT_NUMBERS}
    events |= {filled(shape.replace(b"[N]", b"[1]"), number=b"1,2")}
    spliced = Spliced(template)
    for event in events - {filled(shape)}:
        spliced.splice.data_received(framed(event))
        assert (template.apply(event), spliced.parsed.pop()) == (None, framed(event))
    assert not spliced.written


@pytest.mark.parametrize("odd", [b"", b"0\r\n\r\n", framed(b": ping"), framed(b"data: {}")[:-1]])
@pytest.mark.parametrize("count", [2, 20, 200])
def test_each_chunk_of_a_longer_read_is_forwarded_or_parsed_once_and_in_order(count, odd):
    numbers = [b"%d" % number for number in range(count)]
    chunks = [framed(filled(SHAPES["ids"], number, number)) for number in numbers]
    spliced = Spliced(template_of(filled(SHAPES["ids"]), hide_ids=True))
    rest = odd and odd + chunks[0]
    spliced.splice.data_received(b"".join(chunks) + rest)
    done = spliced.splice.events
    wanted = [framed(filled(SHAPES["text"], number)) for number in numbers[:done]]
    assert b"".join(spliced.written) == b"".join(wanted)
    assert b"".join(spliced.parsed) == b"".join(chunks[done:]) + rest
    assert done == count or odd or count == 200


def outline(value):
    """Without the values that a template leaves open."""
    if isinstance(value, list):
        return list(map(outline, value))
    if not isinstance(value, dict):
        return value
    varying = {"content", "reasoning", "reasoning_content", "arguments", "text", "delta"}
    kinds = dict.fromkeys(varying, str) | {"sequence_number": int, "token_ids": list}
    return {k: type(v) if type(v) is kinds.get(k) else outline(v) for k, v in value.items()}


@settings(max_examples=300)
@given(st.sampled_from(list(SHAPES.values())), st.booleans(), st.data())
def test_a_changed_event_fits_only_if_it_means_the_same(shape, hide_ids, data):
    example = filled(shape, b"abc", b"123")
    at = data.draw(st.integers(0, len(example)))
    patch = data.draw(st.sampled_from(TEXTS + NUMBERS + NOT_TEXTS + NOT_NUMBERS))
    event = example[:at] + patch + example[at + data.draw(st.integers(0, 4)) :]
    template = template_of(example, hide_ids)
    spliced, sent = Spliced(template), template.apply(event)
    spliced.splice.data_received(framed(event))
    assert spliced.written == ([framed(sent)] if sent and shape not in UNSPLICED else [])
    if sent:
        got, want = (json.loads(each.partition(b"data: ")[2]) for each in (event, example))
        assert outline(got) == outline(want)
        assert sent == (without_ids(event) if hide_ids else event)


def test_without_a_template_every_read_is_parsed():
    event = filled(SHAPES["text"])
    spliced = Spliced(template_of(event))
    spliced.splice.expect(None)
    spliced.splice.data_received(framed(event))
    assert (spliced.written, spliced.parsed) == ([], [framed(event)])
