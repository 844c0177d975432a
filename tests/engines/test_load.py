import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from kvtransfer.format import KvClaim, KvDtype, KvLayout
from pdrouter.engines.base import Load
from pdrouter.engines.vllm_load import TransferCounters, read_transfer_counters
from tests.engines.examples import dialect

VLLM, SGLANG = dialect("vllm/nixl"), dialect("sglang/nixl")
IDLE = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"


@pytest.mark.parametrize(
    ("text", "want"),
    [
        pytest.param(
            '# HELP vllm:num_requests_running 9\nvllm:num_requests_running{engine="0"} 3.0\n'
            'vllm:num_requests_running{engine="1"} 1e1\n'
            'vllm:num_requests_waiting{engine="0"} 2.0\nvllm:num_requests_waiting{engine="1"} 0\n'
            'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 7.0\n'
            'vllm:kv_cache_usage_perc{engine="1"} 0.25',
            {0: Load(3, 2, 0.0), 1: Load(10, 0, 0.25)},
            id="ranks",
        ),
        pytest.param(
            "vllm:num_requests_running 1 1798185366000\r\nvllm:num_requests_waiting{} 2\r\n",
            {0: Load(1, 2, 0.0)},
            id="timestamp-and-crlf",
        ),
        pytest.param(
            'vllm:num_requests_running{model_name="a} # b"} 500 # {trace_id="x"} 7\n'
            'vllm:num_requests_waiting 2 # {trace_id="x"} 7 1.7e9\n',
            {0: Load(500, 2, 0.0)},
            id="exemplars",
        ),
        pytest.param(
            IDLE + "process_start_time_seconds 1.7e9\nvllm:prompt_tokens_created 5\n",
            {0: Load(0, 0, 0.0, started=1.7e9)},
            id="start-time",
        ),
        pytest.param(
            IDLE + 'vllm:prompt_tokens_created{engine="0"} 5\n',
            {0: Load(0, 0, 0.0, started=5)},
            id="start-time-of-a-counter",
        ),
        pytest.param(
            IDLE + "vllm:prefix_cache_hits_total 32\nvllm:prefix_cache_queries_total 80\n"
            "vllm:external_prefix_cache_hits_total 48\n"
            "vllm:nixl_xfer_time_seconds_count 2\nvllm:nixl_xfer_time_seconds_sum 0.5\n",
            {
                0: Load(
                    0, 0, 0.0, cache_hits=32, cache_queries=80, transfer_seconds=0.5, transfers=2
                )
            },
            id="totals",
        ),
        pytest.param(
            IDLE + 'vllm:prompt_tokens_by_source_total{source="local_compute"} 7\n'
            'vllm:prompt_tokens_by_source_total{source="local_cache_hit"} 9\n'
            "vllm:prompt_tokens_total 16\nvllm:generation_tokens_total 5\n",
            {0: Load(0, 0, 0.0, computed_tokens=7, output_tokens=5)},
            id="computed-tokens",
        ),
        pytest.param(IDLE + "vllm:prompt_tokens_total 16\n", {0: Load(0, 0, 0.0)}, id="no-sources"),
        pytest.param(IDLE + "vllm:kv_cache_usage_perc 7\n", {0: Load(0, 0, 1.0)}, id="over-full"),
        pytest.param(IDLE.replace("0", "NaN"), {}, id="nan"),
        pytest.param(IDLE.replace("0", "+Inf"), {}, id="infinite"),
        pytest.param(IDLE.replace("0", "1e308"), {}, id="huge"),
        pytest.param(IDLE.replace("0", "1e15"), {}, id="more-than-any-engine-holds"),
        pytest.param(
            IDLE + "vllm:generation_tokens_total 1e308\nprocess_start_time_seconds 1e308\n",
            {0: Load(0, 0, 0.0)},
            id="huge-totals",
        ),
        pytest.param(IDLE.replace(" 0", '{engine="0} 0'), {}, id="malformed-labels"),
        pytest.param(IDLE.replace("0", "-1"), {}, id="negative"),
        pytest.param(IDLE.replace(" 0", '{engine="x"} 0'), {}, id="unreadable-rank"),
        pytest.param("sglang:num_running_reqs 1\n", {}, id="another-engine"),
    ],
)
def test_vllm_load(text, want):
    assert VLLM.read_load(text.encode()) == want


@pytest.mark.parametrize(
    ("labels", "want"),
    [
        (
            'hash_block_size="8",block_size="16",cache_dtype="auto"',
            KvClaim(block_size=16, fp8=False),
        ),
        (
            'block_size="64",cache_dtype="fp8",mamba_block_size="8"',
            KvClaim(block_size=64, fp8=True),
        ),
        ('block_size="None",cache_dtype="bfloat16"', KvClaim(dtype=KvDtype.BFLOAT16)),
    ],
)
def test_vllm_claims_only_what_its_metric_proves(labels, want):
    text = f"{IDLE}vllm:cache_config_info{{{labels}}} 1.0\n"
    assert VLLM.read_load(text.encode())[0].kv == want


@pytest.mark.parametrize(
    ("labels", "want"),
    [
        ('block_size="16",num_gpu_blocks="10",kv_cache_size_tokens="80"', 80),
        ('block_size="16",num_gpu_blocks="None",kv_cache_size_tokens="None"', None),
    ],
)
def test_vllms_kv_size(labels, want):
    text = f"{IDLE}vllm:cache_config_info{{{labels}}} 1.0\n"
    assert VLLM.read_load(text.encode())[0].kv_tokens == want


@given(
    model=st.text(st.sampled_from('m/ é"\\\n{},=n'), min_size=1) | st.just('",engine="7'),
    running=st.lists(st.integers(0, 10**6), min_size=1, max_size=4),
)
def test_vllm_load_is_what_the_prometheus_client_wrote(model, running):
    registry = CollectorRegistry()
    for name in ("vllm:num_requests_running", "vllm:num_requests_waiting"):
        gauge = Gauge(name, "", ["engine", "model_name"], registry=registry)
        for rank, value in enumerate(running):
            gauge.labels(rank, model).set(value)
    claim = KvClaim(model, 30, 3, 64, 16, KvLayout.HND, KvDtype.FP8_E4M3FN, "unit", converts=True)
    labels = claim.to_labels()
    Gauge("vllm:cache_config_info", "", ["block_size"], registry=registry).labels(128).set(1)
    Gauge("kvtransfer_format_info", "", list(labels), registry=registry).labels(**labels).set(1)

    want = {rank: Load(value, value, 0.0, claim) for rank, value in enumerate(running)}
    assert VLLM.read_load(generate_latest(registry)) == want


@given(st.binary(max_size=30) | st.text('a="\\,{} #', max_size=20).map(str.encode))
def test_no_labels_break_the_readers(labels):
    text = b"vllm:prompt_tokens_by_source_total{%b} 1\nvllm:cache_config_info{%b} 1\n"
    text = IDLE.encode() + text % (labels, labels)
    assert VLLM.read_load(text)[0].running == 0
    assert read_transfer_counters(text, None) in (None, TransferCounters(1, 0, 0, 0, 0))


def test_only_so_many_labels_are_parsed():
    lines = (f'vllm:kv_cache_usage_perc{{n="{n:099}"}} {n / 1000}\n' for n in range(1000))
    assert 0.2 < VLLM.read_load((IDLE + "".join(lines)).encode())[0].kv_usage < 0.4


METRICS = b"""\
# HELP vllm:prompt_tokens_by_source_total Number of prompt tokens by source.
vllm:prompt_tokens_by_source_total{engine="0",source="local_compute"} 7.0
vllm:prompt_tokens_by_source_total{engine="0",source="external_kv_transfer"} 100.0
vllm:prompt_tokens_by_source_total{engine="1",source="external_kv_transfer"} 20.0
vllm:external_prefix_cache_hits_total{engine="0"} 999.0
vllm:nixl_xfer_time_seconds_count{engine="0"} 2.0
vllm:nixl_xfer_time_seconds_sum{engine="0"} 0.5
vllm:nixl_bytes_transferred_sum{engine="0"} 7.0e+07
vllm:nixl_num_failed_transfers_total{engine="1"} 1.0
"""


@pytest.mark.parametrize(
    ("text", "rank", "want"),
    [
        pytest.param(METRICS, None, TransferCounters(120, 1, 2, 0.5, 7e7), id="all-ranks"),
        pytest.param(METRICS, 1, TransferCounters(20, 1, 0, 0, 0), id="one-rank"),
        pytest.param(b"vllm:num_requests_running 1\n", None, None, id="not-counted"),
        pytest.param(b"vllm:prompt_tokens_by_source_total{ x\n", None, None, id="malformed"),
    ],
)
def test_transfer_counters(text, rank, want):
    assert read_transfer_counters(text, rank) == want


RANK = {"dp_rank": 0, "num_running_reqs": 3, "num_waiting_reqs": 2, "token_usage": 0.5}


@pytest.mark.parametrize(
    ("report", "want"),
    [
        ({"loads": [RANK]}, {0: Load(3, 2, 0.5)}),
        (
            {
                "process_start_time": 9.5,
                "loads": [RANK, RANK | {"dp_rank": 1, "num_unreceived_reqs": 4, "future": {}}],
            },
            {0: Load(3, 2, 0.5, started=9.5), 1: Load(3, 6, 0.5, started=9.5)},
        ),
        ({"loads": [RANK | {"dp_rank": None, "token_usage": 0}]}, {0: Load(3, 2, 0.0)}),
        ({"loads": [RANK | {"num_running_reqs": -1}]}, {}),
        ({"loads": [RANK | {"max_total_num_tokens": 90}]}, {0: Load(3, 2, 0.5, kv_tokens=90)}),
        ({"loads": []}, {}),
        ({"detail": "Not Found"}, {}),
    ],
    ids=str,
)
def test_sglang_load(report, want):
    assert SGLANG.read_load(json.dumps(report).encode()) == want
