"""A gateway as a child process, for a fleet that is given as settings."""

import asyncio
import secrets
import tempfile
from pathlib import Path
from typing import Any

import httpx
import msgspec
from msgspec.structs import fields, replace

from pdrouter import net
from pdrouter.config.settings import FORMAT_VERSION, Settings, Tls
from pdrouter.errors import UsageError
from pdrouter.local.supervisor import POLL_SECONDS, LocalServer
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.worker import Health

PROBE_SECONDS = 300


class LocalGateway:
    """It listens on loopback, behind a key of its own, whatever the settings say."""

    def __init__(self, settings: Settings) -> None:
        self.key = secrets.token_hex(16)
        self.url = ""
        limits = replace(settings.limits, drain_delay_seconds=0)
        self._settings = replace(
            settings,
            host=net.LOOPBACK,
            api_keys=[],
            tenants=[],
            admin_key=None,
            tls=Tls(),
            limits=limits,
        )
        self._server: LocalServer | None = None

    async def start(self, seconds: float) -> None:
        """Returns once every worker is healthy."""
        # The file holds the workers' keys, so it is private and lasts only until it is read.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "fleet.yaml")
            fleet = {"version": FORMAT_VERSION, **_stated(self._settings)}
            await asyncio.to_thread(path.write_bytes, msgspec.yaml.encode(fleet))
            words = ["serve", f"--config={path}", "--log-level=error"]
            key = {"PDROUTER_API_KEY": self.key, "PDROUTER_ADMIN_KEY": None}
            self._server = LocalServer("the gateway", net.free_port(), words, environment=key)
            self.url = self._server.url
            await self._server.start()
        headers = {"authorization": f"Bearer {self.key}"}
        problem = "the gateway did not answer"
        try:
            async with (
                asyncio.timeout(seconds),
                httpx.AsyncClient(headers=headers, trust_env=False) as client,
            ):
                while found := await self._problem(client):
                    problem = found
                    await asyncio.sleep(POLL_SECONDS)
        except (TimeoutError, httpx.HTTPError):
            raise UsageError(f"the fleet is not ready: {problem}.") from None

    async def stop(self) -> None:
        if self._server is not None:
            await self._server.stop()

    async def _problem(self, client: httpx.AsyncClient) -> str | None:
        reply = await client.get(f"{self.url}/admin/workers", timeout=None)
        workers = reply.raise_for_status().json()["workers"]
        for worker in workers:
            if worker["state"] != Health.HEALTHY:
                return f"the worker at {worker['url']} {worker['problem'] or 'is not healthy'}"
        return None if workers else "it has no workers"


async def failed_pairs(url: str, key: str | None) -> list[str]:
    """Waits until the gateway at `url` has probed every pair, and describes those that failed."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        async with (
            asyncio.timeout(PROBE_SECONDS),
            httpx.AsyncClient(headers=headers, trust_env=False, timeout=None) as client,
        ):
            while True:
                reply = await client.get(f"{url}/admin/status")
                pairs = reply.raise_for_status().json()["pairs"]
                if Verdict.PENDING not in pairs["verdicts"]:
                    break
                await asyncio.sleep(POLL_SECONDS)
    except TimeoutError:
        raise UsageError(f"the pair probe has not ended after {PROBE_SECONDS} s") from None
    except httpx.HTTPError as error:
        raise UsageError(f"cannot read the pair probe's verdicts: {error}") from None
    return [
        f"{pair['prefill']} to {pair['decode']} did not pass its probe ({pair['verdict']}): "
        + ". ".join(filter(None, (pair["detail"], pair["remedy"])))
        for pair in pairs["flagged"]
    ]


def _stated(value: Any) -> Any:
    """Without the defaults, as a person would write it."""
    if isinstance(value, list):
        return [_stated(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    held = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _stated(own) for field, own in held if own != field.default}
