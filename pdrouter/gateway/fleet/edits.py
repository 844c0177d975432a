"""What the admin API has done to the fleet, by each server's URL. Replicas pass these on."""

from msgspec import Struct

from pdrouter.config.settings import WorkerEntry
from pdrouter.routing.types import Role


class NewWorker(WorkerEntry, frozen=True, kw_only=True, omit_defaults=True):
    pool: str


class Edit(Struct, frozen=True, omit_defaults=True):
    """An edit that is undone stays, blank, so that no replica brings the old one back."""

    version: int = 0  # Of two edits to one server, the higher holds.
    added: NewWorker | None = None
    removed: bool = False
    role: Role | None = None
    draining: bool | None = None  # With None, the fleet file says.


Edits = dict[str, Edit]
