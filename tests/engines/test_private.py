import pytest

from pdrouter.engines.private import strip
from tests.engines.examples import raw, sent


@pytest.mark.parametrize(
    ("given", "want"),
    [
        (b'{"kv_transfer_params": {"do_remote_prefill": true}, "top_k": 7}', {"top_k": 7}),
        (b'{"kv_transfer\\u005fparams": {}}', {}),
        (b'{"kv_transfer_params": 1, "kv_transfer_params": 2}', {}),
        (b'{"ec_transfer_params": {}}', {}),
        (b'{"bootstrap_host": "h", "bootstrap_port": 1, "bootstrap_room": 2}', {}),
        (b'{"routed_dp_rank": 1, "disagg_prefill_dp_rank": 1, "data_parallel_rank": 1}', {}),
        (b'{"rid": "a", "request_id": "a"}', {}),
        (b'{"vllm_xargs": {"kv_transfer_params": "x", "mine": 1}}', {"vllm_xargs": {"mine": 1}}),
        (b'{"vllm_xargs": {"ec_transfer\\u005fparams": [1]}}', {"vllm_xargs": {}}),
        (b'{"vllm_xargs": {"\xff": 1, "kv_transfer_params": "x"}}', {}),
        (b'{"custom_params": {"supernode_peer": "h", "mine": 1}}', {"custom_params": {"mine": 1}}),
    ],
    ids=str,
)
def test_a_client_cannot_set(given, want):
    assert sent(strip(raw(given))) == want


@pytest.mark.parametrize(
    "given",
    [
        {"vllm_xargs": None, "custom_params": [1]},
        {"vllm_xargs": {"mine": 10**30}},
        {"metadata": {"request_id": "a"}, "prompt": "kv_transfer_params", "future": {"a": [1]}},
    ],
    ids=str,
)
def test_all_else_stays_byte_for_byte(given):
    assert strip(raw(given)) == raw(given)


def test_decoded_values_are_stripped_in_a_copy():
    body = {"vllm_xargs": {"kv_transfer_params": "x"}}
    assert strip(body) == {"vllm_xargs": {}}
    assert body == {"vllm_xargs": {"kv_transfer_params": "x"}}


def test_no_client_can_change_how_kv_events_are_reported():
    body = raw({"vllm_xargs": {"kv_cache_report_mode": "full", "mine": 1}})
    assert sent(strip(body)) == {"vllm_xargs": {"mine": 1}}
