"""Whether there are file descriptors for one more request, so that none is begun in vain."""

from collections.abc import Sized

from pdrouter.gateway.fleet.registry import Registry
from pdrouter.net import raise_open_files

SPARE = 64  # For the process's own files, and for clients that are to be refused.
PER_SERVER = 2  # For its probes.


class Descriptors:
    def __init__(self, registry: Registry, exchanges: Sized) -> None:
        self.clients: Sized = ()
        self.limit = raise_open_files()
        self._registry = registry
        self._exchanges = exchanges

    def admit_a_request(self) -> bool:
        registry, legs_at_once = self._registry, 1
        for dialect in registry.dialects.values():
            if dialect.abilities.legs_together:
                legs_at_once = 2
        legs = legs_at_once * (len(self._exchanges) + 1)
        return len(self.clients) + legs + PER_SERVER * len(registry.servers) + SPARE <= self.limit

    def nearly_out(self) -> bool:
        """If so, idle connections are worth less than their descriptors."""
        upstream = sum(len(server.pool.connections) for server in self._registry.servers.values())
        return len(self.clients) + upstream + SPARE > self.limit or not self.admit_a_request()
