"""Lists and watches pods through kubernetes_asyncio, which only this module imports.

Replies are decoded here, a few fields each: the library's own models take milliseconds a pod, on
the event loop that relays tokens.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import ClientResponse
from kubernetes_asyncio import client, config

from pdrouter.config.settings import Kubernetes
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.kubernetes.pods import Pod, Refused

NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
PAGE_PODS = 250
REPLY_SECONDS = 15.0
GONE = 410

Change = tuple[str, Pod | None]  # A pod's name, and None if it was deleted.


class _Failure(msgspec.Struct):
    code: int = 0
    message: str = ""


class _PageMetadata(msgspec.Struct, rename="camel"):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _PageMetadata
    items: list[Pod]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Pods:
    """The pods that match a selector, over one connection's credentials."""

    def __init__(self, api: client.CoreV1Api, namespace: str, selector: str) -> None:
        self._api = api
        self._namespace = namespace
        self._selector = selector

    async def list_all(self) -> tuple[list[Pod], str]:
        """Every pod, and the version to watch from."""
        pods: list[Pod] = []
        cursor: dict[str, str] = {}
        while True:
            async with (
                asyncio.timeout(REPLY_SECONDS),
                self._get(limit=PAGE_PODS, **cursor) as reply,
            ):
                page = msgspec.json.decode(await reply.read(), type=_Page)
            pods += page.items
            if not page.metadata.next_page:
                return pods, page.metadata.resource_version
            cursor = {"_continue": page.metadata.next_page}

    @asynccontextmanager
    async def watch(self, version: str, seconds: int) -> AsyncIterator[AsyncIterator[Change]]:
        """The changes since `version`, until the watch ends or expires."""
        query = {"watch": True, "resource_version": version, "timeout_seconds": seconds}
        async with self._get(**query) as reply:
            yield _changes(reply)

    @asynccontextmanager
    async def _get(self, **query: Any) -> AsyncIterator[ClientResponse]:
        reply: Any = await self._api.list_namespaced_pod(
            self._namespace, label_selector=self._selector, _preload_content=False, **query
        )
        async with reply:
            if reply.status != 200:
                cause = _explanation(await reply.content.read(4096))
                wait = reply.headers.get("retry-after", "")
                raise Refused(f"{reply.status} {cause}", int(wait) if wait.isdecimal() else 0)
            yield reply


async def _changes(reply: ClientResponse) -> AsyncIterator[Change]:
    async for line in reply.content:
        event = msgspec.json.decode(line, type=_Event)
        if event.type == "ERROR":
            failure = msgspec.json.decode(event.object, type=_Failure)
            if failure.code == GONE:
                return
            raise Refused(f"{failure.code} {failure.message}")
        if event.type in ("ADDED", "MODIFIED", "DELETED"):
            pod = msgspec.json.decode(event.object, type=Pod)
            yield pod.metadata.name, None if event.type == "DELETED" else pod


def _explanation(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Failure).message
    except msgspec.DecodeError:
        return repr(body[:200])


class Cluster:
    def __init__(self, settings: Kubernetes) -> None:
        """Raises UsageError if there are no credentials."""
        self._selector = settings.selector
        self._kubeconfig = settings.kubeconfig
        own = _own_namespace() if self._kubeconfig is None else _namespace_in(self._kubeconfig)
        self.namespace = settings.namespace or own

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Pods]:
        """Credentials are read each time, because tokens rotate."""
        configuration = client.Configuration()
        if self._kubeconfig is None:
            config.load_incluster_config(configuration)
        else:
            await _load_kubeconfig(self._kubeconfig, configuration)
        # Chain and name are still checked, as kubectl checks them. Python 3.13's further checks
        # refuse the authorities of older EKS and GKE clusters.
        configuration.disable_strict_ssl_verification = True
        async with client.ApiClient(configuration) as api:
            yield Pods(client.CoreV1Api(api), self.namespace, self._selector)


async def _load_kubeconfig(path: str, configuration: client.Configuration) -> None:
    try:
        async with asyncio.timeout(REPLY_SECONDS):  # It may run a credentials plugin.
            await config.load_kube_config(
                path, client_configuration=configuration, persist_config=False
            )
    except Exception as error:  # Its text can quote a token.
        raise UsageError(f"cannot load {path} ({type(error).__name__})") from None


def _own_namespace() -> str:
    try:
        config.load_incluster_config(client.Configuration())
        return NAMESPACE_FILE.read_text().strip()
    except (config.ConfigException, OSError) as error:
        raise UsageError(
            f"found no Kubernetes service account ({str(error).rstrip('.')}). Run the gateway in "
            "a pod that mounts one, or set `kubernetes.kubeconfig` in the fleet file."
        ) from None


def _namespace_in(kubeconfig: str) -> str:
    try:
        Path(kubeconfig).expanduser().open("rb").close()
        _, current = config.list_kube_config_contexts(kubeconfig)
        assert current is not None
        return str(current["context"].get("namespace") or "default")
    except OSError as error:
        problem = error.strerror
    except Exception:  # The library trusts the file's shape, and its errors can quote a token.
        problem = "it is not a kubeconfig with a current context"
    raise UsageError(f"cannot use {kubeconfig}: {problem}. Check `kubernetes.kubeconfig`.")
