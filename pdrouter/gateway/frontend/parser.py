"""Turns a client's bytes into requests. No I/O, and the result does not depend on the reads."""

from collections import deque
from urllib.parse import unquote_to_bytes

import httptools

from pdrouter.gateway.protocol.errors import ApiError

MAX_HEAD_BYTES = 64 * 1024  # The target, the headers and the trailers together.
PERCENT = ord("%")


class Request:
    """It fills as its bytes arrive."""

    __slots__ = (
        "body",
        "complete",
        "error",
        "has_head",
        "headers",
        "is_http_1_1",
        "keep_alive",
        "method",
        "path",
        "query",
    )

    def __init__(self) -> None:
        self.method = self.path = self.query = b""
        self.headers: dict[bytes, bytes] = {}  # With lower-case names.
        self.body = bytearray()
        self.is_http_1_1 = True
        self.has_head = self.complete = self.keep_alive = False
        self.error: ApiError | None = None  # Why the rest of it, and the connection, is unreadable.


class RequestParser:
    def __init__(self) -> None:
        self.requests: deque[Request] = deque()  # The reader takes them from the left.
        self._request: Request | None = None  # The one that is arriving.
        self._url = b""
        self._head_bytes = 0
        self._bytes_without_progress = 0
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

    def feed(self, data: bytes) -> None:
        while data and self._parser is not None:
            # A header reaches us only once it is whole, so an endless one has to be counted here.
            self._bytes_without_progress += len(data)
            try:
                self._parser.feed_data(data)
                if self._bytes_without_progress > MAX_HEAD_BYTES:
                    self._fail(_too_large())
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._fail(cause if isinstance(cause, ApiError) else _malformed(error))

    def close(self) -> None:
        self._parser = None  # It refers back to us; without it, no garbage collection is needed.

    def _fail(self, error: ApiError) -> None:
        if self._request is None:
            self.on_message_begin()
        assert self._request is not None
        self._request.error, self._request.keep_alive = error.with_traceback(None), False
        self.close()

    def _decline_upgrade(self) -> bytes:
        """The parser stops at an offer to upgrade. This head has a new one read the body."""
        assert self._request is not None
        self._parser = httptools.HttpRequestParser(self)
        head = b"POST / HTTP/1.1\r\n" if self._request.keep_alive else b"POST / HTTP/1.0\r\n"
        for name in (b"content-length", b"transfer-encoding"):
            if (value := self._request.headers.get(name)) is not None:
                head += b"%b: %b\r\n" % (name, value)
        return head + b"\r\n"

    # What httptools calls. After the head, the headers that it reports are trailers.

    def on_message_begin(self) -> None:
        if self._request is None:
            self._request, self._url, self._head_bytes = Request(), b"", 0
            self.requests.append(self._request)

    def on_url(self, url: bytes) -> None:
        self._url += url
        self._head_bytes += len(url)
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _too_large()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _too_large()
        request = self._request
        if request is not None and not request.has_head:
            request.headers[name.lower()] = value.strip(b" \t")

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        assert request is not None
        assert parser is not None
        self._bytes_without_progress = 0
        if request.has_head:
            return
        version = parser.get_http_version()
        if version not in ("1.1", "1.0"):
            raise ApiError(505, "unsupported_version", "Use HTTP/1.1.")
        try:
            url = httptools.parse_url(self._url)
        except httptools.HttpParserInvalidURLError:
            raise _malformed("Invalid URL") from None
        path, request.query = url.path or b"/", url.query or b""
        request.path = unquote_to_bytes(path) if PERCENT in path else path
        request.method, request.is_http_1_1 = parser.get_method(), version == "1.1"
        request.keep_alive = request.is_http_1_1 and parser.should_keep_alive()
        request.has_head = True

    def on_body(self, body: bytes) -> None:
        assert self._request is not None
        self._request.body += body
        self._bytes_without_progress = 0

    def on_message_complete(self) -> None:
        assert self._request is not None
        assert self._parser is not None
        if not self._parser.should_upgrade():
            self._request.complete = True
            self._request, self._bytes_without_progress = None, 0


def _too_large() -> ApiError:
    message = f"The request's headers exceed {MAX_HEAD_BYTES} bytes."
    return ApiError(431, "headers_too_large", message)


def _malformed(cause: object) -> ApiError:
    return ApiError(400, "malformed_request", f"The request is not valid HTTP: {cause}.")
