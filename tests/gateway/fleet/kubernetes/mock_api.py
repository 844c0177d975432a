"""The part of a Kubernetes API server that lists and watches pods, on loopback."""

import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PAGE_PODS = 2
PODS_PATH = "/api/v1/namespaces/llm/pods"
SELECTOR = "app=llm"


def pod(name, ip="127.0.0.1", port=8101, pool="a", ready=True, labels=(), **metadata):
    ports = [{"name": "kv", "containerPort": 5600}, {"name": "http", "containerPort": port}]
    labels = {"pdrouter/pool": pool, **dict(labels)} if pool else dict(labels)
    return {
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"nodeName": "node-1", "containers": [{}, {"ports": ports if port else []}]},
        "status": {"podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def write_kubeconfig(path, server, token, namespace="llm", **cluster):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "c",
        "contexts": [
            {"name": "c", "context": {"cluster": "c", "user": "u", "namespace": namespace}}
        ],
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": {"token": token}}],
    }
    draft = path.with_suffix(f".{threading.get_ident()}")
    draft.write_text(json.dumps(config))
    draft.replace(path)
    return str(path)


class MockApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = "first"
        self.pods = {}
        self.failure = None  # Given a request's query, a status, a body and any headers.
        self.lists = self.refusals = 0
        self.watches = []
        self.history = []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, pod):
        name = pod["metadata"]["name"]
        with self.lock:
            kind = "MODIFIED" if name in self.pods else "ADDED"
            self.pods[name] = pod
            self._announce({"type": kind, "object": pod})

    def delete(self, name):
        with self.lock:
            self._announce({"type": "DELETED", "object": self.pods.pop(name)})

    def _announce(self, event):
        self.history.append(event)
        self.tell_watches(event)

    def tell_watches(self, order):
        """An event, raw bytes, or "end", "cut" or "silence"."""
        for watch in list(self.watches):
            watch.put(order)

    def close(self):
        self.shutdown()
        self.tell_watches("cut")
        self.server_close()

    def handle_error(self, *_):
        """A client may leave at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        failure = api.failure and api.failure(query)
        if self.headers["authorization"] != f"Bearer {api.token}":
            failure = 401, {"message": "Unauthorized"}
        elif (url.path, query["labelSelector"]) != (PODS_PATH, SELECTOR):
            failure = 404, {"message": "not found"}
        if failure:
            api.refusals += 1
            self._reply(*failure)
        elif "watch" in query:
            self._watch(int(query["resourceVersion"]), int(query["timeoutSeconds"]))
        else:
            self._list(query.get("continue"))

    def _reply(self, status, payload, headers=()):
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for header in (("content-length", len(body)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def _list(self, cursor):
        """A cursor holds the rest of its list, so that all pages show one moment."""
        with self.server.lock:
            now = len(self.server.history), list(self.server.pods.values())
        version, pods = json.loads(cursor) if cursor else now
        metadata = {"resourceVersion": str(version)}
        if rest := pods[PAGE_PODS:]:
            metadata["continue"] = json.dumps([version, rest])
        else:
            self.server.lists += 1
        self._reply(200, {"metadata": metadata, "items": pods[:PAGE_PODS]})

    def _watch(self, version, seconds):
        orders = queue.SimpleQueue()
        with self.server.lock:
            for event in self.server.history[version:]:
                orders.put(event)
            self.server.watches.append(orders)
        try:
            self.send_response(200)
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            self._obey(orders, time.monotonic() + seconds)
        finally:
            self.close_connection = True
            self.server.watches.remove(orders)

    def _obey(self, orders, deadline):
        while True:
            try:
                order = orders.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                order = "end"
            if order == "silence":
                self.rfile.read()
            elif order == "end":
                self.wfile.write(b"0\r\n\r\n")
            if isinstance(order, str):
                return
            line = order if isinstance(order, bytes) else json.dumps(order).encode() + b"\n"
            self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))
