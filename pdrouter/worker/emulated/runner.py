"""The timed runner: each step takes as long as a profile says, and reads its text from the pool."""

import asyncio
import logging
import time
from collections.abc import Iterable
from zlib import crc32

from kvtransfer.format import KvFormat
from pdrouter.errors import UsageError
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET, WindowKv
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile, StepLoad
from pdrouter.worker.emulated import language
from pdrouter.worker.emulated.pool import HEAD_SIZE, ToyPool
from pdrouter.worker.engine.model import Model
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Chunk, Sequence
from pdrouter.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

MAX_POOL_BYTES = 1 << 30
TIMER_SLACK_SECONDS = 0.002


def step_load(chunks: Iterable[Chunk]) -> StepLoad:
    prefill = decode = context = pairs = 0
    for chunk in chunks:
        size = chunk.end - chunk.start
        if chunk.samples:
            decode += 1
        else:
            prefill += size
        context += chunk.end
        pairs += size * (chunk.start + chunk.end + 1) // 2
    return StepLoad(prefill, decode, context, pairs)


class TimedRunner:
    def __init__(self, profile: Profile, pool: ToyPool) -> None:
        self._profile = profile
        self._pool = pool
        self._due = 0.0
        # The last step's (length, digest) by sequence, so each context is read from the pool once.
        self._digests: dict[Sequence, tuple[int, int]] = {}

    async def run(self, chunks: list[Chunk]) -> list[Sample]:
        now = time.monotonic()
        # Steps that follow one another keep to one timetable, so timer errors do not add up.
        began = self._due if now - self._due < TIMER_SLACK_SECONDS else now
        self._due = began + self._profile.step_seconds(step_load(chunks))
        samples = self._compute(chunks)
        await asyncio.sleep(self._due - time.monotonic())
        return samples

    def close(self) -> None:
        self._digests.clear()

    def _compute(self, chunks: list[Chunk]) -> list[Sample]:
        known, self._digests = self._digests, {}
        samples = []
        for chunk in chunks:
            sequence = chunk.sequence
            packed = language.pack_tokens(sequence.tokens[chunk.start : chunk.end])
            self._pool.write(chunk.blocks, chunk.start, packed)
            if not chunk.samples:
                continue
            length, digest = known.get(sequence, (None, 0))
            if length != chunk.start:
                packed, digest = self._pool.read(chunk.blocks, chunk.end), 0
            digest = crc32(language.spell(packed), digest)
            self._digests[sequence] = chunk.end, digest
            samples.append(_sample(sequence, digest))
        return samples


def _sample(sequence: Sequence, digest: int) -> Sample:
    sampling = sequence.sampling
    may_end = (
        sampling.max_tokens is None
        and language.END in sampling.end_tokens
        and sequence.generated >= sampling.min_tokens
    )
    token = language.next_token(digest, sequence.tokens[-1], may_end)
    return Sample(token, 0.0, ((token, 0.0),) if sampling.logprobs else ())


def load_emulated(settings: WorkerSettings, profile_name: str) -> Model:
    profile = load_profile(profile_name)
    kv_format = KvFormat(
        model=f"emulated/{settings.model}",
        layers=1,
        kv_heads=1,
        head_size=HEAD_SIZE,
        block_size=settings.block_size,
        layout=settings.kv_layout,
        dtype=settings.kv_dtype,
    )
    window, block_size = WindowKv.of(profile), settings.block_size
    wanted = -(-(settings.max_model_len or 0) // block_size) * block_size
    blocks = settings.pool_blocks(max(profile.kv_tokens, wanted + window.tokens(wanted)))
    if blocks * kv_format.block_bytes > MAX_POOL_BYTES:
        raise UsageError(
            f"a pool of {blocks} blocks is over {MAX_POOL_BYTES} bytes. Lower --kv-blocks."
        )
    max_length = settings.context_length(
        settings.max_model_len or profile.context_tokens,
        window.longest(blocks * block_size) // block_size,
    )
    pool = ToyPool(kv_format, blocks)
    log.info("Emulating %r (%s figures): no model is loaded", profile.name, profile.basis)
    return Model(
        runner=TimedRunner(profile, pool),
        tokenizer=language.ToyTokenizer(),
        kv_format=kv_format,
        pool=pool.memory,
        blocks=blocks,
        max_length=max_length,
        max_running=MAX_RUNNING,
        prefill_budget=PREFILL_BUDGET,
        emulates=profile,
        request_seconds=profile.request_ms / 1000,
        window_tokens=lambda length: window.tokens(min(length, max_length)),
    )
