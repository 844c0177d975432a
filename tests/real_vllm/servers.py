"""Real vLLM servers on the CPU, from the environment that `run.sh` builds."""

import contextlib
import json
import subprocess
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from tests.engines import calls
from tests.support.processes import MODEL, Server, free_port

VLLM_PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
START_SECONDS = 600

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # Otherwise the first call for logprobs runs a C++ compiler.
}
GENERATING = (
    *("--model", MODEL, "--served-model-name", calls.MODEL),
    *("--max-model-len", 2048, "--max-num-seqs", 8, "--max-num-batched-tokens", 256),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    "--enable-prompt-tokens-details",
)


class Vllm(Server):
    """One server. It starts at once; `running` waits for it and stops it."""

    def __init__(self, *args, env=None):
        if not _has_only_loopback():
            raise RuntimeError("start these tests with tests/real_vllm/run.sh, which isolates them")
        self.side_channel_port = free_port()
        super().__init__(
            # In float32, greedy answers do not depend on what else is in the batch.
            *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager"),
            *("--kv-cache-memory-bytes", 1 << 30, *args),
            # This build's `vllm serve` fails on start.
            command=(VLLM_PYTHON, "-m", "vllm.entrypoints.openai.api_server"),
            env={
                **ENVIRONMENT,
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.side_channel_port),
                **(env or {}),
            },
        )

    def kill(self):
        """The engine runs in child processes, which would outlive the API server."""
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            super().kill()
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()

    stop = kill


def generating(kv_role, *args, connector="NixlConnector", env=None, **transfer_config):
    """A server of the chat model. `transfer_config` adds keys to its `--kv-transfer-config`."""
    config = {"kv_connector": connector, "kv_role": kv_role, "kv_buffer_device": "cpu"}
    transfer = json.dumps(config | transfer_config)
    return Vllm(*GENERATING, "--kv-transfer-config", transfer, *args, env=env)


def embedding():
    return Vllm("--model", calls.EMBEDDING_MODEL, "--runner", "pooling")


@contextlib.contextmanager
def running(*servers):
    """Wait for servers that start side by side, and stop them all whatever happens."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.push(server)
        yield [server.wait_ready(START_SECONDS) for server in servers]


def run_module(name, *args, env=None):
    """Runs one of this package in vLLM's environment."""
    subprocess.run(
        [VLLM_PYTHON, "-m", f"tests.real_vllm.{name}", *args],
        check=True,
        env=ENVIRONMENT | {"TIKTOKEN_CACHE_DIR": ""} | (env or {}),
    )


def _has_only_loopback():
    """A new namespace may also hold the kernel's tunnel devices, which are down."""
    return {name for name, stats in psutil.net_if_stats().items() if stats.isup} == {"lo"}


def download_models():
    """Done beforehand, because the servers run with no network."""
    for model in (MODEL, calls.EMBEDDING_MODEL):
        files = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(model, allow_patterns=files, ignore_patterns=["onnx/*", "runs/*"])


if __name__ == "__main__":
    download_models()
