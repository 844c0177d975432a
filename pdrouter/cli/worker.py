"""`pdrouter worker`: one built-in worker."""

import argparse
import os
from dataclasses import fields
from typing import Any

from kvtransfer import TRANSPORTS, KvDtype, KvLayout
from pdrouter.cli.arguments import bounded, port, positive_float, positive_int, text
from pdrouter.config.access import check_key
from pdrouter.config.settings import BadSetting
from pdrouter.errors import UsageError
from pdrouter.host import numa
from pdrouter.worker.settings import DEFAULT_MODEL, WorkerSettings

KEY_VARIABLE = "PDROUTER_WORKER_API_KEY"
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
KV_DTYPE_ALIASES = DTYPE_ALIASES | {"fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn"}

block_size = bounded(int, 1, 4096)


def kv_dtype(text: str) -> KvDtype:
    try:
        return KvDtype(KV_DTYPE_ALIASES.get(text.lower(), text.lower()))
    except ValueError:
        names = ", ".join(["fp8", "bf16", *KvDtype])
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {names}") from None


def kv_layout(text: str) -> KvLayout:
    if text.upper() not in (KvLayout.NHD, KvLayout.HND):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of NHD, HND")
    return KvLayout(text.upper())


def dtype(text: str) -> str:
    return DTYPE_ALIASES.get(text.lower(), text.lower())


def add_engine_arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """The flags that all of a machine's workers can share."""
    group = parser.add_argument_group("engine")
    actions = []

    def add(flag: str, about: str, **options: Any) -> None:
        if "default" in options:
            about += " (default: %(default)s)"
        if options.get("type") in (positive_int, block_size):
            options["metavar"] = "N"
        actions.append(group.add_argument(flag, help=about, **options))

    add("--model", "a Hugging Face name or a folder", default=DEFAULT_MODEL)
    add("--revision", "the branch, tag or commit of a Hugging Face model", type=text)
    add("--served-model-name", "the name that clients use (default: --model)", metavar="NAME")
    add("--emulate", "load no model; pace answers by a named or YAML profile", metavar="PROFILE")
    add("--device", "cpu, cuda or cuda:N; ROCm is cuda too", type=str.lower, default="auto")
    add(
        "--dtype",
        "of the weights; auto is float32 on CPU",
        type=dtype,
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
    )
    add("--kv-dtype", f"fp8, bf16, {', '.join(KvDtype)}", type=kv_dtype, default="fp8")
    add("--kv-layout", "NHD or HND", type=kv_layout, default="HND")
    add("--block-size", "tokens in a KV block", type=block_size, default=16)
    add("--kv-blocks", "blocks in the KV pool", type=positive_int)
    add("--max-model-len", "most tokens in a prompt and its answer", type=positive_int)
    add("--max-num-seqs", "most sequences in a batch", type=positive_int)
    add("--max-num-queued-reqs", "most sequences waiting", type=positive_int, default=4096)
    add("--transport", "for KV", type=str.lower, choices=TRANSPORTS, default="auto")
    add("--lease-seconds", "how long unread KV is held", type=positive_float, default=30.0)
    add(
        "--kv-load-failure-policy",
        "what KV that cannot be loaded leads to",
        type=str.lower,
        choices=["fail", "recompute"],
        default="fail",
    )
    add("--require-rdma", "refuse to move KV over anything but RDMA", action="store_true")
    add("--kv-checksums", "verify KV on every lane, not only over TCP", action="store_true")
    return actions


def engine_flags(args: argparse.Namespace) -> list[str]:
    """The values of `add_engine_arguments`' flags, as a command line."""
    words = []
    for action in add_engine_arguments(argparse.ArgumentParser()):
        flag, value = action.option_strings[0], getattr(args, action.dest)
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--role",
        type=str.lower,
        choices=["prefill", "decode", "both"],
        default="both",
        help="what the worker is meant for; any role serves any request (default: both)",
    )
    add("--port", type=port, required=True, help="the HTTP port")
    add(
        "--host",
        type=text,
        default="127.0.0.1",
        help="where HTTP and KV listen (default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help=f"what callers must send; or {KEY_VARIABLE}")
    add("--kv-port", type=port, metavar="PORT", help="where KV is offered (default: any free port)")
    add_one = parser.add_mutually_exclusive_group().add_argument
    add_one(
        "--kv-events-folder", type=text, metavar="DIR", help="publish KV events on sockets here"
    )
    add_one("--kv-events-port", type=port, metavar="PORT", help="or here, to whoever connects")
    add("--kv-replay-port", type=port, metavar="PORT", help="repeat missed KV events here")
    add("--step-log", type=text, metavar="FILE", help="append whose time each emulated step is")
    add(
        "--engine-version",
        type=text,
        metavar="VERSION",
        help="report this version, and take KV only from workers with the same",
    )
    add("--advertise-host", metavar="HOST", help="where other workers reach this one")
    add(
        "--threads",
        type=bounded(int, 1, 1024),
        metavar="N",
        help="CPU threads for the model (default: all)",
    )
    add(
        "--numa-node",
        type=bounded(int, 0),
        metavar="N",
        help="keep its cores and memory on this node",
    )
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.kv_replay_port and not args.kv_events_port:
        raise UsageError("--kv-replay-port needs --kv-events-port.")
    if args.step_log and args.emulate is None:
        raise UsageError("--step-log needs --emulate.")
    if args.api_key is None and KEY_VARIABLE in os.environ:
        args.api_key = os.environ[KEY_VARIABLE].strip()
    try:
        check_key(args.api_key)
    except BadSetting as error:
        raise UsageError(f"--api-key or {KEY_VARIABLE}: {error}.") from None
    # Before any library starts a thread, since only later threads inherit it.
    if args.numa_node is not None and (cores := numa.pin_to_node(args.numa_node)):
        args.threads = args.threads or len(cores)
    from pdrouter.worker.server import serve

    serve(
        WorkerSettings(
            **{field.name: getattr(args, field.name) for field in fields(WorkerSettings)}
        )
    )
    return 0
