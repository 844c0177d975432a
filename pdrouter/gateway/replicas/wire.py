"""What crosses the link between two processes: never a prompt, a key or a time by a clock.

Unknown fields are ignored, so a new one needs only a default. A new message, or a new value of an
enum, needs a new `PROTOCOL`. `Standing` tells that number, so it must stay readable by all.
"""

from msgspec import Raw, Struct

from pdrouter.gateway.dispatch.hub import Told
from pdrouter.gateway.fleet.edits import Edits
from pdrouter.routing.events import Action, Message, WorkerReport
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.types import Speeds
from pdrouter.routing.worker import Health

PROTOCOL = 2
UNLISTED = 1 << 30


class Standing(Message, frozen=True):
    """A process's account of itself: to whoever dials it, to its leader, and after each change."""

    protocol: int = 0
    node: str = ""  # This process.
    replica: str = ""
    process: int = 0  # Only the first of a replica's can be dialled by other replicas.
    position: int = UNLISTED  # In the list of replicas.
    starting: bool = False
    stopping: bool = False
    leads: int = 0  # How many processes it decides for, itself included.
    healthy: frozenset[str] = frozenset()  # The URLs that it reaches, if it leads.

    @property
    def fitness(self) -> tuple[bool, bool]:
        """A leader gives way to a follower with less."""
        return self.stopping, self.process > 0

    @property
    def rank(self) -> tuple[object, ...]:
        """The least leads. A larger group outranks a smaller, so that few have to move."""
        return self.starting, self.fitness, -self.leads, self.position, self.process, self.node


class Listing(Struct, frozen=True):
    """A server as a follower has it."""

    url: str
    dialect: str
    workers: list[str]  # By rank.
    draining: bool
    unreachable: bool


class Listed(Message, frozen=True):
    servers: list[Listing]
    settings: dict[str, str]  # Those that the leader's override, for the status to compare.


class Joined(Message, frozen=True):
    """All of this follower's open jobs have been sent."""


class Edited(Message, frozen=True):
    edits: Edits


class Beat(Message, frozen=True):
    heard: tuple[str, ...] = ()  # The URLs that have sent this follower something since its last.
    models_in_doubt: bool = False


class Ack(Message, frozen=True):
    pass


class Declined(Message, frozen=True):
    job: int


class WorkerState(Struct, frozen=True):
    name: str
    health: Health
    has_reported: bool
    breaker_open: bool
    report: WorkerReport
    cache_hit_rate: float
    transfer_seconds: float
    discovered: dict[str, str | int]
    speeds: Speeds


class ServerState(Struct, frozen=True):
    url: str
    name: str
    dialect: str
    workers: list[WorkerState]
    reached: bool  # Not if its last poll got no answer at all.
    losses: int
    problem: str | None
    started: float | None  # As the worker tells it. It is only compared with itself.
    cards: bytes | None = None  # As JSON, if they have changed.
    stall: str | None = None  # Its cause.
    caches_prefixes: bool = True


class State(Message, frozen=True):
    """What has changed at the leader, which is all that an heir needs."""

    servers: tuple[ServerState, ...] = ()
    whole: bool = False  # Whether these are all of its servers.
    pairs: Pairs | None = None
    members: dict[str, str] | None = None  # Each process's replica.


class Ask(Message, frozen=True):
    number: int
    name: str
    body: Raw


class Answer(Message, frozen=True):
    number: int
    body: Raw
    error: tuple[int, str, str] | None = None  # The status, code and message.


Frame = (
    Told
    | list[Action]
    | Standing
    | Listed
    | Joined
    | Edited
    | Beat
    | Ack
    | Declined
    | State
    | Ask
    | Answer
)
