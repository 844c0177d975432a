import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.config.settings import PoolSettings, Tls
from pdrouter.config.workers import resolve
from pdrouter.gateway.fleet.kubernetes.pods import Pod, member_for
from pdrouter.routing.types import Role
from tests.gateway.fleet.kubernetes.mock_api import pod

POOLS = [PoolSettings("a", role=Role.DECODE), PoolSettings("secure", tls=Tls(ca_file="ca.pem"))]
ZONE = {"topology.kubernetes.io/zone": "z1"}


def member(raw, pools=POOLS):
    return member_for(msgspec.convert(raw, Pod), pools, 8000)


@pytest.mark.parametrize(
    ("raw", "serves"),
    [
        pytest.param(pod("p"), True, id="ready"),
        pytest.param(pod("p", ready=False), False, id="not-ready"),
        pytest.param(pod("p", ready="Unknown"), False, id="node-lost"),
        pytest.param(pod("p", ip=""), False, id="no-address"),
        pytest.param(pod("p", deletionTimestamp="2026-01-01T00:00:00Z"), False, id="deleted"),
        pytest.param({"metadata": {"name": "p"}, "status": {"phase": "Pending"}}, False, id="new"),
    ],
)
def test_which_pods_serve(raw, serves):
    assert msgspec.convert(raw, Pod).serves is serves


@pytest.mark.parametrize(
    ("raw", "field", "value"),
    [
        (pod("p"), "url", "http://127.0.0.1:8101"),
        (pod("p", ip="::1"), "url", "http://[::1]:8101"),
        (pod("p", port=None), "url", "http://127.0.0.1:8000"),
        (pod("p", pool="secure"), "url", "https://127.0.0.1:8101"),
        (pod("p"), "name", "p"),
        (pod("p"), "role", None),
        (pod("p", labels={"pdrouter/role": "Prefill"}), "role", Role.PREFILL),
        (pod("p", labels={"pdrouter/revision": "march"}), "revision", "march"),
        (pod("p", labels={"pdrouter/revision": ""}), "revision", None),
        (pod("p", labels=ZONE), "topology", {"node": "node-1", "zone": "z1"}),
        (
            pod("p", labels=ZONE | {"topology.pdrouter/zone": "z2", "topology.pdrouter/leaf": "7"}),
            "topology",
            {"node": "node-1", "zone": "z2", "leaf": "7"},
        ),
    ],
)
def test_what_a_pod_says_of_its_worker(raw, field, value):
    assert getattr(member(raw)[1], field) == value


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (pod("p", pool=None), "no label pdrouter/pool"),
        (pod("p", pool="b"), "has no pool 'b'"),
        (pod("p", labels={"pdrouter/role": "encode"}), "not one of prefill, decode, both"),
    ],
)
def test_wrong_labels_are_refused(raw, cause):
    with pytest.raises(ValueError, match=cause):
        member(raw)


def test_with_no_pools_listed_each_label_is_a_default_pool():
    assert member(pod("p", pool="b"), pools=[])[0] == PoolSettings("b")


@given(st.ip_addresses(), st.integers(1, 65535))
def test_any_pod_address_is_a_worker_url(address, port):
    host = f"[{address}]" if address.version == 6 else address
    assert resolve(*member(pod("p", str(address), port)), []).url == f"http://{host}:{port}"
