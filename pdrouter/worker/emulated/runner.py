"""The timed runner: each step takes as long as a profile says, and reads its text from the pool."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import cast
from zlib import crc32

from kvtransfer.format import KvFormat
from pdrouter.errors import UsageError
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET, WindowKv
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.worker.emulated import language
from pdrouter.worker.emulated.grammar import ToyGrammar, compile_form
from pdrouter.worker.emulated.pool import HEAD_SIZE, ToyPool
from pdrouter.worker.emulated.steps import StepLog, step_load
from pdrouter.worker.engine.model import Model
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Chunk, Sequence
from pdrouter.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

MAX_POOL_BYTES = 1 << 30
TIMER_SLACK_SECONDS = 0.002
HOST_SLACK_SECONDS = 0.02  # Between a batch's steps. More means that the process was held up.


@dataclass(slots=True)
class Context:
    """What the next token depends on, of the text so far."""

    length: int
    digest: int
    thought_left: int | None
    offers_tools: bool


class TimedRunner:
    def __init__(self, profile: Profile, pool: ToyPool, step_log: StepLog | None) -> None:
        self._profile = profile
        self._pool = pool
        self._step_log = step_log
        self._due = 0.0
        # The last step's contexts, so that each is read from the pool once.
        self._contexts: dict[Sequence, Context] = {}

    async def run(self, chunks: list[Chunk]) -> list[Sample]:
        now = time.monotonic()
        # Steps that follow one another keep to one timetable. Timer errors then do not add up,
        # nor does the host's work between steps, which a profile includes already.
        continues = any(chunk.sequence in self._contexts for chunk in chunks)
        slack = HOST_SLACK_SECONDS if continues else TIMER_SLACK_SECONDS
        began = self._due if now - self._due < slack else now
        self._due = began + self._profile.step_seconds(step_load(chunks))
        if self._step_log:
            self._step_log.add(chunks)
        samples = self._compute(chunks)
        await asyncio.sleep(self._due - time.monotonic())
        return samples

    def close(self) -> None:
        self._contexts.clear()
        if self._step_log:
            self._step_log.close()

    def _compute(self, chunks: list[Chunk]) -> list[Sample]:
        known, self._contexts = self._contexts, {}
        samples = []
        for chunk in chunks:
            sequence = chunk.sequence
            packed = language.pack_tokens(sequence.tokens[chunk.start : chunk.end])
            self._pool.write(chunk.blocks, chunk.start, packed)
            if not chunk.samples:
                continue
            context = known.get(sequence)
            if context and context.length == chunk.start:
                context.length = chunk.end
                context.digest = crc32(language.spell(packed), context.digest)
            else:
                text = language.spell(self._pool.read(chunk.blocks, chunk.end))
                thought_left = language.thought_left(text)
                context = Context(chunk.end, crc32(text), thought_left, language.offers_tools(text))
            self._contexts[sequence] = context
            samples.append(_sample(sequence, context))
        return samples


def _sample(sequence: Sequence, context: Context) -> Sample:
    try:
        token = _next_token(sequence, context)
    except (ValueError, OverflowError, RecursionError) as error:  # It must not end the engine.
        return Sample(language.END, failure=f"the schema's values cannot be written: {error}")
    return Sample(token, 0.0, ((token, 0.0),) if sequence.sampling.logprobs else ())


def _next_token(sequence: Sequence, context: Context) -> int:
    sampling, digest = sequence.sampling, context.digest
    if context.thought_left == 0:
        context.thought_left = None
        return language.END_THOUGHT
    if context.thought_left:
        context.thought_left -= 1
        may_end = False
    elif sampling.grammar:
        return cast(ToyGrammar, sampling.grammar).next_token(digest)
    else:
        # An agent's limit is tens of thousands of tokens, and it takes reaching that for a fault.
        is_open = sampling.max_tokens is None or context.offers_tools
        may_end = is_open and language.END in sampling.end_tokens
    last = sequence.tokens[-1]
    token = language.next_token(digest, last, may_end)
    while token in sampling.end_tokens and sequence.generated < sampling.min_tokens:
        token = language.next_token(digest, last, may_end=False)
        digest += 1  # There are more words than a request may have stop tokens.
    return token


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
    step_log = StepLog(settings.step_log, profile) if settings.step_log else None
    return Model(
        runner=TimedRunner(profile, pool, step_log),
        tokenizer=language.ToyTokenizer(),
        compile_form=compile_form,
        kv_formats=[kv_format],
        pool=pool.memory,
        blocks=blocks,
        max_length=max_length,
        max_running=MAX_RUNNING,
        prefill_budget=PREFILL_BUDGET,
        emulates=profile,
        request_seconds=profile.request_ms / 1000,
        window_tokens=lambda length: window.tokens(min(length, max_length)),
    )
