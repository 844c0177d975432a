"""Records each request as a line of a trace. Nothing that a client wrote is in it."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

import msgspec
from prometheus_client.core import CounterMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.engines.base import GENERATING_APIS
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.usage import Usage
from pdrouter.gateway.telemetry.metrics import Metrics
from pdrouter.gateway.telemetry.record import Record
from pdrouter.gateway.telemetry.trace_files import TraceFiles, new_name
from pdrouter.routing.prefix.approximate import PrefixHash
from pdrouter.workloads.recorded import FORMAT_VERSION, MAX_SEQUENCES, Recorded

FLUSH_SECONDS = 1.0
LAST_WRITE_SECONDS = 2.0
FILE_SECONDS = 3600.0
MAX_FILE_BYTES = 64 * 1024 * 1024
FEWEST_FILES = 16  # In a full folder, so that deleting one loses little.
MAX_KNOWN_PREFIXES = 1 << 17
ID_BYTES = 8
REJECTED = Outcome.REJECTED


class Recorder(Collector):
    def __init__(self, folder: Path, key: bytes, max_bytes: int, metrics: Metrics) -> None:
        self._files = TraceFiles(folder, max_bytes)
        self._file_bytes = min(MAX_FILE_BYTES, max_bytes // FEWEST_FILES)
        self._listed_model = metrics.listed_model
        self._now = asyncio.get_running_loop().time
        # Routing's hashes have no key, so anyone could work out those of a guessed prompt.
        self._keyed = blake2b(key=key, digest_size=ID_BYTES)
        self._keyed.update(bytes(self._keyed.block_size + 1))  # Or each copy hashes the key anew.
        self._key_id = self._id(b"key")[:ID_BYTES]
        self._encode = msgspec.json.Encoder().encode_into
        self._lines = bytearray()
        self._known: set[int] = set()  # The prefixes that this file has.
        self._name, self._room, self._ends = "", 0, 0.0
        self._models: set[str] = set()  # That a worker has listed. Another name is a client's text.
        self._gaps = 0

    def add(self, record: Record, request: ClientRequest) -> None:
        if record.outcome is REJECTED or record.api not in GENERATING_APIS:
            return
        now, lines = self._now(), self._lines
        if len(lines) >= self._room or now >= self._ends:
            self._flush()
            self._name, self._room, self._ends = new_name(), self._file_bytes, now + FILE_SECONDS
            self._known.clear()
        ttft, session, model = record.ttft, request.envelope.session, request.model
        if model is None or model not in self._models:
            self._models.add(model := self._listed_model(record))
        usage = record.usage or Usage(record.prompt_tokens, 0, 0, estimated=True)
        line = Recorded(
            FORMAT_VERSION,
            round(time.time() - now + record.arrived, 6),
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.cached_tokens,
            ttft and round(ttft, 4),
            round(record.ended - record.arrived, 4),
            record.outcome.value,
            model,
            record.tenant,
            request.priority,
            request.flex,
            request.streamed,
            min(request.sequences or 1, MAX_SEQUENCES),
            self._key_id,
            session and self._id(f"session {session}".encode(errors="surrogatepass")),
            self._new_prefixes(request.prefix_hashes),
        )
        self._encode(line, self._lines, -1)
        self._lines += b"\n"

    def _new_prefixes(self, hashes: Sequence[PrefixHash]) -> list[tuple[str, int]]:
        """From the longest that the file has already."""
        prefixes, known, copy = [], self._known, self._keyed.copy
        for digest, tokens in reversed(hashes):
            keyed = copy()  # As `_id`, whose call would cost a long prompt too much.
            keyed.update(digest.to_bytes(ID_BYTES))
            prefixes.append((keyed.hexdigest(), tokens))
            if digest in known:
                break
            known.add(digest)
        prefixes.reverse()
        return prefixes

    def _id(self, content: bytes) -> str:
        keyed = self._keyed.copy()
        keyed.update(content)
        return keyed.hexdigest()

    async def keep_flushing(self) -> None:
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                self._flush()
        finally:
            self._flush()
            self._files.close(LAST_WRITE_SECONDS)

    def _flush(self) -> None:
        if lines := self._lines:
            self._lines = bytearray()
            self._room -= len(lines)
            self._files.append(self._name, lines)
        if self._gaps != self._files.gaps or len(self._known) > MAX_KNOWN_PREFIXES:
            self._gaps = self._files.gaps
            self._known.clear()

    def collect(self) -> Iterator[Metric]:
        text = "Requests that were written to the recording, or lost to a full or slow disk."
        counter = CounterMetricFamily("pdrouter_recorded_requests", text, labels=("result",))
        counter.add_metric(("written",), self._files.written)
        counter.add_metric(("dropped",), self._files.dropped)
        yield counter
