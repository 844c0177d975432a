"""Steps that the tests of the page, the command and the status share."""

from pdrouter.config.settings import PoolSettings, WorkerEntry
from pdrouter.routing.types import Role
from tests.support.processes import wait_until


def named_pool(name, role, engine, worker):
    return PoolSettings(name, [WorkerEntry(engine.url, worker)], Role(role))


def status_after(front, requests):
    """A request is filed just after its last byte is sent."""

    def filed():
        status = front.http.get("/admin/status").json()
        return len(status["decisions"]) >= requests and status

    return wait_until(filed, what=f"{requests} decisions")
