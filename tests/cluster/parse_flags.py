"""`python parse_flags.py ENGINE`: gives an engine's own parser each command line in a JSON list.

It prints a JSON list: what each was parsed to, or null where the parser refused.
"""

import argparse
import contextlib
import dataclasses
import importlib.abc
import importlib.machinery
import json
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

SGLANG = Path(__file__).parents[2] / ".venv-cluster/sglang/sglang"
# SGLang imports these on the way to its parser, which makes no use of them.
UNUSED = ("PIL", "orjson", "pybase64", "requests", "torchvision", "triton", "zmq")


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in UNUSED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def sglang_parser():
    import torch  # noqa: F401  It must not find the stand-in for triton.

    # The package's own __init__ would import the whole runtime.
    sys.modules["sglang"] = types.ModuleType("sglang")
    sys.modules["sglang"].__path__ = [str(SGLANG)]
    sys.meta_path.append(StandIns())
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return lambda words: vars(parser.parse_args(words))


def vllm_parser():
    from vllm import envs
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    parser = make_arg_parser(FlexibleArgumentParser())

    def parse(words):
        args = parser.parse_args(words)
        validate_parsed_serve_args(args)
        # The parser takes any text for these; the engine looks them up later.
        if args.attention_backend:
            AttentionBackendEnum[args.attention_backend]
        if transfer := args.kv_transfer_config:
            if not transfer.kv_connector_module_path:
                KVConnectorFactory._registry[transfer.kv_connector]
            args.kv_transfer_config = dataclasses.asdict(transfer)
        for name, known in (
            (args.tool_call_parser, ToolParserManager),
            (args.reasoning_parser, ReasoningParserManager),
        ):
            if name and name not in known.list_registered():
                parser.error(f"no parser {name}")
        return vars(args) | {"variables": list(envs.environment_variables)}

    return parse


def main():
    results = []
    with contextlib.redirect_stdout(sys.stderr):
        parse = {"vllm": vllm_parser, "sglang": sglang_parser}[sys.argv[1]]()
        for words in json.load(sys.stdin):
            try:
                results.append(parse(words))
            except SystemExit:
                results.append(None)
    json.dump(results, sys.stdout, default=str)


if __name__ == "__main__":
    main()
