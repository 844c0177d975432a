"""The command that starts each worker's engine."""

import json
import shlex
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pdrouter.config.settings import Limits
from pdrouter.planner.arrangement import Arrangement
from pdrouter.planner.slots import WorkerSlot, slots_of
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.setup import Machine

BLOCK_SIZE = 64
UNNAMED_CHECKPOINT = "YOUR_MODEL"
KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer", Role.BOTH: "kv_both"}
DEVICE_VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES"}
CPU_VENDOR = "intel"
KEY_VARIABLE = "PDROUTER_WORKER_API_KEY"  # `pdrouter serve` reads it too.
KEEP_ALIVE_SECONDS = 120
# NIXL can lose a lease's renewals, and vLLM then decodes from reused blocks. So a lease outlasts
# the longest that a gateway lets a request wait on its decode worker.
LEASE_SECONDS = int(max(Limits().first_token_seconds, Limits().unstreamed_seconds)) + 60
VLLM_MIDDLEWARE = Path(__file__).with_name("vllm_key.py")

Variables = dict[str, object]


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


@dataclass(frozen=True)
class _Common:
    """What all the servers of a fleet must agree on."""

    checkpoint: str
    quantization: str
    hands_over: bool
    crosses_vendors: bool


def launch_lines(
    arrangement: Arrangement, engine: Engine, checkpoint: str | None = None
) -> dict[str, list[str]]:
    """Shell commands, by host. A given checkpoint is taken to be quantized already."""
    inventory = [group.hardware for group in arrangement.groups]
    model = next((hardware.sample.model for hardware in inventory if hardware.sample.model), None)
    hands_over = arrangement.placement is not Mode.WHOLE
    common = _Common(
        checkpoint or (model and model.repository) or UNNAMED_CHECKPOINT,
        model.quantization if model and not checkpoint else "",
        hands_over,
        hands_over and len({hardware.vendor for hardware in inventory} - {""}) > 1,
    )
    lines: dict[str, list[str]] = {}
    for slot in slots_of(arrangement):
        variables, words = (_vllm if engine is Engine.VLLM else _sglang)(slot, common)
        settings = [f"{key}={shlex.quote(str(value))}" for key, value in variables.items()]
        # No line runs without its key, even when it is copied out of the script.
        if engine is Engine.VLLM:
            path = 'PYTHONPATH="${KEY_FOLDER:?}${PYTHONPATH:+:$PYTHONPATH}"'
            line = [f'VLLM_API_KEY="${{{KEY_VARIABLE}:?}}"', path, *settings, shlex.join(words)]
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


def _listening(slot: WorkerSlot) -> list[str]:
    return [f"--host={slot.host}", f"--port={slot.port}"]


def _holds_fp8(slot: WorkerSlot) -> bool:
    return (slot.group.hardware.kv_dtype or "").startswith("fp8")


def _vllm(slot: WorkerSlot, common: _Common) -> tuple[Variables, list[str]]:
    variables = _devices(slot) | {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS}
    words = [
        *("vllm", "serve", common.checkpoint, *_listening(slot)),
        f"--tensor-parallel-size={slot.group.width}",
        f"--kv-cache-dtype={'fp8' if _holds_fp8(slot) else 'auto'}",
        f"--block-size={BLOCK_SIZE}",
        f"--max-num-seqs={Machine.max_running}",
        f"--max-num-batched-tokens={Machine.prefill_budget}",
        "--enable-prompt-tokens-details",
        "--middleware=pdrouter_vllm_key.RequireKey",
    ]
    if common.quantization:
        words.append(f"--quantization={common.quantization}")
    if common.hands_over:
        variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = slot.host
        variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = slot.side_channel_port
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": KV_ROLES[slot.group.role],
            "kv_connector_extra_config": {"kv_lease_duration": LEASE_SECONDS},
        }
        words += ["--kv-transfer-config", json.dumps(transfer)]
    if common.crosses_vendors and slot.group.hardware.vendor != CPU_VENDOR:
        words.append("--attention-backend=TRITON_ATTN")  # NIXL refuses unlike backends.
    return variables, words


def _sglang(slot: WorkerSlot, common: _Common) -> tuple[Variables, list[str]]:
    role, on_cpu = slot.group.role, slot.group.hardware.vendor == CPU_VENDOR
    words = [
        *("python3", "-m", "sglang.launch_server", f"--model-path={common.checkpoint}"),
        *_listening(slot),
        f"--tp-size={slot.group.width}",
        f"--kv-cache-dtype={'fp8_e4m3' if _holds_fp8(slot) else 'auto'}",
        f"--page-size={BLOCK_SIZE}",
        f"--max-running-requests={Machine.max_running}",
        f"--chunked-prefill-size={Machine.prefill_budget}",
        "--enable-metrics",
        "--enable-cache-report",
    ]
    if common.quantization:
        words.append(f"--quantization={common.quantization}")
    if on_cpu:
        words.append("--device=cpu")
    if role is not Role.BOTH:
        words += [f"--disaggregation-mode={role}", "--disaggregation-transfer-backend=nixl"]
    if role is Role.PREFILL:
        words.append(f"--disaggregation-bootstrap-port={slot.bootstrap_port}")
    variables: Variables = {
        "SGLANG_TIMEOUT_KEEP_ALIVE": KEEP_ALIVE_SECONDS,
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": 0,  # Or each probe waits its turn for a token.
    }
    return variables if on_cpu else _devices(slot) | variables, words
