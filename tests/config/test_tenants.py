import re

import pytest

from pdrouter.config import fleet_file
from pdrouter.config.tenants import specs_of
from pdrouter.errors import UsageError
from pdrouter.routing.types import Slo, TenantSpec


def read(tmp_path, text):
    path = tmp_path / "fleet.yaml"
    path.write_text(f"version: 1\n{text}")
    return fleet_file.load(path, {"KEY": "sk-secret"})


def test_tenants_reach_the_dispatcher_with_the_fleets_targets_under_their_own(tmp_path):
    text = """
targets: {ttft_seconds: 2, tpot_seconds: 0.08, refuse_late: true}
api_keys: [old]
tenants:
  - name: 2024
    keys: ${KEY}
    weight: 0.5
    targets: {ttft_seconds: 9, refuse_late: no}
    limits: {tokens-per-minute: 1e6, concurrency: 4}
"""
    assert specs_of(read(tmp_path, text)) == (
        TenantSpec("2024", 0.5, Slo(9, 0, 0.08), tokens_per_minute=10**6, concurrency=4),
        TenantSpec("default"),
    )


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ("[]", "`tenants`: it lists no tenant"),
        ("", "`tenants`: "),
        ("[{name: a}]", "`keys` is missing"),
        ("[{name: a, keys: []}]", "`tenants[0].keys`: it lists no key"),
        ("[{name: a, keys: [$KEY]}]", "`tenants[0].keys[0]`: a key looks like a variable"),
        ("[{name: a, keys: k, models: []}]", "`tenants[0].models`: it lists no model"),
        ("[{name: a, keys: k, models: }]", "`tenants[0].models`: it has no value"),
        ("[{name: a, keys: k, limits: }]", "`tenants[0].limits`: it has no value"),
        ("[{name: a, keys: k, limits: {concurrency: 0}}]", "must be at least 1"),
        ("[{name: a, keys: k, weight: 0}]", "`tenants[0].weight`: must be at least"),
        ("[{name: a, keys: k, targets: {refuse_late: true}}]", "`tenants[0].targets.refuse_late`"),
        ('[{name: "a\\nb", keys: k}]', "no control character"),
        ("[{name: a, keys: k}, {name: a, keys: l}]", "`tenants[1].name`: two tenants are named"),
        ("[{name: a, keys: sk-secret}, {name: b, keys: '${KEY}'}]", "the tenant 'a' has this key"),
        ("[{name: a, keys: k}]\napi_keys: k", "the tenant 'default' has this key"),
        ("[{name: default, keys: k}]\napi_keys: l", "is the tenant of `api_keys`"),
        ("[{name: a, keys: k}]\nadmin_key: k", "the admin key must differ"),
    ],
)
def test_a_wrong_tenant_is_refused_with_its_line_and_no_key(tmp_path, tenants, cause):
    with pytest.raises(UsageError, match=rf"line \d.*{re.escape(cause)}") as refusal:
        read(tmp_path, f"tenants: {tenants}")
    assert "sk-secret" not in str(refusal.value)
