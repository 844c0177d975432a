"""The chart's values for upgrades, aliases and traces."""

import pytest

from pdrouter.config import fleet_file
from pdrouter.config.settings import Alias, AliasModel
from pdrouter.gateway.telemetry.tracing import otlp_protocol
from tests.cluster.chart import HelmError, mount_gateway, pod_templates, render


def test_a_revision_label_is_on_its_pools_pods_and_not_in_their_selector():
    objects = render("emulated", {"pools": {"decode": {"revisionLabel": "2.10"}}})
    labels = {name: it["metadata"]["labels"] for name, it in pod_templates(objects).items()}
    assert labels["decode"]["pdrouter/revision"] == "2.10"
    assert "pdrouter/revision" not in labels["prefill"]
    assert "revision" not in str(objects["Deployment", "decode"]["spec"]["selector"])


def test_a_new_version_leaves_the_gateways_running():
    old, new = (
        pod_templates(render("h200-mi350x", {"poolDefaults": {"version": version}}))
        for version in ("0.35.0", "0.36.0")
    )
    assert [name for name in old if old[name] == new[name]] == ["gateway"]


def test_aliases_reach_the_fleet_file(tmp_path):
    models = [{"name": "Org/A-1", "weight": 99.5}, {"name": "b", "weight": 0}]
    aliases = [{"name": "*", "models": models}, {"name": "GPT-4.1", "models": "b"}]
    mount_gateway(render("emulated", {"gateway": {"settings": {"aliases": aliases}}}), tmp_path)
    assert fleet_file.load(tmp_path / "fleet.yaml").aliases == [
        Alias("*", [AliasModel("Org/A-1", 99.5), AliasModel("b", 0)]),
        Alias("GPT-4.1", ["b"]),
    ]


def test_tracing_is_off_until_it_has_an_endpoint(tmp_path):
    assert otlp_protocol(mount_gateway(render("emulated"), tmp_path)[1]) is None
    tracing = {"endpoint": "http://collector:4317", "protocol": "grpc", "sampleRatio": 0}
    values = {"gateway": {"tracing": tracing | {"headers": {"name": "otlp", "key": "h"}}}}
    _, env = mount_gateway(render("emulated", values), tmp_path)
    assert otlp_protocol(env) == "grpc"
    assert env["OTEL_EXPORTER_OTLP_ENDPOINT"] == tracing["endpoint"]
    assert (env["OTEL_TRACES_SAMPLER_ARG"], env["OTEL_EXPORTER_OTLP_HEADERS"]) == ("0", "otlp/h")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"poolDefaults": {"revisionLabel": "0.35+rocm"}}, "revisionLabel"),
        ({"gateway": {"tracing": {"endpoint": "collector:4318"}}}, "endpoint"),
        ({"gateway": {"tracing": {"sampleRatio": 5}}}, "sampleRatio"),
    ],
)
def test_a_wrong_value_is_refused(values, named):
    with pytest.raises(HelmError, match=named):
        render("emulated", values)
