"""An engine on a real socket that follows vLLM's or SGLang's rules, or misbehaves on request.

A decode leg answers from the prompt that its prefill stored, never from its own body, so a wrong
handoff gives wrong text.
"""

import asyncio
import json
import re
import socket
import struct
import uuid
from dataclasses import dataclass, field

from pdrouter.net import authority
from pdrouter.worker.emulated import language


@dataclass
class Link:
    """The KV that a fleet's prefill workers hold."""

    leases: dict = field(default_factory=dict)
    rooms: dict = field(default_factory=dict)
    stale_reads: int = 0
    is_broken: bool = False  # If so, a decode leg fails as vLLM's does when it cannot read the KV.
    blocked_ports: set = field(default_factory=set)  # SGLang's bootstrap ports.
    fails_first: str = "decode"  # The leg that gives up on such a port. The other waits.


def sse(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def chunk(delta, finish_reason=None, **more):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return sse({"id": "c", "object": "chat.completion.chunk", "choices": [choice], **more})


def known_answer(prompt):
    """How a model goes on with the pair probe's list of words. None for any other prompt."""
    found = re.fullmatch(r"List: ([a-z ]+)\n(?:Keep .+\n)*List: \.{3} ([a-z ]+)", prompt)
    return found and found[1].partition(found[2])[2]


class Call:
    def __init__(self, engine, path, headers, raw, writer, method="POST"):
        self.method = method
        self.engine, self.path, self.headers, self.raw = engine, path, headers, raw
        self.body = json.loads(raw) if raw and not raw.startswith(b"--") else {}
        self.writer = writer
        self.written = 0

    @property
    def handoff(self):
        return self.body.get("kv_transfer_params") or {}

    def reply(self, status, payload, content_type="application/json"):
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\n"
        self.writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)

    def error(self, status, message):
        self.reply(status, {"error": {"message": message, "type": "Error", "code": status}})

    def begin(self):
        self.writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
        )

    async def send(self, data):
        self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.written += len(data)
        await self.writer.drain()

    def end(self):
        self.writer.write(b"0\r\n\r\n")

    async def cut(self, how):
        """End a stream early: cleanly, by closing, by a reset, or by going silent."""
        if how == "hang":
            await asyncio.Event().wait()
        if how == "end":
            self.end()
            return
        await asyncio.sleep(0.05)  # A reset would discard what the peer has not read yet.
        if how == "reset":
            sock = self.writer.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()

    def prompts(self):
        body = self.body
        if "messages" in body:
            if body.get("continue_final_message"):
                text = language.chat_prompt(body["messages"], "")
                return [text.rstrip() if self.engine.trims else text]
            return [language.chat_prompt(body["messages"])]
        prompt = body["prompt"]
        batch = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        spelled = language.ToyTokenizer().decode
        return [one if isinstance(one, str) else spelled(one, False) for one in batch]

    async def serve(self, cut_after=None, how="close"):
        """Do what the engine would. `cut_after` ends a stream after that many events."""
        body = self.body
        if body.get("model", self.engine.models[0]) not in self.engine.models:
            self.engine.link.leases.pop(self.handoff.get("remote_request_id"), None)
            self.error(404, "The model does not exist.")
        elif self.path == "/tokenize":
            self.reply(200, {"tokens": language.encode(self.prompts()[0])})
        elif "stream_options" in body and not body.get("stream"):
            self.error(400, "Stream options can only be defined when stream=True.")
        elif body.get("min_tokens", 0) > self.limit:
            self.error(400, "min_tokens must be at most max_tokens.")
        elif self.handoff.get("do_remote_decode"):
            self._prefill()
        elif prompts := await self._kv():
            await self._answer(prompts, cut_after, how)

    @property
    def limit(self):
        return self.body.get("max_completion_tokens") or self.body.get("max_tokens") or 16

    def _prefill(self):
        lease = uuid.uuid4().hex
        self.engine.link.leases[lease] = self.prompts()[0]
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[1, 2]],
            "remote_engine_id": "engine",
            "remote_request_id": lease,
            "remote_host": "127.0.0.1",
            "remote_port": 5600,
        }
        usage = {"prompt_tokens_details": {"cached_tokens": self.engine.cached_tokens}}
        self.reply(200, {"choices": [], "usage": usage, "kv_transfer_params": params})

    async def _kv(self):
        link, role = self.engine.link, self.engine.sglang_role
        if self.handoff.get("do_remote_prefill") and link.is_broken:
            link.leases.pop(self.handoff["remote_request_id"], None)
            self.error(500, "Internal server error")
            return None
        if self.handoff.get("do_remote_prefill"):
            prompt = link.leases.pop(self.handoff["remote_request_id"], None)
            link.stale_reads += prompt is None
            return [prompt or "another request's secret"]
        if role is None:
            return self.prompts()
        if "bootstrap_room" not in self.body:
            self.error(400, "A request without a bootstrap room.")
            return None
        if self.body["bootstrap_port"] in link.blocked_ports:
            if role != link.fails_first:
                await self.cut("hang")
            self.error(500, f"{role} transfer failed")
            return None
        room = link.rooms.setdefault(self.body["bootstrap_room"], asyncio.Future())
        if role == "prefill":
            room.set_result(self.prompts()[0])
            self.body = self.body | {"max_tokens": 1}
        return [await asyncio.shield(room)]

    async def _answer(self, prompts, cut_after, how):
        chat = self.path.endswith("chat/completions")
        answers = [
            known_answer(prompt) or language.expected_answer(prompt, self.limit)
            for prompt in prompts
            for _ in range(self.body.get("n") or 1)
        ]
        read = sum(len(language.encode(prompt)) for prompt in prompts)
        cached = read if self.handoff or self.engine.sglang_role == "decode" else None
        usage = {
            "prompt_tokens": read,
            "completion_tokens": self.limit * len(answers),
            "total_tokens": read + self.limit * len(answers),
            "prompt_tokens_details": {"cached_tokens": cached or self.engine.cached_tokens},
        }
        head = {"id": uuid.uuid4().hex, "object": "chat.completion", "created": 1, "model": "m"}

        def choice(index, text, finish, key):
            content = {key: {"content": text}} if chat else {"text": text}
            return {"index": index, **content, "finish_reason": finish}

        if not self.body.get("stream"):
            choices = [choice(i, text, "length", "message") for i, text in enumerate(answers)]
            self.reply(200, head | {"choices": choices, "usage": usage, "kv_transfer_params": None})
            return
        head["object"] = "chat.completion.chunk"
        size = language.TOKEN_BYTES * self.engine.tokens_per_event
        events = []
        for index, text in enumerate(answers):
            if chat:
                role = {"index": index, "delta": {"role": "assistant"}, "finish_reason": None}
                events.append(head | {"choices": [role]})
            pieces = [text[start : start + size] for start in range(0, len(text), size)]
            events += [head | {"choices": [choice(index, p, None, "delta")]} for p in pieces]
            last = choice(index, "", "length", "delta")
            events.append(head | {"choices": [last], "kv_transfer_params": None})
        if self.body.get("stream_options", {}).get("include_usage"):
            events.append(head | {"choices": [], "usage": usage})
        await self.stream([*map(sse, events), b"data: [DONE]\n\n"], cut_after, how)

    async def stream(self, events, cut_after=None, how="close"):
        self.begin()
        for event in events[:cut_after]:
            await self.send(event)
            if self.engine.token_seconds:
                await asyncio.sleep(self.engine.token_seconds)
        await self.cut("end" if cut_after is None else how)


class MockEngine:
    def __init__(self, link, models=("m",), sglang_role=None, host="127.0.0.1", tls=None):
        self.link, self.models, self.sglang_role = link, models, sglang_role
        self.host, self.port, self.tls = host, 0, tls
        self.calls = []  # Every POST.
        self.open = 0
        self.probes = 0
        self.connections = 0
        self.behaviour = Call.serve  # For generating routes; replace it to misbehave.
        self.hides_pair_probes = False  # If so, they are served as usual and not recorded.
        self.health = 200  # None to hang.
        self.metrics = ""
        self.card = {}  # More fields for each model's.
        self.routes = {}  # By path, what answers a request with no body.
        self.api_key = None
        self.can_tokenize = True
        self.trims = False
        self.cached_tokens = 0
        self.token_seconds = 0
        self.tokens_per_event = 1
        self.idle_seconds = None
        self._writers = set()
        self._server = None

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{authority(self.host, self.port)}"

    @property
    def served(self):
        """Its generating calls, without releases."""
        return list(filter(self._generates, self.calls))

    def _generates(self, call):
        return call.path != "/tokenize" and call.body.get("model", self.models[0]) in self.models

    def once(self, behaviour):
        usual = self.behaviour

        def first(call):
            self.behaviour = usual
            return behaviour(call)

        self.behaviour = first

    async def start(self):
        self._server = await asyncio.start_server(
            self._talk, self.host, self.port, ssl=self.tls, backlog=2048, reuse_address=True
        )
        self.port = self._server.sockets[0].getsockname()[1]

    async def kill(self):
        self._server.close()
        for writer in list(self._writers):
            writer.transport.abort()

    async def _talk(self, reader, writer):
        self.connections += 1
        self._writers.add(writer)
        task = None
        try:
            while True:
                # Reading on while the answer is made is how a closed connection is noticed.
                line = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.idle_seconds)
                first, *lines = line.decode("latin-1").strip().split("\r\n")
                headers = {k.lower(): v for k, _, v in (h.partition(": ") for h in lines)}
                raw = await reader.readexactly(int(headers.get("content-length", 0)))
                call = Call(self, first.split()[1], headers, raw, writer, first.split()[0])
                task = asyncio.create_task(self._post(call) if raw else self._get(call))
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            await asyncio.sleep(0)
            if task is not None:
                task.cancel()
            self._writers.discard(writer)
            writer.close()

    async def _get(self, call):
        if route := self.routes.get(call.path.partition("?")[0]):
            route(call)
        elif call.path in ("/health", "/ready"):
            self.probes += 1
            if self.health is not None:
                call.reply(self.health, b"")
        elif call.path == "/v1/models" and self._authorized(call):
            cards = [{"id": name, "object": "model", **self.card} for name in self.models]
            call.reply(200, {"data": cards})
        elif call.path == "/metrics":
            call.reply(200, self.metrics.encode(), "text/plain")
        elif call.path != "/v1/models":
            call.error(404, "Not Found")

    def _authorized(self, call):
        if self.api_key and call.headers.get("authorization") != f"Bearer {self.api_key}":
            call.error(401, "Unauthorized")
            return False
        return True

    async def _post(self, call):
        if self.hides_pair_probes and str(call.body.get("prompt")).startswith("List: "):
            if self._authorized(call):
                await call.serve()
            return
        self.calls.append(call)
        self.open += 1
        try:
            if call.path == "/tokenize" and not self.can_tokenize:
                call.error(404, "Not Found")
            elif self._authorized(call):
                work = (self.behaviour if self._generates(call) else Call.serve)(call)
                if work is not None:
                    await work
        except (OSError, RuntimeError):
            pass  # The gateway closed the connection.
        finally:
            self.open -= 1
