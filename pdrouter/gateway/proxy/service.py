"""Opens an exchange for each request, and hands it the dispatcher's actions."""

import logging
from collections import deque
from itertools import count

from pdrouter.engines.base import CHUNKED_APIS, GENERATING_APIS, LOOKUP_APIS, UNNAMED_APIS, Api
from pdrouter.gateway.kv_events.facts import Located
from pdrouter.gateway.protocol.errors import ApiError, internal_error
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.as_chat import as_chat
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.exchange import Exchange
from pdrouter.gateway.proxy.fanout import FanOut, parts_of
from pdrouter.gateway.proxy.reply import Reply, Work
from pdrouter.gateway.telemetry.record import Record
from pdrouter.routing.events import Action, Billed, job_of
from pdrouter.routing.types import Job

CHECKS_PER_LIMIT = 20
CHECKS_PER_KEEP_ALIVE = 5

log = logging.getLogger(__name__)


class ProxyService:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.exchanges: dict[int, Exchange] = {}
        self._due: deque[tuple[Exchange, Action]] = deque()
        self._performing = False
        self._next_time_check = 0.0
        self._job_ids = count(1)

    def open(
        self, request: ClientRequest, located: Located | None, reply: Reply, record: Record
    ) -> Work:
        """What will answer the request, once it is started. Raises ApiError."""
        if request.model is None and request.api not in UNNAMED_APIS and self._has_unlike_models():
            message = "Name a `model`: this gateway has several. GET /v1/models lists them."
            raise ApiError(400, "model_required", message, "model")
        tenant = request.envelope.tenant
        if tenant.has_neighbours and not tenant.shares_cache:
            self._check_isolated(request)
        if request.api is Api.MESSAGES and tenant.salt and self._drops_salt():
            request, reply = as_chat(request, reply)
        context, job = self.context, self._job_for(request, located)
        if (
            job.split_by
            or not job.runs_model
            or context.dispatch.can_place(job)
            or not self._fans_out(request)
        ):
            return Exchange(context, self.exchanges, request, job, reply, record)

        def open_part(part: ClientRequest, part_reply: Reply, counts_prompt: bool) -> Work:
            job = self._job_for(part)
            return Exchange(context, self.exchanges, part, job, part_reply, record, counts_prompt)

        return FanOut(request, reply, open_part)

    def perform(self, actions: list[Action]) -> None:
        due = self._due
        for action in actions:
            if type(action) is Billed:
                self.context.telemetry.note_bill(action)
            elif exchange := self.exchanges.get(job_of(action)):  # One that has left has no legs.
                due.append((exchange, action))
        if self._performing:  # An action caused these. Order is kept, so they wait.
            return
        self._performing = True
        try:
            while due:
                exchange, action = due.popleft()
                try:
                    exchange.perform(action)
                except Exception:
                    _fail_for_error(exchange)
        finally:
            self._performing = False

    def tick(self) -> None:
        for leg in self.context.dispatch.watched:
            if exchange := self.exchanges.get(leg.job):
                exchange.report_progress(leg)
        now, limits = self.context.loop.time(), self.context.limits
        if now >= self._next_time_check:
            # At every tick, thousands of open streams would cost more than their tokens do.
            shortest = min(
                limits.first_token_seconds, limits.between_tokens_seconds, limits.unstreamed_seconds
            )
            keep_alive = limits.keep_alive_seconds / CHECKS_PER_KEEP_ALIVE
            self._next_time_check = now + min(shortest / CHECKS_PER_LIMIT, keep_alive)
            for exchange in list(self.exchanges.values()):
                try:
                    exchange.check_time(now)
                except Exception:
                    _fail_for_error(exchange)

    def _job_for(self, request: ClientRequest, located: Located | None = None) -> Job:
        api, split_by = request.api, []
        if request.sequences == 1 and api in GENERATING_APIS:
            for name, dialect in self.context.registry.dialects.items():
                if dialect.can_split(api, request.body):
                    split_by.append(name)
        return Job(
            id=next(self._job_ids),
            model=request.model,
            tokens=located.tokens if located else request.tokens,
            prefix_hashes=request.prefix_hashes,
            split_by=frozenset(split_by),
            runs_model=api not in LOOKUP_APIS,
            session=request.envelope.session,
            priority=request.priority,
            streamed=request.streamed,
            held=located.held if located else None,
            flex=request.flex,
            fingerprint=request.envelope.fingerprint,
            stored=request.stored,
            tenant=request.envelope.tenant.name,
            sequences=request.sequences or 1,
            is_further=request.is_further,
            is_one_context=api in GENERATING_APIS,
        )

    def _check_isolated(self, request: ClientRequest) -> None:
        """Where a prefix cache takes no salt, an answer's time tells what others have sent."""
        api, registry = request.api, self.context.registry
        if not any(api in dialect.unsalted_apis for dialect in registry.dialects.values()):
            return
        workers = self.context.dispatch.workers
        for name, endpoint in registry.endpoints.items():
            server = endpoint.server
            if not (server.caches_prefixes and api in server.dialect.unsalted_apis):
                continue
            # One that is still starting passes for serving every model.
            is_known = server.model_cards or (server.probed.is_set() and server.problem is None)
            if is_known and name in workers and workers[name].serves(request.model):
                message = (
                    f"This model's workers take no cache salt on {api}, so it cannot keep "
                    f"tenants' prompts apart. Start them with {server.dialect.no_cache_flag}, or "
                    "set `shared_cache` for this tenant."
                )
                raise ApiError(403, "route_not_isolated", message)

    def _drops_salt(self) -> bool:
        return not all(it.salts_messages for it in self.context.registry.dialects.values())

    def _has_unlike_models(self) -> bool:
        """Whether a request that names none could get either. Aliases and adapters do not count."""
        cards = (server.model_cards for server in self.context.registry.servers.values())
        bases = [{card["id"] for card in own if not card.get("parent")} for own in cards if own]
        return len(bases) > 1 and not set.intersection(*bases)

    def _fans_out(self, request: ClientRequest) -> bool:
        """For a request that no worker can take as it is. If not, the dispatcher says why."""
        dispatch = self.context.dispatch
        serving = [worker for worker in dispatch.workers.values() if worker.serves(request.model)]
        several = request.api in CHUNKED_APIS and (request.sequences or 0) > 1
        if several and dispatch.can_place(self._job_for(next(parts_of(request))[0]), soon=True):
            return True
        if serving and not any(worker.spec.serves_whole for worker in serving):
            dialects = self.context.registry.dialects.values() if request.api.generates else ()
            fields = (dialect.split_barred_by(request.api, request.body) for dialect in dialects)
            field = next(filter(None, fields), None)
            message = (
                f"{f'A request with `{field}`' if field else 'This request'} cannot be split into "
                "a prefill and a decode, and no worker for its model can serve one whole. Add a "
                "worker with the role `both`."
            )
            raise ApiError(400, "needs_whole_worker", message, field)
        return False


def _fail_for_error(exchange: Exchange) -> None:
    log.exception("request %s broke the gateway", exchange.record.request_id)
    exchange.give_up(internal_error())
