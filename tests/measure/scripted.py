"""An OpenAI endpoint, on the test's own event loop, that answers as it is told."""

import asyncio
import contextlib
import json
import threading

DONE = "data: [DONE]\n\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
PROBE_TOKENS = 2


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def token(text=" cat", finish=None):
    return event(choices=[{"delta": {"content": text}, "finish_reason": finish}])


def usage(prompt, completion):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


def chunk(text):
    return b"%x\r\n%b\r\n" % (len(text.encode()), text.encode())


def streamed(*events):
    return STREAM_HEAD + b"".join(map(chunk, events)) + chunk("")


def plain(status, body="{}"):
    return f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def text_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][0]["content"]


def tokens_of(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def whole_answer(body, tokens_per_word=1, template=0):
    prompt = round(len(text_of(body).split()) * tokens_per_word) + template
    text = " cat" * (tokens_of(body) - 1)
    return streamed(token(text), token(finish="length"), usage(prompt, tokens_of(body)), DONE)


class Scripted:
    """`script(path, body)` gives bytes, or pieces: bytes, seconds to wait, or None to hang up.

    Unless `scripts_probes`, the client's first short requests get a good answer. `pages` holds
    the text, or a function that gives it, for each GET.
    """

    def __init__(self, script=None, scripts_probes=False, tls=None, pages=None):
        self.script = script or (lambda path, body: whole_answer(body))
        self.scripts_probes = scripts_probes
        self.bodies, self.heads = [], []
        self.inflight = self.most_inflight = 0
        self.pages = {"/v1/models": '{"data": [{"id": "listed"}]}'} | (pages or {})
        self.key = None
        self._tls = tls

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls)
        scheme = "https" if self._tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    @contextlib.contextmanager
    def in_background(self):
        """For a command that runs an event loop of its own."""
        with asyncio.Runner() as runner:
            runner.run(self.__aenter__())
            ended = asyncio.Event()
            thread = threading.Thread(target=runner.run, args=[ended.wait()])
            thread.start()
            try:
                yield self
            finally:
                runner.get_loop().call_soon_threadsafe(ended.set)
                thread.join()
                self._server.close()

    async def _serve(self, reader, writer):
        ended = (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while await self._answer(reader, writer):
                pass

    async def _answer(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.heads.append(head)
        length = int((head.partition("content-length: ")[2] or "0").split()[0])
        sent = await reader.readexactly(length)
        if self.key and f"Bearer {self.key}\r" not in head:
            writer.write(plain(401))
            return True
        if head.startswith("GET"):
            page = self.pages.get(head.split()[1])
            writer.write(plain(200, page() if callable(page) else page) if page else plain(404))
            return True
        body = json.loads(sent)
        is_probe = tokens_of(body) == PROBE_TOKENS
        if not is_probe:
            self.bodies.append(body)
        if is_probe and not self.scripts_probes:
            pieces = whole_answer(body)
        else:
            pieces = self.script(head.split()[1], body)
        self.inflight += 1
        self.most_inflight = max(self.most_inflight, self.inflight)
        try:
            for piece in [pieces] if isinstance(pieces, bytes) else pieces:
                if piece is None:
                    return False
                writer.write(piece) if isinstance(piece, bytes) else await asyncio.sleep(piece)
        finally:
            self.inflight -= 1
        return True
