"""The metrics that the Grafana dashboard, the alert rules and the manual name are the gateway's."""

import re
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.telemetry.record import STAGES
from pdrouter.routing.types import Fault, Phase
from tests.gateway.admin.fleets import status_after
from tests.support.monitoring_files import GRAFANA, QUERIES, ROOT, RULES
from tests.support.rig import Rig, chat

MANUAL = (ROOT / "docs/metrics.md").read_text()
EXPRESSIONS = {
    **{name: target["expr"] for name, target in QUERIES.items()},
    **{rule["alert"]: rule["expr"] for rule in RULES},
    **{variable["name"]: variable["query"] for variable in GRAFANA["templating"]["list"][1:]},
}
# prometheus_client reads the process's own metrics from /proc.
NAME = re.compile(r"\b(?:pdrouter|process)_\w+" if sys.platform == "linux" else r"\bpdrouter_\w+")
ADDED_BY_PROMETHEUS = {"namespace", "job", "instance"}


@pytest.fixture(scope="module")
def families():
    """A scrape after an answer and a fault, so that every family has a sample."""
    rig = Rig()
    try:
        _, decode, front = rig.pair()
        decode.once(lambda call: call.error(500, "broken"))
        front.events(chat())
        status_after(front, 1)
        return list(text_string_to_metric_families(front.http.get("/metrics").text))
    finally:
        rig.close()


@pytest.fixture(scope="module")
def labels(families):
    samples = [sample for family in families for sample in family.samples]
    return {family.name: set() for family in families if family.type == "histogram"} | {
        sample.name: set(sample.labels) for sample in samples
    }


def test_queries_and_rules_name_real_metrics_and_labels(labels):
    for title, expression in EXPRESSIONS.items():
        names = NAME.findall(expression)
        assert names, title
        assert set(names) <= labels.keys(), title
        groups = ",".join(re.findall(r"\b(?:by|on) \((.*?)\)", expression))
        used = {*re.findall(r"\w+", groups), *re.findall(r'(\w+)(?:=~?|!=)"', expression)}
        assert used <= ADDED_BY_PROMETHEUS.union(*map(labels.get, names)), title
        assert set(re.findall(r'outcome="(\w+)"', expression)) <= set(Outcome), title


def test_the_manual_names_only_real_metrics(labels):
    assert set(NAME.findall(MANUAL)) <= labels.keys()


def test_the_manual_has_a_row_for_every_metric_with_its_type_and_labels(families):
    ours = [family for family in families if family.name.startswith("pdrouter_")]
    real = {
        family.name + ("_total" if family.type == "counter" else ""): (
            family.type,
            set(family.samples[0].labels) - {"le"},
        )
        for family in ours
    }
    rows = re.findall(r"^\| `(pdrouter_\w+)` \| (counter|gauge|histogram) \|(.*?)\|", MANUAL, re.M)
    assert {name: (kind, set(re.findall(r"\w+", cell))) for name, kind, cell in rows} == real


def test_the_manual_has_every_alert_and_label_value():
    assert set(re.findall(r"`(Pdrouter\w+)`", MANUAL)) == {rule["alert"] for rule in RULES}
    assert [
        value for value in (*Outcome, *Fault, *Phase, *STAGES) if f"`{value}`" not in MANUAL
    ] == []
