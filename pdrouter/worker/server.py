"""Starts one worker and runs it until a signal."""

import gc
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType

import prometheus_client
import uvicorn
import uvloop

from kvtransfer import KvAgent, KvTransferError
from pdrouter import net
from pdrouter.errors import UsageError
from pdrouter.worker.api.app import Api
from pdrouter.worker.api.exchange import TransportProtocol
from pdrouter.worker.engine.core import Engine
from pdrouter.worker.engine.kv_connector import KvConnector
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.model import Model
from pdrouter.worker.engine.scheduler import CacheWatcher, Scheduler
from pdrouter.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # Longer than clients keep idle connections, so that they close first.
SHUTDOWN_SECONDS = 1


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine, ready_line: str) -> None:
        super().__init__(config)
        self._engine = engine
        self._ready_line = ready_line

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except OSError as error:  # Two processes can bind one port; only one can listen on it.
            raise UsageError(f"cannot listen: {error.strerror}. Pass another --port.") from None
        log.info("%s", self._ready_line)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, this does not raise the signal again afterwards.
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.stop("the worker is shutting down. Try another worker.")
        await super().shutdown(sockets)


def serve(settings: WorkerSettings) -> None:
    if settings.transport == "auto":
        # System V segments are open to the user's group. NIXL's options can leave out only TCP.
        os.environ.setdefault("UCX_TLS", "^tcp,sysv")
    with net.bind(settings.host, settings.port) as sock:
        gc.disable()  # Loading makes millions of objects, and nearly all of them stay.
        model = _load(settings)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        gc.collect()
        gc.freeze()  # Or each full collection walks the model's objects between two tokens.
        gc.enable()
        try:
            uvloop.run(_serve(settings, model, sock))
        finally:
            model.runner.close()


def _load(settings: WorkerSettings) -> Model:
    if settings.emulate is not None:
        from pdrouter.worker.emulated.runner import load_emulated

        return load_emulated(settings, settings.emulate)
    from pdrouter.worker.checkpoint import fetch

    folder = fetch(settings.model, settings.revision)
    log.info("Loading torch and transformers")
    from pdrouter.worker.torch_runner.loading import load_real

    return load_real(settings, folder)


async def _serve(settings: WorkerSettings, model: Model, sock: socket.socket) -> None:
    async with _publisher(settings, sock.getsockname()[0]) as watcher:
        await _serve_requests(settings, model, sock, watcher)


@asynccontextmanager
async def _publisher(settings: WorkerSettings, address: str) -> AsyncIterator[CacheWatcher | None]:
    endpoint, replay_endpoint = settings.event_endpoints(address)
    if endpoint is None:
        yield None
        return
    from pdrouter.worker.engine.kv_events import Publisher

    publisher = Publisher(endpoint, replay_endpoint, settings.block_size)
    try:
        yield publisher
    finally:
        await publisher.close()


async def _serve_requests(
    settings: WorkerSettings, model: Model, sock: socket.socket, watcher: CacheWatcher | None
) -> None:
    agent = await _start_agent(settings, model)
    max_running = settings.max_num_seqs or model.max_running
    scheduler = Scheduler(
        model.blocks,
        settings.block_size,
        max_running,
        model.prefill_budget,
        watcher,
        model.window_tokens,
        [kv_format.window for kv_format in model.kv_formats if kv_format.window],
    )
    about = {
        "role": settings.role,
        "emulated": str(model.emulates is not None).lower(),
        "profile": model.emulates.name if model.emulates else "",
    }
    metrics = Metrics(settings.served_name, scheduler, agent, about)
    recomputes = settings.kv_load_failure_policy == "recompute"
    connector = KvConnector(agent, metrics, recomputes, settings.engine_version)
    engine = Engine(
        scheduler,
        model.runner,
        connector,
        metrics,
        settings.max_num_queued_reqs,
        model.request_seconds,
    )
    config = uvicorn.Config(
        Api(settings, model, engine, metrics),
        http=TransportProtocol,
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    ready_line = (
        f"{'Emulated worker' if model.emulates else 'Worker'} ready at "
        f"http://{net.authority(settings.host, settings.port)}: role {settings.role}, "
        f"model {settings.served_name}, {settings.kv_dtype} KV over {agent.transport_name}"
    )
    try:
        await Server(config, engine, ready_line).serve([sock])
    finally:
        await connector.close()


async def _start_agent(settings: WorkerSettings, model: Model) -> KvAgent:
    # An emulated block is a few bytes, not worth UCX's start-up time and memory.
    plain = model.emulates and settings.transport == "auto" and not settings.require_rdma
    try:
        agent = KvAgent(
            model.kv_formats,
            model.pool,
            transport="tcp" if plain else settings.transport,
            host=settings.host,
            port=settings.kv_port or 0,
            advertise_host=settings.advertise_host,
            lease_seconds=settings.lease_seconds,
            require_rdma=settings.require_rdma,
            checksums=settings.kv_checksums,
        )
        await agent.start()
    except (KvTransferError, OSError, ValueError) as error:
        raise UsageError(f"cannot start the KV transport: {error}") from None
    return agent
