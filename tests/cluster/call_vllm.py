"""`python call_vllm.py ARGS...`: the status of some calls through vLLM's middleware, as JSON."""

import asyncio
import contextlib
import json
import os
import sys

import httpx
from fastapi import FastAPI

PATHS = ("/health", "/metrics", "/v1/completions", "/invocations", "/tokenize")


async def statuses():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    app = FastAPI()
    for path in PATHS:
        app.add_api_route(path, lambda: "ok")
    init_entrypoints_middleware(make_arg_parser(FlexibleArgumentParser()).parse_args(), app, ())
    keys = ("wrong", os.environ["VLLM_API_KEY"])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as client:
        return {
            path: [
                (await client.get(path, headers={"authorization": f"Bearer {key}"})).status_code
                for key in keys
            ]
            for path in PATHS
        }


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        found = asyncio.run(statuses())
    json.dump(found, sys.stdout)
