"""The parts of the gateway that an exchange works with."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Handoff
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.protocol.errors import MAX_ERROR_BYTES
from pdrouter.gateway.protocol.request import Envelope
from pdrouter.gateway.proxy.ids import IdGenerator
from pdrouter.gateway.tasks import Tasks
from pdrouter.gateway.telemetry.log import Telemetry
from pdrouter.http.budget import ByteBudget
from pdrouter.http.errors import FetchFailed

if TYPE_CHECKING:
    from pdrouter.gateway.telemetry.spans import Tracer

RELEASE_SECONDS = 10.0


@dataclass(slots=True)
class Context:
    limits: Limits
    dispatch: Dispatch
    registry: Registry
    telemetry: Telemetry
    tasks: Tasks
    replies: ByteBudget  # What workers have sent, and clients have not taken.
    tracer: "Tracer | None" = None
    ids: IdGenerator = field(default_factory=IdGenerator)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def release(
        self, via: str | None, handoff: Handoff, handle: object, envelope: Envelope
    ) -> None:
        if via is None:
            self.telemetry.metrics.unclaimed_kv["held"] += 1
        else:
            self.tasks.spawn(self._release(self.registry.endpoints[via], handoff, handle, envelope))

    async def _release(
        self, via: WorkerEndpoint, handoff: Handoff, handle: object, envelope: Envelope
    ) -> None:
        api, message = via.server.dialect.release(replace(handoff, decode=via.peer), handle)
        headers, body = via.server.encode(message, envelope)
        try:
            reply = await via.server.pool.fetch(
                api, headers, body, RELEASE_SECONDS, MAX_ERROR_BYTES
            )
            freed = reply.status == 404
        except FetchFailed:
            freed = False
        self.telemetry.metrics.unclaimed_kv["released" if freed else "held"] += 1
