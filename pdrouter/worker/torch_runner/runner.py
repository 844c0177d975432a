"""Runs steps on a thread of their own, so the event loop keeps serving."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch

from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Chunk, Sequence
from pdrouter.worker.torch_runner.network import Network
from pdrouter.worker.torch_runner.pool import KvCache
from pdrouter.worker.torch_runner.sampler import sample


class TorchRunner:
    def __init__(self, network: Network, cache: KvCache, threads: int) -> None:
        self._network = network
        self._cache = cache
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (threads,))

    def warm_up(self) -> None:
        """Writes to block 0, so it must come before any request."""
        chunk = Chunk(Sequence([0]), 0, 1, [0], samples=True)
        self._thread.submit(self._step, [chunk]).result()

    async def run(self, chunks: list[Chunk]) -> list[Sample]:
        return await asyncio.wrap_future(self._thread.submit(self._step, chunks))

    def close(self) -> None:
        self._network.stopping.set()
        self._thread.shutdown(wait=False)

    def _step(self, chunks: list[Chunk]) -> list[Sample]:
        with torch.inference_mode():
            logits = self._network.step(chunks, self._cache)
            if self._network.device.type == "cuda":
                # Transfers bypass torch's stream, so every write must have landed by now.
                torch.cuda.synchronize(self._network.device)
            return sample(logits, [chunk.sequence for chunk in chunks if chunk.samples])
