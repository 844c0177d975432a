"""Stands in for a node: runs each pod's `pdrouter` command as a process on a loopback address.

It follows a pod's arguments, environment, files, probes until it is ready, preStop sleep and
grace period. It knows nothing of images, resources or security contexts.
"""

import base64
import contextlib
import math
import os
import subprocess
import sys
import threading
import time
from itertools import count

import httpx

from tests.cluster.chart import launch, mount

POLL_SECONDS = 0.1


class Kubelet:
    def __init__(self, plane, namespace, folder):
        self.plane, self.namespace, self.folder = plane, namespace, folder
        self.api = f"/api/v1/namespaces/{namespace}"
        self.pods = {}
        self.room = math.inf  # For workers, those that are stopping included. More stay pending.
        self.endpoints = []  # The Service's ready addresses, as the node's proxy knows them.
        self.done = threading.Event()
        # An EndpointSlice cannot hold 127.x. In the tests' own network, these are loopback too.
        subprocess.run(["ip", "address", "replace", "192.0.2.1/24", "dev", "lo"], check=True)
        self._addresses = (f"192.0.2.{number}" for number in count(2))
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while not self.done.wait(POLL_SECONDS):
            with contextlib.suppress(httpx.TransportError, AssertionError):  # The API restarts.
                self._sync_pods()
                self._sync_endpoints()

    def _sync_pods(self):
        for pod in self.plane.items(f"{self.api}/pods"):
            name = pod["metadata"]["name"]
            if name not in self.pods:
                if self._is_full_for(pod):
                    continue
                self.pods = self.pods | {name: RunningPod(self, pod, next(self._addresses))}
            if "deletionTimestamp" in pod["metadata"]:
                self.pods[name].deleted.set()

    def _is_full_for(self, pod):
        workers = (it for it in self.pods.values() if it.component == "worker")
        is_worker = pod["metadata"]["labels"]["app.kubernetes.io/component"] == "worker"
        return is_worker and sum(it.thread.is_alive() for it in workers) >= self.room

    def _sync_endpoints(self):
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices"
        self.endpoints = [
            f"http://{endpoint['addresses'][0]}:{group['ports'][0]['port']}"
            for group in self.plane.items(path)
            for endpoint in group["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def live(self, component):
        """The pods of gateways or of workers that are ready and not deleted."""
        ready = (pod for pod in self.pods.values() if pod.ready_at and not pod.deleted.is_set())
        return {pod.name: pod for pod in ready if pod.component == component}

    def stop(self):
        self.done.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.deleted.set()
            pod.thread.join()


class RunningPod:
    def __init__(self, kubelet, pod, ip):
        self.name, self.ip = pod["metadata"]["name"], ip
        self.component = pod["metadata"]["labels"]["app.kubernetes.io/component"]
        self.ready_at = self.exit_status = None
        self.deleted = threading.Event()
        self._kubelet, self._plane, self._spec = kubelet, kubelet.plane, pod["spec"]
        self._path = f"{kubelet.api}/pods/{self.name}"
        self._folder = kubelet.folder / self.name
        (self._container,) = self._spec["containers"]
        self._ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        self.url = f"http://{ip}:{self._ports['http']}"
        self.thread = threading.Thread(target=self._live)
        self.thread.start()

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def _live(self):
        binding = {"metadata": {"name": self.name}, "target": {"name": "node-1"}}
        self._plane.post(f"{self._path}/binding", binding)
        self._report(ready=False)
        process = self._start()
        try:
            probes = [
                self._container[kind]["httpGet"] for kind in ("startupProbe", "readinessProbe")
            ]
            while not self.deleted.wait(POLL_SECONDS):
                if all(map(self._passes, probes)):
                    self._report(ready=True)
                    self.deleted.wait()
            if not self._kubelet.done.is_set():
                self._terminate(process)
        finally:
            process.kill()
            process.wait()

    def _start(self):
        self._folder.mkdir()
        args, env = launch(self._container, self.ip, self._read_secret)
        args = map(mount(self._spec, self._read, self._folder), args)
        if any("projected" in volume for volume in self._spec["volumes"]):
            token = self._plane.token(self._kubelet.namespace, self._spec["serviceAccountName"])
            self._plane.write_kubeconfig(self._kubelet.folder / "kubeconfig", token)
        # Pods share one network here, so each listens on its own address alone.
        command = [sys.executable, "-m", *self._container["command"], *args, f"--host={self.ip}"]
        env["XDG_STATE_HOME"] = str(self._folder)  # It goes with the pod.
        with (self._folder / "log").open("wb") as log:
            return subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)

    def mount_again(self):
        """As a kubelet does, some time after a Secret has changed."""
        mount(self._spec, self._read, self._folder)

    def _read(self, kind, name):
        return self._plane.call("GET", f"{self._kubelet.api}/{kind.lower()}s/{name}")["data"]

    def _read_secret(self, name, key):
        return base64.b64decode(self._read("Secret", name)[key]).decode()

    def _passes(self, probe):
        with contextlib.suppress(httpx.TransportError):
            url = f"http://{self.ip}:{self._ports[probe['port']]}{probe['path']}"
            return httpx.get(url, verify=False).is_success

    def _report(self, ready):
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        status = {
            "phase": "Running",
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}],
        }
        self.ready_at = time.monotonic() if ready else None
        self._plane.patch(f"{self._path}/status", {"status": status})

    def _terminate(self, process):
        pause = self._container.get("lifecycle", {}).get("preStop", {"sleep": {"seconds": 0}})
        self._kubelet.done.wait(pause["sleep"]["seconds"])
        process.terminate()
        grace = self._spec["terminationGracePeriodSeconds"] - pause["sleep"]["seconds"]
        self.exit_status = process.wait(grace)
        self._plane.call("DELETE", self._path, params={"gracePeriodSeconds": 0})
