"""Whatever a worker sends, the gateway holds a limited amount of it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import answer, chat, pool, text_in

MIB = 1024 * 1024
JSON_HEAD = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ntransfer-encoding: chunked\r\n\r\n"


async def endless(call, piece, framed=True):
    while call.written < 2**30:
        if framed:
            await call.send(piece)
        else:
            call.writer.write(piece)
            call.written += len(piece)
            await call.writer.drain()


def reply(call, status=200):
    call.writer.write(JSON_HEAD % status)
    return endless(call, b" " * 65536)


def lines(call):
    call.begin()
    return endless(call, b"data: a\n" * 8192)


def trailer(call):
    call.begin()
    call.writer.write(b"0\r\n")
    return endless(call, b"a: b\r\n" * 8192, framed=False)


def interim(call):
    return endless(call, b"HTTP/1.1 100 Continue\r\n\r\n" * 2048, framed=False)


@pytest.mark.parametrize("behaviour", [reply, lambda c: reply(c, 500), lines, trailer, interim])
def test_endless_replies_get_502_and_harm_no_other(rig, behaviour):
    bad, good = rig.engine(models=("bad",)), rig.engine()
    front = rig.gateway(pool("both", bad, good), limits={"total_reply_bytes": 4 * MIB})
    bad.behaviour = behaviour
    with ThreadPoolExecutor(4) as threads:
        asked = [threads.submit(front.post, chat(model="bad", stream=True)) for _ in range(4)]
        assert text_in(front.events(chat())) == answer()
        assert [each.result().status_code for each in asked] == [502] * 4
    assert max(call.written for call in bad.served) < 64 * MIB  # The kernel's buffers too.
    front.assert_idle()
    assert front.gateway._proxy.context.replies.total == 0


@pytest.mark.parametrize("text", ["x" * 9 * MIB, [{}] * 300_000], ids=["long", "many-objects"])
def test_an_event_has_a_limit(rig, text):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    engine.behaviour = lambda call: call.stream([chunk({"content": text})])
    response = front.post(chat(stream=True))
    assert (response.status_code, "sent an event" in response.text) == (502, True)


def test_answers_that_clients_do_not_take_count_too(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"total_reply_bytes": 24 * MIB})
    engine.behaviour = lambda call: call.reply(200, {"choices": [], "a": "x" * 20 * MIB})
    replies = front.gateway._proxy.context.replies
    with front.open(chat(), receive_buffer=4096) as sock:
        wait_until(lambda: front.metric("requests_active") == 0 and replies.total > 8 * MIB)
        assert len(sock.makefile("rb").read(20 * MIB)) == 20 * MIB
        wait_until(lambda: replies.total == 0)
