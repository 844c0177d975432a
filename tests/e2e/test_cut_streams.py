"""A real model's greedy answer is the same whether or not its stream is cut."""

import asyncio
import re

import pytest

from pdrouter.config.settings import PoolSettings
from tests.support.forked import Forked
from tests.support.processes import MODEL, Server
from tests.support.rig import text_in


@pytest.fixture(scope="module")
def worker():
    flags = "--device=cpu", "--kv-dtype=float32", "--transport=tcp", "--threads=1"
    with Server("worker", *flags, popen=Forked) as server:
        yield server


async def start_proxy(port, cuts):
    """It closes a connection once, after so many events, for each number put in `cuts`."""

    async def copy(reader, writer):
        while data := await reader.read(65536):
            for piece in re.split(rb"(?=data: )", data):
                if cuts and piece.startswith(b"data: "):
                    cuts[0] -= 1
                    if cuts[0] < 0:
                        cuts.pop()
                        writer.close()
                        return
                writer.write(piece)
        writer.close()

    async def serve(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", port)
        copies = copy(reader, upstream[1]), copy(upstream[0], writer)
        await asyncio.gather(*copies, return_exceptions=True)

    return await asyncio.start_server(serve, "127.0.0.1", 0)


@pytest.mark.parametrize(
    ("question", "fields", "cut_after"),
    [
        ("Say hello, again and again.", {"presence_penalty": 1.5}, 12),
        ("List ten fruits, saying of each: I like it.", {}, 20),
    ],
    ids=["penalty", "read-back-in-other-tokens"],
)
def test_a_cut_stream_equals_an_undisturbed_one(rig, worker, question, fields, cut_after):
    cuts = []
    proxy = rig.run(start_proxy(worker.port, cuts))
    url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    front = rig.gateway(PoolSettings("real", [url]))
    body = {"model": MODEL, "messages": [{"role": "user", "content": question}], **fields}
    body |= {"temperature": 0, "max_tokens": 40, "stream_options": {"include_usage": True}}
    calm = front.events(body)
    cuts.append(cut_after)
    cut = front.events(body)
    rig.loop.call_soon_threadsafe(proxy.close)
    assert front.metric("streams_continued_total") == 1
    assert text_in(cut) == text_in(calm)
    assert cut[-2]["usage"]["completion_tokens"] == calm[-2]["usage"]["completion_tokens"]
