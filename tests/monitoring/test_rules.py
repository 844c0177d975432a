"""promtool accepts the rules. A healthy fleet fires none, and each fault fires its own alone."""

import subprocess

import pytest
import yaml

from tests.support.monitoring_files import ALERTS, PROMETHEUS_CONFIG, RULES

MINUTES = 20
GATEWAY = {"job": "fleet", "instance": "g:8000"}
FLEET = {"job": "fleet"}
POOL = FLEET | {"pool": "h200"}
WORKER = POOL | {"worker": "w"}
ON_WORKER = 'pool="h200", worker="w"'


def steady(value):
    return f"{value}+0x{MINUTES}"


def rising(a_minute):
    return f"0+{a_minute}x{MINUTES}"


def histogram(name, limit, slow):
    """A hundred a minute, of which `slow` take between the limit and twice that."""
    series = f"pdrouter_{name}_seconds_bucket"
    counts = {limit: 100 - slow, 2 * limit: 100, "+Inf": 100}
    return {(series, f'le="{bound}"'): rising(count) for bound, count in counts.items()}


# Each is just short of its rule's threshold.
HEALTHY = {
    ("up", ""): steady(1),
    ("process_cpu_seconds_total", ""): rising(90),
    ("pdrouter_processes", ""): steady(2),
    ("pdrouter_replicas_listed", ""): steady(3),
    ("pdrouter_replicas_joined", ""): steady(2),
    ("pdrouter_requests_active", ""): steady(3),
    ("pdrouter_requests_queued", ""): steady(500),  # Most of it is flex work.
    ("pdrouter_pool_queued", 'pool="h200"'): "8+0x17 99 99 99",
    ("pdrouter_pairs_barred", ""): steady(0),
    ("pdrouter_target_out_of_reach", 'target="tpot"'): steady(0),
    ("pdrouter_requests_total", 'outcome="ok"'): rising(950),
    ("pdrouter_requests_total", 'outcome="failed"'): rising(9),
    ("pdrouter_requests_total", 'outcome="refused"'): rising(41),
    ("pdrouter_kv_unclaimed_total", 'result="held"'): rising(5),
    ("pdrouter_kv_unclaimed_total", 'result="released"'): rising(600),
    ("pdrouter_pool_workers_up", 'pool="h200"'): steady(2),
    ("pdrouter_pool_kv_usage", 'pool="h200"'): steady(0.89),
    ("pdrouter_worker_up", ON_WORKER): steady(1),
    ("pdrouter_worker_breaker_open", ON_WORKER): steady(0),
    ("pdrouter_worker_stalled", ON_WORKER): "0+0x19 1",  # For less than a scrape's interval.
    ("pdrouter_oldest_wait_seconds", 'step="prefill"'): steady(30),
    **histogram("time_to_first_token", 2, slow=0.5),
    **histogram("time_per_output_token", 0.08, slow=0.5),
}
VANISHED = dict.fromkeys(HEALTHY, "1 stale")

# The series that change, the alert's labels, and its summary.
FAULTS = {
    "PdrouterAbsent": (VANISHED, {}, "Prometheus reaches no pdrouter gateway."),
    "PdrouterGatewayDown": (
        {("up", ""): f"1 {steady(0)}"},
        GATEWAY,
        "Gateway g:8000 does not answer scrapes.",
    ),
    "PdrouterReplicaCutOff": (
        {("pdrouter_replicas_listed", ""): steady(2), ("pdrouter_replicas_joined", ""): steady(1)},
        GATEWAY,
        "Gateway g:8000 routes apart from half or more of its replicas.",
    ),
    "PdrouterPoolDown": (
        {(f"pdrouter_pool_{name}", 'pool="h200"'): steady(0) for name in ("workers_up", "queued")},
        POOL,
        "No worker in pool h200 takes requests.",
    ),
    "PdrouterWorkerDown": (
        {("pdrouter_worker_up", ON_WORKER): steady(0)},
        WORKER,
        "Worker w takes no requests.",
    ),
    "PdrouterWorkerFailing": (
        {("pdrouter_worker_breaker_open", ON_WORKER): steady(1)},
        WORKER,
        "Worker w keeps failing its requests.",
    ),
    "PdrouterWorkerStalled": (
        {("pdrouter_worker_stalled", ON_WORKER): steady(1)},
        WORKER,
        "Worker w is frozen, or its engine takes no step.",
    ),
    "PdrouterRequestsWaiting": (
        {("pdrouter_oldest_wait_seconds", 'step="prefill"'): "0+0x17 0 45 105"},
        FLEET | {"step": "prefill"},
        "A request in prefill has had no output for 1m 45s.",
    ),
    "PdrouterPairsBarred": (
        {("pdrouter_pairs_barred", ""): steady(1)},
        FLEET,
        "A pair of workers fails its probe. The dashboard names it.",
    ),
    "PdrouterRequestsFailing": (
        {("pdrouter_requests_total", 'outcome="failed"'): rising(991)},
        FLEET,
        "50% of requests fail.",
    ),
    "PdrouterRequestsRefused": (
        {("pdrouter_requests_total", 'outcome="refused"'): rising(959)},
        FLEET,
        "50% of requests find no room or no worker.",
    ),
    "PdrouterQueueStanding": (
        {("pdrouter_pool_queued", 'pool="h200"'): steady(9)},
        POOL,
        "Requests keep waiting for pool h200. Add workers to it.",
    ),
    "PdrouterKvNearlyFull": (
        {("pdrouter_pool_kv_usage", 'pool="h200"'): steady(0.95)},
        POOL,
        "Pool h200 uses 95% of its KV memory.",
    ),
    "PdrouterKvStranded": (
        {("pdrouter_kv_unclaimed_total", 'result="held"'): rising(7)},
        FLEET,
        "Prefill workers keep holding KV that nobody reads.",
    ),
    "PdrouterTargetOutOfReach": (
        {("pdrouter_target_out_of_reach", 'target="tpot"'): steady(1)},
        FLEET | {"target": "tpot"},
        "The fleet cannot meet its tpot target, so routing ignores it.",
    ),
    "PdrouterFirstTokenSlow": (
        histogram("time_to_first_token", 2, slow=2),
        FLEET,
        "The p99 time to first token is 3s.",
    ),
    "PdrouterTokensSlow": (
        histogram("time_per_output_token", 0.08, slow=2),
        FLEET,
        "The p99 time per output token is 120ms.",
    ),
    "PdrouterGatewayBusy": (
        {("process_cpu_seconds_total", ""): rising(100)},
        GATEWAY,
        "Gateway g:8000 is near the limit of its cores. Add processes.",
    ),
}


def promtool(*words):
    done = subprocess.run(["promtool", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_fires(folder, changes, alerts):
    """`alerts` holds what each rule should give; every other rule must be silent."""
    series = [
        {"series": f'{name}{{job="fleet", instance="g:8000", {labels}}}', "values": values}
        for (name, labels), values in (HEALTHY | changes).items()
    ]
    # Some other job's target, which is down and busy.
    series += [
        {"series": 'up{job="other", instance="o"}', "values": steady(0)},
        {"series": 'process_cpu_seconds_total{job="other", instance="o"}', "values": rising(60)},
    ]
    checks = [
        {"eval_time": f"{MINUTES}m", "alertname": name, "exp_alerts": alerts.get(name, [])}
        for name in FAULTS
    ]
    test = {"interval": "1m", "input_series": series, "alert_rule_test": checks}
    file = folder / "test.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", file)


def test_promtool_accepts_the_files():
    promtool("check", "rules", ALERTS)
    promtool("check", "config", "--syntax-only", PROMETHEUS_CONFIG)


def test_a_healthy_fleet_fires_nothing(tmp_path):
    assert_fires(tmp_path, {}, {})


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_fault_fires_its_rule(tmp_path, rule):
    changes, labels, summary = FAULTS[rule["alert"]]
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}}
    assert_fires(tmp_path, changes, {rule["alert"]: [alert]})
