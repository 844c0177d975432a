"""What discovery reads of a pod, and the worker that it stands for."""

from collections.abc import Sequence

from msgspec import Struct, field

from pdrouter.config.settings import PoolSettings, WorkerEntry
from pdrouter.net import authority
from pdrouter.routing.types import Role

POOL_LABEL = "pdrouter/pool"
ROLE_LABEL = "pdrouter/role"
REVISION_LABEL = "pdrouter/revision"
TOPOLOGY_PREFIX = "topology.pdrouter/"
ZONE_LABEL = "topology.kubernetes.io/zone"
PORT_NAME = "http"


class Refused(Exception):
    """The API server answered with an error."""

    def __init__(self, message: str, retry_after_seconds: int = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class _Part(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Part, frozen=True):
    name: str
    labels: dict[str, str] = {}
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None


class ContainerPort(_Part, frozen=True):
    container_port: int
    name: str = ""


class Container(_Part, frozen=True):
    ports: list[ContainerPort] = []


class Spec(_Part, frozen=True):
    node_name: str = ""
    containers: list[Container] = []


class Condition(_Part, frozen=True):
    type: str
    status: str


class Status(_Part, frozen=True):
    phase: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: list[Condition] = []


class Pod(_Part, frozen=True):
    metadata: Metadata
    spec: Spec = field(default_factory=Spec)
    status: Status = field(default_factory=Status)

    @property
    def holds_address(self) -> bool:
        """A pod that has ended stays listed with its address, which another may get."""
        return bool(self.status.pod_ip) and self.status.phase not in ("Succeeded", "Failed")

    @property
    def serves(self) -> bool:
        """A pod that is being deleted stays Ready until its containers stop."""
        is_ready = Condition("Ready", "True") in self.status.conditions
        return is_ready and self.holds_address and self.metadata.deletion_timestamp is None


def member_for(
    pod: Pod, pools: Sequence[PoolSettings], default_port: int
) -> tuple[PoolSettings, WorkerEntry]:
    """Raises ValueError if the pod's labels are wrong."""
    labels = pod.metadata.labels
    pool = _pool_named(labels.get(POOL_LABEL), pools)
    ports = (port for container in pod.spec.containers for port in container.ports)
    port = next((port.container_port for port in ports if port.name == PORT_NAME), default_port)
    url = f"{pool.scheme}://{authority(pod.status.pod_ip, port)}"
    role, revision = _role(labels.get(ROLE_LABEL)), labels.get(REVISION_LABEL) or None
    return pool, WorkerEntry(url, pod.metadata.name, role, _topology(pod), revision=revision)


def _pool_named(name: str | None, pools: Sequence[PoolSettings]) -> PoolSettings:
    if not name:
        raise ValueError(f"it has no label {POOL_LABEL}")
    if not pools:
        return PoolSettings(name)
    # Guessing the engine of a pool that the file forgot would send it requests it cannot read.
    for pool in pools:
        if pool.name == name:
            return pool
    raise ValueError(f"the fleet file has no pool {name!r}. Add one, or mend {POOL_LABEL}")


def _role(label: str | None) -> Role | None:
    try:
        return Role(label.lower()) if label else None
    except ValueError:
        raise ValueError(f"{ROLE_LABEL} is {label!r}, not one of {', '.join(Role)}") from None


def _topology(pod: Pod) -> dict[str, str]:
    labels = pod.metadata.labels
    places = {"node": pod.spec.node_name, "zone": labels.get(ZONE_LABEL, "")}
    for label, value in labels.items():
        if label.startswith(TOPOLOGY_PREFIX):
            places[label.removeprefix(TOPOLOGY_PREFIX)] = value
    return {level: place for level, place in places.items() if place}
