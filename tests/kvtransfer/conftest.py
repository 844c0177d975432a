import os

import pytest

from kvtransfer import KvAgent
from tests.kvtransfer.peers import RemoteSender


@pytest.fixture(params=os.environ.get("KVTRANSFER_TEST_TRANSPORTS", "tcp,ucx,ucx/tcp").split(","))
def transport(request, monkeypatch):
    """`ucx/tcp` is UCX kept to its TCP lane, as between hosts without RDMA."""
    name, _, lane = request.param.partition("/")
    if lane:
        monkeypatch.setenv("UCX_TLS", lane)
    return name


@pytest.fixture
async def agents():
    """Starts agents, with patience enough for a loaded machine, and closes them afterwards."""
    started = []

    async def start(kv_format, pool, transport="tcp", **options):
        agent = KvAgent(kv_format, pool, transport=transport, **{"stall_seconds": 60, **options})
        await agent.start()
        started.append(agent)
        return agent

    yield start
    for agent in reversed(started):
        await agent.close()


@pytest.fixture
async def remote_senders():
    started = []

    async def start(transport, **options):
        started.append(await RemoteSender.start(transport, **options))
        return started[-1]

    yield start
    for sender in started:
        await sender.kill()
