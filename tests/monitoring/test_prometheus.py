"""A real Prometheus scrapes two real replicas, whose workers take traffic and lose a peer."""

import math
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from signal import SIGCONT, SIGSTOP

import httpx
import pytest
import yaml
from msgspec import to_builtins

from pdrouter.net import free_port
from tests.gateway.replicas.support import certificates
from tests.support.monitoring_files import (
    ALERTS,
    GRAFANA,
    PROMETHEUS_CONFIG,
    QUERIES,
    ROOT,
    RULES,
)
from tests.support.processes import Server, wait_until

COMPLETIONS = "/v1/completions"
BODY = {"prompt": "Tell me about herons. " * 20, "max_tokens": 16, "stream": True}
TRAFFIC = threading.Lock()  # Whoever holds it stops the background traffic.
GRAFANA_VARIABLES = {
    "$job": "pdrouter",
    "$namespace": ".*",
    "$model": ".*",
    "$__rate_interval": "1m",
}


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    tls = to_builtins(certificates(folder))
    ports = free_port(), free_port()
    replicas = {"addresses": [f"127.0.0.1:{port}" for port in ports], "port": "${LINK}", "tls": tls}
    (config := folder / "fleet.yaml").write_text(
        yaml.safe_dump({"version": 1, "replicas": replicas})
    )
    with ExitStack() as stack:
        prefill, *decodes = (
            stack.enter_context(
                Server("worker", "--emulate", "h200", "--transport", "tcp", "--role", role)
            )
            for role in ("prefill", "decode", "decode")
        )
        fleet = ("--prefill", prefill.url, "--decode", *(worker.url for worker in decodes))
        gateways = [
            stack.enter_context(
                Server(
                    "serve",
                    "--config",
                    config,
                    *fleet,
                    ready_path="/ready",
                    env={"LINK": str(port)},
                )
            )
            for port in ports
        ]
        wait_until(lambda: all(it.metric("pdrouter_replicas_joined") == 2 for it in gateways), 60)
        _kill_a_worker_in_a_stream(gateways[1], decodes)
        stack.enter_context(_traffic(gateways))
        yield gateways


def _kill_a_worker_in_a_stream(gateway, decodes):
    body = BODY | {"max_tokens": 2000}
    with httpx.stream("POST", gateway.url + COMPLETIONS, json=body, timeout=60) as stream:
        decodes[int(stream.headers["x-pdrouter-decode"][-1])].kill()
        wait_until(lambda: gateway.metric("pdrouter_streams_continued_total"), 60)


@contextmanager
def _traffic(gateways):
    stop = threading.Event()

    def send():
        with httpx.Client(timeout=60) as http:
            while not stop.wait(0.1):
                for gateway, samples in product(gateways, (1, 2)):  # Two samples cannot be split.
                    with TRAFFIC:
                        body = BODY | {"n": samples}
                        http.post(gateway.url + COMPLETIONS, json=body).raise_for_status()

    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(send)
        try:
            yield
        finally:
            stop.set()
        sending.result()


@pytest.fixture(scope="module")
def prometheus(gateways, tmp_path_factory):
    """It runs the shipped configuration, with local addresses and a faster pace."""
    folder = tmp_path_factory.mktemp("prometheus")
    text, targets = PROMETHEUS_CONFIG.read_text(), [f"127.0.0.1:{it.port}" for it in gateways]
    for number, target in enumerate(targets, 1):
        text = text.replace(f"gateway-{number}:8000", target)
    config = yaml.safe_load(text.replace("/etc/prometheus/alerts.yml", str(ALERTS)))
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": targets}]
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    process = subprocess.Popen(
        [
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ]
    )
    try:
        with httpx.Client(base_url=f"http://{address}/api/v1", timeout=30) as api:
            wait_until(lambda: _has_scraped_twice(api), 90, "two scrapes")
            yield api
    finally:
        process.terminate()
        process.wait()


def _has_scraped_twice(api):
    try:
        return query(api, "sum_over_time(up[1m]) >= 2")
    except httpx.HTTPError:
        return False


def get(api, path, **params):
    return api.get(path, params=params).raise_for_status().json()["data"]


def query(api, expression):
    """The series that have a number."""
    for variable, value in GRAFANA_VARIABLES.items():
        expression = expression.replace(variable, value)
    found = get(api, "/query", query=expression)["result"]
    return [series for series in found if math.isfinite(float(series["value"][1]))]


@pytest.mark.parametrize("target", QUERIES.values(), ids=QUERIES)
def test_a_grafana_query_returns_data(prometheus, target):
    found = wait_until(lambda: query(prometheus, target["expr"]), what=target["expr"])
    in_legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
    assert all(in_legend <= series["metric"].keys() for series in found)


def test_grafana_finds_the_job(prometheus):
    [variable] = [v for v in GRAFANA["templating"]["list"] if v["name"] == "job"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert get(prometheus, f"/label/{label}/values", **{"match[]": metric}) == ["pdrouter"]


def test_the_manuals_load_signals_return_one_number(prometheus):
    manual = (ROOT / "docs/autoscaling.md").read_text()
    signals = re.findall(r"`((?:max|sum)\(pdrouter_.*?\))`|query: (.*)", manual)
    assert signals
    for signal in signals:
        assert len(query(prometheus, "".join(signal))) == 1, signal


def test_the_dashboard_and_the_autoscalers_count_each_request_once(prometheus, gateways):
    def shown(fragment):
        (expression,) = {it["expr"] for it in QUERIES.values() if fragment in it["expr"]}
        return sum(float(series["value"][1]) for series in query(prometheus, expression))

    wanted = {
        "sum(pdrouter_requests_active": 3,
        "pdrouter_worker_inflight": 3,
        "pdrouter_pool_requests": 3,  # By pool.
        "sum(max by (pool) (pdrouter_pool_workers_up": 2,
        "pdrouter_replicas_joined": 2,
        "pdrouter_leader": 1,
    }
    with TRAFFIC, ExitStack() as streams:
        for gateway in (*gateways, gateways[1]):
            body = BODY | {"max_tokens": 20_000}
            stream = httpx.stream("POST", gateway.url + COMPLETIONS, json=body, timeout=60)
            assert streams.enter_context(stream).status_code == 200
        wait_until(lambda: {name: shown(name) for name in wanted} == wanted, 40, wanted)


def test_a_replica_that_loses_the_other_is_noticed(prometheus, gateways):
    alert = f'ALERTS{{alertname="PdrouterReplicaCutOff", instance="127.0.0.1:{gateways[1].port}"}}'
    assert not query(prometheus, alert)
    with TRAFFIC:
        gateways[0].process.send_signal(SIGSTOP)
        try:
            wait_until(lambda: query(prometheus, alert), 60, alert)
        finally:
            gateways[0].process.send_signal(SIGCONT)
        wait_until(lambda: not query(prometheus, alert), 60, "the alert to end")


def test_the_rules_run_and_notice_the_lost_worker(prometheus):
    def evaluated():
        rules = [rule for group in get(prometheus, "/rules")["groups"] for rule in group["rules"]]
        states = {rule["name"]: rule["state"] for rule in rules if rule["health"] == "ok"}
        return len(states) == len(RULES) and states["PdrouterWorkerDown"] == "pending"

    wait_until(evaluated, what="every rule to run")


def test_promtool_finds_no_fault_in_the_metrics(gateways):
    text = httpx.get(f"{gateways[1].url}/metrics").text
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
