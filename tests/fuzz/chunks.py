"""Whatever a worker's reply holds, a splice passes on what the HTTP parser would have."""

from tests.fuzz.cuts import cut
from tests.fuzz.sse import TOKEN, WITH_IDS
from tests.gateway.proxy.relayed import HEAD, Relayed, framed

READ_END = b"|"
CHUNK = framed(TOKEN % b"a")
SEEDS = [
    READ_END.join([framed(WITH_IDS % (b"a", b"1")) * count for count in (1, 1, 1, 3)]),
    READ_END.join([CHUNK, CHUNK, b"0\r\nx: y\r\n\r\n"]),
    READ_END.join([CHUNK[:2], CHUNK[2:-1], CHUNK[-1:], CHUNK + CHUNK]),
    READ_END.join([b"%x\r\n" % (len(CHUNK) + 2), CHUNK, b"\n\n\r\n", CHUNK]),
    READ_END.join([framed(b"\n"), CHUNK, framed(b":\r"), CHUNK, CHUNK.replace(b"\r", b";a\r", 1)]),
    READ_END.join([framed(b"data: [DONE]\n\n"), b"0\r\n\r\n" + HEAD]),
]


def check(data):
    reads = [read for read in data.split(READ_END) if read]
    start = [HEAD, CHUNK, CHUNK, CHUNK]
    want = Relayed(parses_all=True).read(*start, *reads).result()
    assert Relayed().read(*start, *reads).result() == want
    # A read that breaks the framing is dropped whole, so other cuts may pass on more or less.
    other = Relayed().read(*start, *cut(b"".join(reads))).result()
    assert other == want or "not HTTP" in (want[1], other[1])
    assert want[0].startswith(other[0]) or other[0].startswith(want[0])
