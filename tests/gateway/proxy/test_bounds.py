"""Whatever a worker sends, the gateway holds a limited amount of it."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from pdrouter.config.settings import Tls
from pdrouter.gateway.proxy.fanout import FanOut
from tests.gateway.frontend.test_connection import request
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import CHAT, answer, chat, pool, text_in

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


LARGE = {"choices": [], "a": "x" * 20 * MIB}


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    both.write_to_path(tmp_path / "cert.pem")
    return str(tmp_path / "cert.pem"), str(tmp_path / "ca.pem")


def test_over_tls_a_large_answer_arrives_whole_and_an_unread_one_is_counted_and_dropped(rig, tls):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), tls=Tls(tls[0]), limits={"client_seconds": 3})
    engine.behaviour = lambda call: call.reply(200, LARGE)
    trust, url = ssl.create_default_context(cafile=tls[1]), f"https://127.0.0.1:{front.port}{CHAT}"
    closing = {"connection": "close"}
    assert httpx.post(url, json=chat(), verify=trust, headers=closing, timeout=60).json() == LARGE
    replies = front.gateway._proxy.context.replies
    plain = socket.create_connection(("127.0.0.1", front.port), timeout=60)
    with trust.wrap_socket(plain, server_hostname="127.0.0.1") as sock:
        sock.sendall(request(chat()))
        wait_until(lambda: not front.gateway._proxy.exchanges and replies.total > 20 * MIB)
        wait_until(lambda: replies.total == 0 and not front.gateway._listener.connections)


@pytest.mark.parametrize("size", [MIB, 8 * MIB])
def test_a_tls_worker_may_close_as_soon_as_it_has_answered(rig, tls, size):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls[0])
    engine, reply = rig.engine(tls=context), {"choices": [], "a": "x" * size}
    front = rig.gateway(pool("both", engine, tls=Tls(ca_file=tls[1])))
    engine.behaviour = lambda call: (call.reply(200, reply), call.writer.close())[1]
    for _ in range(4):
        assert front.post().json() == reply
    assert 'fault="lost"' not in front.http.get("/metrics").text


def test_answers_with_many_log_probabilities_are_merged(rig):
    _, decode, front = rig.pair(sglang=True)
    choice = {"index": 0, "logprobs": [{"token": "a"}] * 150_000, "finish_reason": "stop"}
    decode.behaviour = lambda call: call.reply(200, {"choices": [choice]})
    assert front.post(chat(n=2)).json()["choices"] == [choice, choice | {"index": 1}]
    front.assert_idle()


def test_an_error_in_passing_an_answer_on_still_ends_its_request(rig, monkeypatch, caplog):
    *_, front = rig.pair(sglang=True)
    monkeypatch.setattr(FanOut, "take_answer", lambda *_: 1 / 0)
    assert front.post(chat(n=2)).status_code == 500
    front.assert_idle()
    assert rig.crashes
    rig.crashes.clear()
