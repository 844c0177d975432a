"""Files each ended request and each failed leg: in the metrics, the log and the recent list.

A request's usage and its line in the access log wait for its GPU time, which the dispatcher tells.
"""

import asyncio
import json
import logging
import re
from collections import deque

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.protocol.admin import RECENT_REQUESTS
from pdrouter.gateway.telemetry.metrics import Metrics
from pdrouter.gateway.telemetry.record import Record
from pdrouter.gateway.telemetry.recorder import Recorder
from pdrouter.gateway.telemetry.usage import Ledger
from pdrouter.logs import ACCESS_LOGGER
from pdrouter.routing.events import Billed
from pdrouter.routing.types import Fault, Leg, Mode, Role

REFUSALS = (Fault.REJECTED, Fault.DECLINED, Fault.TOO_LONG)  # Nothing is wrong with the worker.
BILL_SECONDS = 5.0  # It never comes if the leader dies first.
PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)

log = logging.getLogger(__name__)
access_log = logging.getLogger(ACCESS_LOGGER)


class Telemetry:
    def __init__(self, metrics: Metrics, dispatch: Dispatch, placement: Mode) -> None:
        self.metrics = metrics
        self.recorder: Recorder | None = None
        self.recent: deque[Record] = deque(maxlen=RECENT_REQUESTS)
        self.ledger = Ledger()
        metrics.registry.register(self.ledger)
        self.unbilled: dict[int, Record] = {}  # By job.
        self._now = asyncio.get_running_loop().time
        self._next_sweep = 0.0
        self._dispatch = dispatch
        self._placement = placement

    def file(self, record: Record) -> None:
        self.recent.append(record)
        self.metrics.count_request(record)
        self._settle(record)

    def expect_bill(self, job: int, record: Record) -> None:
        self.unbilled[job] = record
        record.awaited += 1

    def note_bill(self, bill: Billed) -> None:
        if (record := self.unbilled.pop(bill.job, None)) is not None:
            record.add_bill(bill.gpu_seconds)
            self._settle(record)

    def tick(self) -> None:
        if (now := self._now()) >= self._next_sweep:
            self._next_sweep = now + 1
            self.forgo_bills(now - BILL_SECONDS)

    def forgo_bills(self, ended_by: float) -> None:
        for job in [job for job, record in self.unbilled.items() if 0 < record.ended <= ended_by]:
            self._settle(self.unbilled.pop(job))

    def _settle(self, record: Record) -> None:
        record.awaited -= 1
        if not record.awaited:
            self._account(record)

    def _account(self, record: Record) -> None:
        if record.tenant and (record.usage or record.status == 429 or _has_gpu_time(record)):
            ledger, model = self.ledger, record.model
            row = ledger.rows.get((record.tenant, model)) if model else None
            (row or ledger.row(record.tenant, self.metrics.listed_model(record))).count(record)
        if access_log.isEnabledFor(logging.INFO):
            fields = record.summary()
            text = " ".join(f"{key}={_word(it)}" for key, it in fields.items() if it is not None)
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


def _has_gpu_time(record: Record) -> bool:
    return record.gpu_seconds is not None and any(record.gpu_seconds.values())


def _word(value: object) -> object:
    """A client's or an operator's text can neither end the line nor pose as another field."""
    if isinstance(value, str) and PLAIN.fullmatch(value):
        return value
    return json.dumps(value, separators=(",", ":"))
