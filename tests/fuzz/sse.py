"""Whatever a worker streams, the fast paths give what parsing every event gives."""

import json

from pdrouter.engines.base import Api
from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.http.sse import split_event
from tests.fuzz.cuts import cut
from tests.gateway.proxy.relayed import HEAD, Relayed, framed

TOKEN = b'data: {"choices":[{"delta":{"content":"%b"},"finish_reason":null}]}\n\n'
DELTA = b'event: d\ndata: {"type":"content_block_delta","delta":{"text":"%b"}}\n\n'
WITH_IDS = TOKEN[:-5] + b',"token_ids":[%b]}]}\n\n'
NUMBERED = b'event: d\ndata: {"delta":"%b","sequence_number":%b,"type":"a.delta"}\n\n'
START = TOKEN % b"a" * 3
SEEDS = [
    WITH_IDS % (b"a", b"1") * 3 + WITH_IDS % (b'\\"', b"20,3") + WITH_IDS % (b"b", b"04"),
    NUMBERED % (b"a", b"1") * 3 + NUMBERED % (b"b", b"20") + NUMBERED % (b"c", b"2,3"),
    START
    + TOKEN % b'\\u00e9\\"'
    + b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n',
    START + TOKEN % b'b"},"x":{"y":"' + TOKEN % b"\\ud83c" + b": ping\r\n\r\n" + START,
    START + b'data: {"kv_transfer_params":{},' + TOKEN[7:] % b"a",
    START + b'data: {"choices":[],"usage":{"prompt_tokens":9,"prompt_tokens_details":{}}}\n\n',
    START + b'data: {"x":-Infinity,' + TOKEN[7:] % b"a" + b'data: {"error":{"code":503}}\n\n',
    DELTA % b"a" * 4 + b'data: {"type":"message_delta","delta":{"stop_reason":null}}\n\n',
]


def check(data):
    events = [event + b"\n\n" for event in data.split(b"\n\n")]
    api = Api.MESSAGES if data.startswith(b"e") else Api.CHAT
    parsed = Relayed(api, 3, parses_all=True).read(HEAD, framed(b"".join(events)))
    want = parsed.result()
    for pieces in (events, [piece for event in events for piece in cut(event, 1)]):
        assert Relayed(api, 3).read(HEAD, *map(framed, pieces)).result() == want
    for event in want[0].split(b"\n\n"):
        if (payload := split_event(event)[1]) and payload != b"[DONE]":
            assert REPLY_FIELDS.isdisjoint(json.loads(payload.decode(errors="replace")))
