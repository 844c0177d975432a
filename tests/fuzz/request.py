"""A client's bytes give the same requests wherever they are cut, and a body is read or refused."""

import json

import msgspec

from pdrouter.engines.base import Api
from pdrouter.gateway.frontend.parser import RequestParser
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.request import parse, read_envelope
from tests.fuzz.cuts import cut

DEPTH = 4
BODIES = [
    b'{"model":"m","messages":[{"role":"user","content":"[\\\\\\"{"}],"stream":true,"n":2}',
    b'\xef\xbb\xbf{"prompt":["a","b"],"priority":-3,"user":"u","cache_salt":"s","best_of":1}',
    b'{"input":[[1,2]],"kv_transfer_params":{"a":1},"vllm_xargs":{"kv_transfer_params":[[[1]]]}}',
]
POST = b"POST /v1/completions?a=b HTTP/1.1\r\nHost: localhost\r\nX-Session-Id: s\r\n"
SEEDS = [
    *BODIES,
    *(POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body) for body in BODIES),
    POST + b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\n{}\r\n0\r\nx-trailer: 1\r\n\r\n" + POST,
    POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\n{}" + POST + b"\r\n",
    b"GET http://a/b%2f HTTP/1.0\r\nx-pdrouter-priority: 1\r\nExpect: 100-continue\r\n\r\n",
    b"CONNECT a:1 HTTP/1.1\r\n\r\n",
]


def requests_in(reads):
    parser = RequestParser()
    for read in reads:
        parser.feed(read)
    return list(parser.requests)


def seen(request):
    if request.error:
        return request.error.status
    head = request.has_head and (request.method, request.path, request.headers, request.keep_alive)
    return head, request.body, request.complete


def depth_of(value):
    inner = [item for _, item in value] if isinstance(value, tuple) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(inner, list) else 0


def is_too_deep(raw, step_bytes):
    try:
        list(json_text.check_shape(raw, DEPTH, step_bytes))
    except json_text.TooDeep:
        return True
    return False


def parsed(api, envelope, raw):
    try:
        return parse(api, envelope, raw, DEPTH)
    except ApiError as error:
        error.body()


def check_body(headers, raw):
    try:
        value = json.loads(raw.decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        pass
    else:
        for step_bytes in (1, 7, len(raw)):
            assert is_too_deep(raw, step_bytes) == (depth_of(value) > DEPTH)
    envelope = read_envelope(headers, False)
    lines = (envelope.forwarded + envelope.credentials).split(b"\r\n")
    assert not any(byte in line for line in lines for byte in b"\r\n\0")
    for api in (Api.CHAT, Api.COMPLETIONS):
        if request := parsed(api, envelope, raw):
            assert "kv_transfer_params" not in json.loads(
                msgspec.json.encode(request.body).decode("latin-1"), parse_int=str
            )


def check(data):
    whole = requests_in([data])
    assert list(map(seen, whole)) == list(map(seen, requests_in(cut(data))))
    assert not any(request.error or not request.complete for request in whole[:-1])
    for request in whole:
        if request.complete:
            check_body(request.headers, bytes(request.body))
    check_body({}, data)
