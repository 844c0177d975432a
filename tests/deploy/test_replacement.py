import json
import signal
from contextlib import ExitStack

import httpx

from tests.deploy.traffic import Traffic, repairs_in
from tests.support.processes import Server, wait_until

ROLES = ("prefill", "decode")


class Fleet:
    """Gateways that share a fleet file."""

    def __init__(self, path, workers, http):
        self.path, self.workers, self.gateways, self._http = path, workers, [], http
        self._write()

    def _write(self):
        pools = [
            {
                "name": role,
                "role": role,
                "workers": [
                    {"name": name, "url": worker.url}
                    for name, worker in self.workers.items()
                    if name.endswith(role)
                ],
            }
            for role in ROLES
        ]
        limits = {"drain_delay_seconds": 3, "probe_interval_seconds": 0.2}
        settings = {"version": 1, "placement": "split", "pools": pools, "limits": limits}
        self.path.write_text(json.dumps(settings))

    def reload(self):
        """Returns once each gateway has these workers, healthy, and no other."""
        self._write()
        for gateway in self.gateways:
            gateway.process.send_signal(signal.SIGHUP)
        wanted = dict.fromkeys(self.workers, "healthy")
        wait_until(lambda: all(self._states(gateway) == wanted for gateway in self.gateways), 60)

    def _states(self, gateway):
        workers = self._http.get(f"{gateway.url}/admin/workers").json()["workers"]
        return {worker["name"]: worker["state"] for worker in workers}


def test_replacing_every_worker_and_a_gateway_under_load_fails_no_request(tmp_path):
    """The new workers cannot hand off to the old, and the fleet has one spare at a time."""
    profile = tmp_path / "profile.yaml"
    profile.write_text("version: 1\nstep_ms: 10\n")
    with ExitStack() as stack, httpx.Client(timeout=30) as http:

        def worker(role, version):
            flags = ("--model", "m", "--emulate", profile, "--engine-version", version)
            return stack.push(Server("worker", "--role", role, *flags))

        def gateway():
            flags = ("--config", fleet.path, "--log-format", "json")
            return stack.push(Server("serve", *flags, ready_path="/ready"))

        spares = {role: worker(role, "2.0") for role in ROLES}
        workers = {f"old-{role}": worker(role, "1.0") for role in ROLES}
        fleet = Fleet(tmp_path / "fleet.yaml", workers, http)
        leaving, staying, joining = fleet.gateways = [gateway() for _ in range(3)]
        for server in (*spares.values(), *fleet.workers.values(), *fleet.gateways):
            server.wait_ready()
        fleet.reload()

        balanced = [leaving.url, staying.url]
        with Traffic(balanced.copy, "m", tokens=30) as traffic:
            traffic.wait_served(*fleet.workers, *balanced)
            for role in ROLES:
                fleet.workers[f"new-{role}"] = spares[role]
                fleet.reload()
                old = fleet.workers.pop(f"old-{role}")
                fleet.reload()
                old.kill()
                # With no partner in its revision, the old decode worker serves whole.
                traffic.wait_served(*(["old-decode"] if role == "prefill" else fleet.workers))

            balanced.append(joining.url)
            leaving.process.send_signal(signal.SIGTERM)
            wait_until(lambda: http.get(f"{leaving.url}/ready").status_code == 503)
            balanced.remove(leaving.url)
            assert leaving.process.wait(60) == 0
            traffic.wait_served(*balanced)
        assert not [line for gateway in fleet.gateways for line in repairs_in(gateway.log)]
