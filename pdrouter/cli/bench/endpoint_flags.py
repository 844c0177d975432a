"""The flags that say where load goes."""

import argparse
import os

from pdrouter.cli.arguments import positive_float
from pdrouter.config.settings import Tls
from pdrouter.measure.client.endpoint import KEY_VARIABLE, Endpoint, Route


def add_arguments(parser: argparse.ArgumentParser, url_required: bool = True) -> None:
    add = parser.add_argument_group("the endpoint").add_argument
    add("--url", required=url_required, help="such as http://127.0.0.1:8000")
    add("--model", help="default: the first that the endpoint lists")
    add_call_arguments(parser)


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("each call").add_argument
    add("--route", type=Route, choices=list(Route), help="default: chat, if the endpoint serves it")
    add("--api-key", metavar="KEY", help=f"or {KEY_VARIABLE}, which other users cannot see")
    add("--ca-file", metavar="FILE", help="the authority of the endpoint's certificate")
    add("--client-cert", metavar="FILE", help="a certificate to show the endpoint")
    add("--client-key", metavar="FILE", help="its private key, if in a file of its own")
    add("--no-ignore-eos", action="store_true", help="leave that field out; answers may be short")
    add(
        "--timeout",
        type=positive_float,
        default=Endpoint.silence_seconds,
        metavar="S",
        help="fail a request that gets no output for this long (default: %(default)g)",
    )


def endpoint_from(args: argparse.Namespace, url: str | None = None) -> Endpoint:
    return Endpoint(
        args.url if url is None else url,
        args.model,
        args.route,
        args.api_key or _variable(KEY_VARIABLE),
        Tls(args.client_cert, args.client_key, args.ca_file),
        args.timeout,
        local_key=_variable("PDROUTER_API_KEY"),
        ignore_eos=not args.no_ignore_eos,
    )


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
