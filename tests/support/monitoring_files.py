"""The monitoring files under deploy/, read."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
PROMETHEUS_CONFIG = ROOT / "deploy/prometheus/prometheus.yml"
GRAFANA = json.loads((ROOT / "deploy/grafana/pdrouter.json").read_text())

RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
QUERIES = {
    f"{panel['title']} {target['refId']}": target
    for panel in GRAFANA["panels"]
    for target in panel.get("targets", ())
}
