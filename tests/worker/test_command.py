"""Flags, start-up failures and stopping."""

import argparse
import json
import signal
import socket
import subprocess
import sys

import pytest

from pdrouter.cli.worker import add_engine_arguments, engine_flags
from pdrouter.errors import UsageError
from pdrouter.worker.checkpoint import fetch
from tests.support.processes import MODEL, PDROUTER, free_port, wait_until
from tests.worker.support import Worker

HEAVY = ("torch", "numpy", "transformers", "huggingface_hub")


def python_without(modules, code):
    hidden = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    return sys.executable, "-c", f"{hidden}\n{code}"


def pdrouter_without(modules):
    return python_without(modules, "from pdrouter.cli.main import main; main()")


def failure(*flags, command=PDROUTER):
    words = [*command, "worker", "--port", free_port(), *flags]
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--kv-dtype", "BF16", "--kv-layout", "nhd", "--kv-checksums", "--lease-seconds", "0.5"],
        ["--model=-odd name", "--emulate", "h200", "--kv-blocks", "1", "--require-rdma"],
    ],
)
def test_engine_flags_round_trip(words):
    parser = argparse.ArgumentParser()
    add_engine_arguments(parser)
    args = parser.parse_args(words)
    assert parser.parse_args(engine_flags(args)) == args


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-dtype", "fp4"], "fp8_e5m2"),
        (["--block-size", "0"], "from 1 to 4096"),
        (["--emulate", "h201"], "h200"),
        (["--emulate", "instant", "--kv-blocks", 2, "--max-model-len", 33], "raise --kv-blocks"),
        (["--emulate", "instant", "--kv-blocks", 10**12], "over the limit"),
        (["--emulate", "instant", "--transport", "tcp", "--require-rdma"], "RDMA"),
        (["--emulate", "instant", "--numa-node", "x"], "--numa-node"),
        (["--model", "./missing"], "no model folder"),
        (["--emulate", "instant", "--api-key", ""], "not empty"),
    ],
)
def test_start_up_failures(flags, cause):
    assert cause in failure(*flags)


def test_an_empty_key_variable_does_not_open_the_worker(monkeypatch):
    monkeypatch.setenv("PDROUTER_WORKER_API_KEY", "")
    assert "not empty" in failure("--emulate", "instant")


def test_a_busy_port_is_found_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure("--port", taken.getsockname()[1], "--model", "./missing")


def test_a_missing_extra_is_named():
    assert ".[worker,ucx]" in failure(command=pdrouter_without(("torch",)))


def test_emulation_needs_no_heavy_library():
    with Worker("--emulate", "mi350x", command=pdrouter_without(HEAVY)) as worker:
        assert worker.answer(worker.prefill({"prompt": "x y z"}))["usage"]["total_tokens"] == 19


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_streams_with_an_error(slow_profile, number):
    body = {"prompt": "x", "max_tokens": 100_000, "stream": True}
    with Worker("--emulate", slow_profile) as worker:
        with worker.http.stream("POST", "/v1/completions", json=body) as reply:
            worker.process.send_signal(number)
            *_, error, done = filter(None, reply.iter_lines())
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        assert worker.process.wait(30) == 0
        assert "Traceback" not in worker.log


def test_a_dead_engine_fails_its_requests_and_its_health():
    code = (
        "from pdrouter.worker.emulated.pool import ToyPool\n"
        "del ToyPool.write\n"
        "from pdrouter.cli.main import main; main()"
    )
    with Worker("--emulate", "instant", command=python_without((), code)) as worker:
        for _ in range(2):
            assert "engine died" in worker.post({"prompt": "x"}).json()["error"]["message"]
        assert worker.http.get("/health").status_code == 503
        worker.wait_idle()


def test_a_client_that_stops_reading_is_cut_off():
    code = (
        "from pdrouter.worker.api import exchange; exchange.STALL_SECONDS = 0.1\n"
        "from pdrouter.cli.main import main; main()"
    )
    body = {"prompt": "x", "max_tokens": 100_000, "n": 64, "stream": True}
    with Worker("--emulate", "instant", command=python_without((), code)) as worker:
        with worker.send(body):
            wait_until(lambda: worker.metric("vllm:request_success_total") == 64, 120)
        assert worker.metric("vllm:request_success_total", finished_reason="abort") == 64
        assert "Traceback" not in worker.log


def test_a_cached_model_is_found_offline_and_without_torch(monkeypatch):
    folder = fetch(MODEL)
    assert not list(folder.rglob("*.onnx"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = (
        "import sys; from pdrouter.worker.checkpoint import fetch\n"
        f"print(fetch({MODEL!r})); assert 'torch' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(folder)


@pytest.mark.parametrize("name", ["nobody/no-such-model", "not a name", ""])
def test_an_unknown_model_is_a_usage_error(monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert repr(name) in failure("--model", name)


LLAMA = {"architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        (None, [], "no usable config.json"),
        ([], [], "no usable config.json"),
        (LLAMA, ["model.safetensors"], "no tokenizer"),
        (LLAMA, ["tokenizer.json", "pytorch_model.bin"], "no safetensors weights"),
        ({"architectures": ["BertForMaskedLM"]}, [], "BertForMaskedLM.*not a causal"),
        ({"model_type": "t5", "is_encoder_decoder": True}, [], "t5.*encoder"),
        ({"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}, [], "V32.*sparse"),
        ({"architectures": ["MambaForCausalLM"], "state_size": 16}, [], "Mamba.*state-space"),
        (LLAMA | {"layer_types": ["linear_attention"]}, [], "layers other than"),
        (LLAMA | {"quantization_config": {"bits": 4}}, [], "quantized"),
    ],
)
def test_a_folder_is_checked_before_loading(tmp_path, config, files, cause):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=cause):
        fetch(str(tmp_path))
