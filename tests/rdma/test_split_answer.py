"""A gateway and two emulated workers, which read each prompt back from its KV."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import httpx
import pytest

from pdrouter.worker.emulated.language import expected_answer
from tests.rdma.wire import READER, SENDER
from tests.support.processes import Server, wait_until

WORKER = (
    *("worker", "--emulate=instant", "--transport=ucx", "--require-rdma"),
    *("--kv-dtype=float32", "--kv-blocks=2048", "--max-model-len=16384"),
)
SECONDS = 600
NUMBERS = count()


class Fleet:
    def __init__(self, stack):
        def start(*words, **options):
            stack.push(server := Server(*words, **options))
            stack.callback(lambda: print(server.log[-4000:]))
            return server.wait_ready(SECONDS)

        self.prefill, self.decode = start(*WORKER, env=SENDER), start(*WORKER, env=READER)
        workers = ("--prefill", self.prefill.url, "--decode", self.decode.url)
        self.gateway = start("serve", *workers, "--placement=split")

    def ask(self, words=2000):
        """Returns the placement of a right answer."""
        prompt = f"{next(NUMBERS)} " + "heron " * words
        body = {"prompt": prompt, "max_tokens": 8}
        reply = httpx.post(
            f"{self.gateway.url}/v1/completions", json=body, timeout=SECONDS, verify=False
        )
        assert reply.status_code == 200, reply.text
        assert reply.json()["choices"][0]["text"] == expected_answer(prompt, 8)
        return reply.headers["x-pdrouter-placement"]

    def wait_split(self):
        def is_proven():
            status = httpx.get(
                f"{self.gateway.url}/admin/status", timeout=SECONDS, verify=False
            ).json()
            return status["pairs"]["verdicts"].get("ok")

        wait_until(lambda: is_proven() and self.ask(20) == "split", SECONDS, "a split answer")

    def received(self):
        return self.decode.metric("kvtransfer_bytes_total", lane="rdma")


@pytest.fixture(scope="module")
def fleet():
    with ExitStack() as stack:
        yield Fleet(stack)


def test_split_answers_are_right_and_their_kv_crosses_the_device(fleet, wire, report):
    fleet.wait_split()
    kv, on_wire, packets = fleet.received(), wire.bytes, wire.packets
    assert [fleet.ask() for _ in range(3)] == ["split"] * 3
    kv, on_wire, packets = fleet.received() - kv, wire.bytes - on_wire, wire.packets - packets
    report(
        f"3 answers, {kv:,.0f} bytes of KV: {packets:,} packets on rxe0, {on_wire:,} on its link"
    )
    assert on_wire > kv > 500_000


@pytest.mark.parametrize("fault", ["link-down", "peer-dies"])
def test_after_a_fault_in_mid_read_the_prompt_is_computed_again(fleet, wire, fault):
    fleet.wait_split()
    failures = fleet.decode.metric("vllm:nixl_num_failed_transfers_total")
    wire.slow()
    with ThreadPoolExecutor(1) as threads:
        placement = threads.submit(fleet.ask)
        wait_until(wire.is_in_mid_read, SECONDS)
        (wire.cut if fault == "link-down" else fleet.prefill.kill)()
        assert placement.result() == "whole"
    assert fleet.decode.metric("vllm:nixl_num_failed_transfers_total") > failures
