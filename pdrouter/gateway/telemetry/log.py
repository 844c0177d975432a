"""Files each ended request and each failed leg: in the metrics, the log and the recent list."""

import logging
from collections import deque

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.protocol.admin import RECENT_REQUESTS
from pdrouter.gateway.telemetry.metrics import Metrics
from pdrouter.gateway.telemetry.record import Record
from pdrouter.logs import ACCESS_LOGGER
from pdrouter.routing.types import Fault, Leg, Mode, Role

REFUSALS = (Fault.REJECTED, Fault.DECLINED, Fault.TOO_LONG)  # Nothing is wrong with the worker.

log = logging.getLogger(__name__)
access_log = logging.getLogger(ACCESS_LOGGER)


class Telemetry:
    def __init__(self, metrics: Metrics, dispatch: Dispatch, placement: Mode) -> None:
        self.metrics = metrics
        self.recent: deque[Record] = deque(maxlen=RECENT_REQUESTS)
        self._dispatch = dispatch
        self._placement = placement

    def file(self, record: Record) -> None:
        self.recent.append(record)
        self.metrics.count_request(record)
        if access_log.isEnabledFor(logging.INFO):
            fields = record.summary()
            text = " ".join(f"{key}={value}" for key, value in fields.items() if value is not None)
            access_log.info("%s", text, extra={"fields": fields})

    def note_fault(self, request_id: str, leg: Leg, fault: Fault) -> None:
        self.metrics.count_fault(leg, fault)
        # The worker's own words are left out: they can quote the prompt.
        if fault not in REFUSALS and not self._is_plain_replica(leg, fault):
            fields = {
                "request_id": request_id,
                "phase": leg.phase,
                "worker": leg.worker,
                "fault": fault,
            }
            log.warning(
                "request %s: %s leg on %r: %s",
                request_id,
                leg.phase,
                leg.worker,
                fault.value,
                extra={"fields": fields},
            )

    def _is_plain_replica(self, leg: Leg, fault: Fault) -> bool:
        """Routing may try a split on any `both` worker, which need not have a KV connector."""
        worker = self._dispatch.workers[leg.worker]
        optional = self._placement is Mode.AUTO and worker.spec.role is Role.BOTH
        return optional and fault is Fault.NO_HANDOFF
