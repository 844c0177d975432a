"""The command that starts each worker's engine. The chart gives its pods the same."""

import json
import shlex
from pathlib import Path

from pdrouter.planner.inventory import CPU_VENDOR
from pdrouter.planner.parsers import NONE
from pdrouter.planner.serving import Engine, Serving
from pdrouter.planner.slots import WorkerSlot, slots_of
from pdrouter.routing.types import Role

KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer", Role.BOTH: "kv_both"}
DEVICE_VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES"}
KEY_VARIABLE = "PDROUTER_WORKER_API_KEY"  # `pdrouter serve` reads it too.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_SECONDS = 20
NIXL_BACKEND = "UCX"
VLLM_MIDDLEWARE = Path(__file__).with_name("vllm_key.py")
# With no connector, vLLM continues a broken stream only with this flag. Before 0.36 it has none,
# and needs none.
TOKEN_IDS_FLAG = "$(vllm serve --help=all | grep -o -m1 -e --enable-prompt-token-ids)"

Variables = dict[str, object]


def launch_lines(serving: Serving) -> dict[str, list[str]]:
    """Shell commands, by host."""
    engine = serving.engine
    lines: dict[str, list[str]] = {}
    for slot in slots_of(serving.arrangement):
        variables, words = (_vllm if engine is Engine.VLLM else _sglang)(slot, serving)
        words += serving.parsers.flags()
        words += [f"--host={slot.host}", f"--port={slot.port}", *serving.flags(slot.group)]
        settings = [f"{key}={shlex.quote(str(value))}" for key, value in variables.items()]
        # No line runs without its key, even when it is copied out of the script.
        if engine is Engine.VLLM:
            path = 'PYTHONPATH="${KEY_FOLDER:?}${PYTHONPATH:+:$PYTHONPATH}"'
            line = [f'VLLM_API_KEY="${{{KEY_VARIABLE}:?}}"', path, *settings, shlex.join(words)]
            if not serving.hands_over(slot.group):
                line.append(TOKEN_IDS_FLAG)
        else:
            line = [*settings, shlex.join(words), '--config "${KEY_FOLDER:?}/key.yaml"']
        lines.setdefault(slot.host, []).append(" ".join(line))
    return lines


def launch_script(lines: dict[str, list[str]], engine: Engine) -> str:
    """One script for every host, which takes the host's name."""
    script = [
        "#!/bin/sh",
        "# Starts one host's engines: sh launch.sh HOST",
        f': "${{{KEY_VARIABLE}:?set it to a secret, here and for the gateway}}"',
        "KEY_FOLDER=$(mktemp -d) || exit 1",
        """trap 'rm -rf "$KEY_FOLDER"' EXIT""",
        "trap 'exit 1' HUP INT TERM",
        _key_file(engine),
        'case "$1" in',
    ]
    for host, commands in lines.items():
        script += [f"{shlex.quote(host)})", *(f"  {command} &" for command in commands), "  ;;"]
    usage = shlex.quote(f"Give one of these hosts: {' '.join(lines)}")
    return "\n".join([*script, "*)", f"  echo {usage} >&2", "  exit 2", "  ;;", "esac", "wait", ""])


def _key_file(engine: Engine) -> str:
    if engine is Engine.VLLM:
        source = VLLM_MIDDLEWARE.read_text(encoding="utf-8")
        return f"""cat >"$KEY_FOLDER/pdrouter_vllm_key.py" <<'END' || exit 1\n{source}END"""
    # SGLang reads no key from its environment, and other users can see a command line.
    return f"""printf 'api-key: |-\\n  %s\\n' "${KEY_VARIABLE}" >"$KEY_FOLDER/key.yaml" || exit 1"""


def _devices(slot: WorkerSlot) -> Variables:
    vendor = slot.group.hardware.vendor
    if vendor == CPU_VENDOR:
        return {"CPU_VISIBLE_MEMORY_NODES": ",".join(map(str, slot.gpus))}
    name = DEVICE_VARIABLES.get(vendor, DEVICE_VARIABLES["nvidia"])
    return {name: ",".join(map(str, slot.gpus))}


def _vllm(slot: WorkerSlot, serving: Serving) -> tuple[Variables, list[str]]:
    group, attention = slot.group, serving.attention
    variables = _devices(slot) | {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS}
    words = [
        *("vllm", "serve", serving.checkpoint),
        f"--tensor-parallel-size={serving.tensor_parallel(group)}",
        f"--kv-cache-dtype={'fp8' if group.hardware.fp8_encoding else 'auto'}",
        f"--block-size={attention.block_size}",
        "--enable-prompt-tokens-details",
        f"--shutdown-timeout={SHUTDOWN_SECONDS}",
        "--middleware=pdrouter_vllm_key.RequireKey",
    ]
    if serving.parsers.tools != NONE:
        words.append("--enable-auto-tool-choice")
    if group.hardware.vendor == "amd":
        variables["VLLM_ROCM_USE_AITER"] = 1  # AMD's own kernels, which vLLM leaves off.
    if backend := attention.backends.get(group.hardware.name):
        words.append(f"--attention-backend={backend}")
    if serving.hands_over(group):
        variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = slot.host
        variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = slot.side_channel_port
        words += ["--kv-transfer-config", json.dumps(_transfer(group.role, serving))]
    return variables, words


def _transfer(role: Role, serving: Serving) -> dict[str, object]:
    options: dict[str, object] = {"kv_lease_duration": serving.lease_seconds}
    if serving.converts:
        connector = {
            "kv_connector": "KvTransferConnector",
            "kv_connector_module_path": "kvtransfer.vllm.connector",
        }
    else:
        connector = {"kv_connector": "NixlConnector"}
        options = {"backends": [NIXL_BACKEND], "enforce_handshake_compat": True} | options
    return {**connector, "kv_role": KV_ROLES[role], "kv_connector_extra_config": options}


def _sglang(slot: WorkerSlot, serving: Serving) -> tuple[Variables, list[str]]:
    group, vendor = slot.group, slot.group.hardware.vendor
    words = [
        *("python3", "-m", "sglang.launch_server", f"--model-path={serving.checkpoint}"),
        f"--tp-size={serving.tensor_parallel(group)}",
        f"--kv-cache-dtype={'fp8_e4m3' if group.hardware.fp8_encoding else 'auto'}",
        f"--page-size={serving.attention.block_size}",
        "--enable-metrics",
        "--enable-cache-report",
    ]
    variables: Variables = {
        "SGLANG_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS,
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": 0,  # Or each probe waits its turn for a token.
    }
    if vendor == "amd":
        variables["SGLANG_USE_AITER"] = 1
    if serving.hands_over(group):
        words += [f"--disaggregation-mode={group.role}", "--disaggregation-transfer-backend=nixl"]
        variables["SGLANG_DISAGGREGATION_NIXL_BACKEND"] = NIXL_BACKEND
    if group.role is Role.PREFILL:
        words.append(f"--disaggregation-bootstrap-port={slot.bootstrap_port}")
    if vendor == CPU_VENDOR:
        return variables, [*words, "--device=cpu"]
    return _devices(slot) | variables, words
