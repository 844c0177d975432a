"""The probe against the real model. bench/probe_accuracy.py repeats it a hundred times."""

from functools import partial

import pytest

from tests.pair_probe.support import (
    doctor_json,
    fleet_flags,
    pair_verdicts,
    placements,
    running,
    verdicts,
    worker,
)
from tests.support.forked import Forked
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.timeout(900)

SMALL = ("--device", "cpu", "--threads", 1, "--transport", "tcp", "--lease-seconds", 300)


@pytest.fixture(scope="module")
def fleet():
    """One honest prefill worker, two that lie, and a decode worker in another format."""
    real = partial(worker, *SMALL, popen=Forked)
    with running(
        real("--kv-dtype", "fp8_e4m3fn", "--block-size", 16, "--kv-layout", "NHD"),
        real(lie="encoding"),
        real("--kv-dtype", "fp8_e4m3fnuz", lie="scales"),
        real("--kv-dtype", "fp8_e4m3fnuz", "--block-size", 64, "--kv-layout", "HND"),
    ) as servers:
        yield servers


def test_doctor_catches_a_misstated_encoding(fleet):
    _, encoding, _, decode = fleet
    assert list(verdicts(doctor_json(*fleet_flags([encoding], [decode]))).values()) == ["wrong"]


def test_the_gateway_passes_a_converting_pair_and_keeps_off_scales_that_are_20_percent_off(fleet):
    honest, _, scales, decode = fleet
    flags = fleet_flags([honest, scales], [decode])
    with Server("serve", *flags, "--prefill-policy", "round-robin") as gateway:
        wait_until(lambda: pair_verdicts(gateway) == {"ok": 1, "wrong": 1}, 600, "two verdicts")
        assert {prefill for prefill, *_ in placements(gateway, 3)} == {"prefill-0"}
