"""What the scheduler's half of the connector tells each worker's half, and what it hears back."""

from dataclasses import dataclass, field

from kvtransfer.handle import Handle, Transfer
from kvtransfer.params import RemoteKv

Tables = tuple[list[int], ...]  # A request's blocks in each of vLLM's cache groups.


@dataclass(frozen=True)
class Save:
    """This step completes a prompt: copy it to the wire pool and offer it."""

    request_id: str
    tables: Tables
    num_tokens: int
    content: bytes


@dataclass(frozen=True)
class Withdraw:
    """Nobody will get the handle of this saved prompt."""

    request_id: str


@dataclass(frozen=True)
class Finish:
    """The request of a saved prompt has ended. Only now may vLLM hear that it was sent."""

    request_id: str


@dataclass(frozen=True)
class Expect:
    """A request has come with remote KV: renew its leases while it waits."""

    request_id: str
    remote: RemoteKv


@dataclass(frozen=True)
class Abandon:
    """The expected KV will not be read: release it."""

    request_id: str
    awaited: bool = False  # Whether vLLM holds the request's blocks until it hears of the load.


@dataclass(frozen=True)
class Load:
    request_id: str
    tables: Tables
    num_tokens: int
    skip_tokens: int
    content: bytes


@dataclass(frozen=True)
class Fail:
    """Report this load as failed. vLLM lets only a worker fail a request."""

    request_id: str
    reason: str


Operation = Save | Withdraw | Finish | Expect | Abandon | Load | Fail


@dataclass
class Report:
    """One worker's news of one step."""

    offered: dict[str, Handle | None] = field(default_factory=dict)  # None if the copy failed.
    sent: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)  # Failures included.
    failed: set[str] = field(default_factory=set)
    # By request, then by table: where the blocks begin that a load filled whole.
    first_blocks: dict[str, dict[int, int]] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    expired: int = 0
