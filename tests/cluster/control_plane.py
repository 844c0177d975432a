"""etcd, kube-apiserver with RBAC, and the controllers that the chart's objects rely on."""

import contextlib
import secrets
import ssl
import subprocess
from itertools import count

import httpx
import trustme

from tests.cluster.chart import CHART, RELEASE, TOOLS, helm
from tests.gateway.fleet.kubernetes.mock_api import write_kubeconfig
from tests.support.processes import free_port, wait_until

CONTROLLERS = ("deployment", "replicaset", "serviceaccount", "endpointslice", "disruption")
MERGE = {"content-type": "application/merge-patch+json"}


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self._port, self._etcd_url = free_port(), f"http://127.0.0.1:{free_port()}"
        self.url = f"https://127.0.0.1:{self._port}"
        self._processes = {}
        self._numbers = count()
        authority, token = trustme.CA(key_type=trustme.KeyType.RSA), secrets.token_hex()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.private_key_pem.write_to_path(folder / "tokens.key")
        serving = authority.issue_cert("127.0.0.1")
        serving.private_key_and_cert_chain_pem.write_to_path(folder / "serving.pem")
        (folder / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig(folder / "admin", token)
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "ca.pem"),
            timeout=30,
        )

    def write_kubeconfig(self, path, token):
        trust = {"certificate-authority": str(self.folder / "ca.pem")}
        return write_kubeconfig(path, self.url, token, "default", **trust)

    def start(self):
        self._run(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )
        self.start_api()
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={','.join(f'{name}-controller' for name in CONTROLLERS)}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self.post("/api/v1/nodes", {"metadata": {"name": "node-1"}})

    def start_api(self):
        self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            "--tls-cert-file=serving.pem",
            "--tls-private-key-file=serving.pem",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=tokens.key",
            "--service-account-signing-key-file=tokens.key",
            "--service-cluster-ip-range=10.96.0.0/16",
        )
        wait_until(self._is_ready, 120, "kube-apiserver")

    def _run(self, program, *args):
        with (self.folder / f"{program}.log").open("ab") as log:
            self._processes[program] = subprocess.Popen(
                [TOOLS / program, *args], cwd=self.folder, stdout=log, stderr=log
            )

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def kill(self, *programs):
        for program in programs or list(self._processes):
            process = self._processes.pop(program)
            process.kill()
            process.wait()

    def call(self, method, path, body=None, **options):
        reply = self.http.request(method, path, json=body, **options)
        assert reply.is_success, reply.text
        return reply.json()

    def post(self, path, body):
        return self.call("POST", path, body)

    def patch(self, path, body):
        return self.call("PATCH", path, body, headers=MERGE)

    def items(self, path, **query):
        return self.call("GET", path, params=query)["items"]

    def namespace(self, pod_security="restricted"):
        name = f"test-{next(self._numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        self.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    def install(self, namespace, example, values=None):
        command = ("upgrade", "--install", RELEASE, CHART, "--namespace", namespace)
        helm(*command, example=example, values=values, kubeconfig=self.kubeconfig)

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.post(path, {"spec": {}})["status"]["token"]
