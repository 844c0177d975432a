"""How a call to a server can fail."""

from enum import Enum, auto


class Failure(Enum):
    UNREACHABLE = auto()  # No connection, so the server never saw the request.
    ERROR = auto()  # Its reply broke the protocol, or a limit.
    LOST = auto()  # The connection ended before the reply did.
    TIMEOUT = auto()
    STALE = auto()  # A deadline or an idle connection ran out; the server is not at fault.
    NO_SOCKET = auto()  # This process has run out of them.


class FetchFailed(Exception):
    def __init__(self, kind: Failure, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind
