"""Mock vLLM servers with NIXL's pull contract, which do next to nothing for a token."""

import asyncio
from typing import cast

import httptools

from bench.harness.answers import prompt_ids
from bench.harness.calls import MARK, NAME_BYTES, Call, Calls
from bench.harness.pacer import Pacer, chunk

_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_HANDLE = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[[%b]],'
    b'"remote_engine_id":"00000000-0000-4000-8000-000000000000","remote_request_id":"lease-%b",'
    b'"remote_host":"127.0.0.1","remote_port":5600,"tp_size":1,"dcp_size":1,"pp_size":1,'
    b'"remote_num_tokens":%d,"remote_blocks_expiry_time":null,"transfer_mode":"pull",'
    b'"remote_prefill_cached_tokens":0}'
)
_ONE_TOKEN = (
    b'{"id":"chatcmpl-%b","object":"chat.completion","created":1700000000,"model":"mock",'
    b'"choices":[{"index":0,"text":" w1","message":{"role":"assistant","content":" w1",'
    b'"refusal":null,"annotations":null,"audio":null,"function_call":null,"reasoning":null},'
    b'"logprobs":null,"finish_reason":"length","stop_reason":null,"token_ids":null}],'
    b'"service_tier":null,"system_fingerprint":"mock","usage":{"prompt_tokens":%d,'
    b'"total_tokens":%d,"completion_tokens":1,"prompt_tokens_details":{"cached_tokens":0}},'
    b'"prompt_logprobs":null,"prompt_token_ids":%b,"kv_transfer_params":%b}'
)
_MODELS = b'{"object":"list","data":[{"id":"mock","object":"model","owned_by":"vllm"}]}'
_LABELS = b'engine="0",model_name="mock"'
# A real scrape is about 50 KB, nearly all of it histograms.
_HISTOGRAMS = b"".join(
    b'vllm:request_time_%d_seconds_bucket{%b,le="%d.0"} 0.0\n' % (family, _LABELS, bound)
    for family in range(30)
    for bound in range(21)
)
_GAUGES = (
    b"vllm:num_requests_running{%b} %%d\nvllm:num_requests_waiting{%b} 0\n"
    b'vllm:kv_cache_usage_perc{%b} 0.1\nvllm:cache_config_info{block_size="16"} 1\n'
) % (_LABELS, _LABELS, _LABELS)
BLOCK_TOKENS = 16


class Worker:
    """One port. It prefills or decodes, as each request asks."""

    def __init__(self, calls: Calls, pacer: Pacer) -> None:
        self.calls = calls
        self.pacer = pacer
        self.connections: set[Connection] = set()
        self._numbers: dict[int, bytes] = {}

    def get(self, path: bytes) -> bytes:
        if path == b"/metrics":
            running = sum(connection.streaming for connection in self.connections)
            return _response(200, _HISTOGRAMS + _GAUGES % running, b"text/plain")
        if path == b"/v1/models":
            return _response(200, _MODELS)
        return _response(200 if path == b"/health" else 404, b"")

    def one_token(self, name: bytes, prompt_tokens: int, body: bytes) -> bytes:
        handle = b"null"
        if b'"do_remote_decode":true' in body:
            blocks = self._count_to(prompt_tokens // BLOCK_TOKENS + 1)
            handle = _HANDLE % (blocks, name, prompt_tokens)
        ids = b"null"
        if b'"return_token_ids":true' in body:
            ids = b"[%b]" % prompt_ids(prompt_tokens)
        return _response(200, _ONE_TOKEN % (name, prompt_tokens, prompt_tokens + 1, ids, handle))

    def token_ids(self, call: Call, key: bytes) -> bytes:
        """vllm-router's cache_aware policy asks every worker for these, for every request."""
        first, rest = int(call.name[:7], 16), self._count_to(call.prompt_tokens - 1)
        return _response(200, b'{"%b":[%d,%b]}' % (key, first, rest))

    def _count_to(self, last: int) -> bytes:
        if last not in self._numbers:
            self._numbers[last] = ",".join(map(str, range(1, last + 1))).encode()
        return self._numbers[last]


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._pieces: list[bytes] = []
        self._call: Call | None = None

    @property
    def streaming(self) -> bool:
        return self._call is not None and self._call.wire is self.transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._worker.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._worker.connections.discard(self)
        if self._call is not None and self.streaming:
            self._worker.pacer.remove(self._call)
        del self._parser  # It refers back to this object.

    def pause_writing(self) -> None:
        if self._call is not None:
            self._call.blocked = True

    def resume_writing(self) -> None:
        if self._call is not None:
            self._call.blocked = False

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._pieces)
        self._path, self._pieces = b"", []
        self.transport.write(self._post(path, body) if body else self._worker.get(path))
        if self._call is not None and self.streaming:
            self._worker.pacer.add(self._call)

    def _post(self, path: bytes, body: bytes) -> bytes:
        if (mark := body.find(MARK)) < 0:  # A router's own probe, or its release of a handle.
            return self._worker.one_token(b"probe", 1, body)
        start = mark + len(MARK) + NAME_BYTES
        call = self._worker.calls.open.get(body[mark + len(MARK) : start])
        if call is None or call.sent or not body.startswith(call.filler, start):
            return _response(400, b'{"error":{"message":"No client waits for this prompt."}}')
        if path.endswith(b"/render"):
            return self._worker.token_ids(call, b"token_ids")
        if path == b"/tokenize":
            return self._worker.token_ids(call, b"tokens")
        fields = body[:mark] + body[start + len(call.filler) :]
        if b'"stream":true' not in fields:
            return self._worker.one_token(call.name, call.prompt_tokens, fields)
        call.handed_off = b'"lease-%b"' % call.name in fields
        call.begin(self.transport, ids=b'"return_token_ids":true' in fields)
        self._call = call
        return _STREAM_HEAD + b"".join(map(chunk, call.answer.opening))


def _response(status: int, body: bytes, kind: bytes = b"application/json") -> bytes:
    head = b"HTTP/1.1 %d Mock\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (status, kind, len(body)) + body
