"""The probe against the real model. bench/kv_fidelity.py repeats it a hundred times."""

import pytest

from tests.pair_probe.support import doctor_json, fleet_flags, placements, running, verdicts, worker
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.timeout(900)

SMALL = ("--device", "cpu", "--threads", 1, "--transport", "tcp", "--lease-seconds", 300)


@pytest.fixture(scope="module")
def fleet():
    """One honest prefill worker, two that lie, and a decode worker in another format."""
    with running(
        worker(*SMALL, "--kv-dtype", "fp8_e4m3fn", "--block-size", 16, "--kv-layout", "NHD"),
        worker(*SMALL, lie="encoding"),
        worker(*SMALL, lie="scales"),
        worker(*SMALL, "--kv-dtype", "fp8_e4m3fnuz", "--block-size", 64, "--kv-layout", "HND"),
    ) as (*prefill, decode):
        yield fleet_flags(prefill, [decode])


def test_doctor_passes_a_converting_pair_and_catches_both_lies(fleet):
    report = doctor_json(*fleet)
    assert list(verdicts(report).values()) == ["ok", "wrong", "wrong"]
    assert report["pairs"][0]["format"] == "convertible"


def test_the_gateway_keeps_traffic_off_both_liars(fleet):
    with Server("serve", *fleet, "--prefill-policy", "round-robin") as gateway:
        wait_until(lambda: gateway.metric("pdrouter_pairs_barred") == 2, 600, "two bars")
        assert "'prefill-0' to 'decode-0': ok" in gateway.log
        assert {prefill for prefill, *_ in placements(gateway, 3)} == {"prefill-0"}
