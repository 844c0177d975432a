import pytest

from pdrouter.routing.events import Probe, WorkerReport
from pdrouter.routing.types import Fault, Role, WorkerSpec
from pdrouter.routing.worker import Worker


@pytest.mark.parametrize("loss", [Probe.REFUSED, Probe.STALLED, Fault.UNREACHABLE])
def test_a_lost_worker_no_longer_counts_other_gateways_requests(loss):
    worker = Worker(WorkerSpec("w", Role.BOTH, "x"))
    worker.note_report(WorkerReport("w", Probe.HEALTHY, requests=2), 0.0)
    assert worker.depth == 2
    if isinstance(loss, Fault):
        worker.note_fault(loss, 1.0)
    else:
        worker.note_report(WorkerReport("w", loss), 1.0)
    assert worker.depth == 0
