"""The connector's real halves, called in the order in which vLLM calls them."""

import secrets
from dataclasses import dataclass, field

from kvtransfer import KvAgent
from kvtransfer.vllm.agent_thread import AgentThread
from kvtransfer.vllm.scheduler import Room, Scheduler
from kvtransfer.vllm.worker import Worker
from tests.support.processes import wait_until


@dataclass
class Request:
    prompt_token_ids: list
    kv_transfer_params: object = None
    request_id: str = field(default_factory=secrets.token_hex)
    num_computed_tokens: int = 0
    cache_salt: object = None
    lora_request: object = None
    mm_features: object = None
    prompt_embeds: object = None

    @property
    def num_prompt_tokens(self):
        return len(self.prompt_token_ids)


class Engine:
    """`caches` has one for each tensor-parallel rank."""

    def __init__(self, *caches, wire_dtype=None, pool_blocks=8, lease_seconds=60.0):
        self.caches = caches
        room = Room(pool_blocks * caches[0].block_size, caches[0].block_size)
        self.scheduler = Scheduler(room, room, len(caches), lease_seconds)
        self.workers = []
        for cache in caches:
            pool = cache.pool(wire_dtype, blocks=pool_blocks)
            agent = KvAgent(
                [part.format for part in pool.parts],
                pool.tensor,
                transport="tcp",
                lease_seconds=lease_seconds,
                stall_seconds=60,
            )
            self.workers.append(Worker(pool, AgentThread(agent)))
        self.reports = []

    def close(self):
        for worker in self.workers:
            worker.close()

    def step(self, scheduled=None, blocks=(), finish=lambda: None):
        operations = self.scheduler.build_metadata(scheduled or {}, lambda _: (blocks,))
        reports = []
        for worker in self.workers:
            worker.begin(operations)
            worker.save()
            reports.append(worker.report())
        self.reports += reports
        outcome = finish()
        for key in reports[0].offered:
            self.scheduler.offered(key, {n: each.offered[key] for n, each in enumerate(reports)})
        self.scheduler.done(self.all_say("sent") | self.all_say("received"))
        return outcome

    def said(self, what):
        return [key for report in self.reports for key in getattr(report, what)]

    def all_say(self, what):
        keys = self.said(what)
        return {key for key in keys if keys.count(key) == len(self.workers)}

    def wait(self, what, request):
        wait_until(lambda: self.step() or request.request_id in self.all_say(what), what=what)

    def prefill(self, tokens, blocks, answered=True):
        request = Request(list(range(tokens)), {"do_remote_decode": True})
        key = request.request_id
        self.scheduler.arrive(request)
        assert self.scheduler.tokens_to_load(key, 0) == 0
        self.scheduler.admit(key, lambda: (blocks,), 0)
        held, params = self.step(
            {key: tokens}, blocks, lambda: self.scheduler.finish(key, answered)
        )
        assert held
        return request, params

    def expect(self, tokens, params):
        request = Request(list(range(tokens)), params)
        self.scheduler.arrive(request)
        self.step()
        return request

    def admit(self, request, blocks, cached=0):
        key = request.request_id
        self.scheduler.admit(key, lambda: (blocks,), self.scheduler.tokens_to_load(key, cached))

    def load(self, request, blocks, cached=0):
        """Whether it succeeded."""
        self.admit(request, blocks, cached)
        self.wait("received", request)
        return request.request_id not in self.said("failed")
