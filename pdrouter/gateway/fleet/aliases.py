"""Which model serves a request that names an alias.

A conversation's model follows from a hash of it, so replicas agree and nothing is stored.
"""

import math
from collections.abc import Callable, Sequence

from xxhash import xxh3_64_intdigest, xxh32_hexdigest

from pdrouter.config.aliases import models_of, pattern_of
from pdrouter.config.settings import Alias, AliasModel
from pdrouter.engines.base import Api, value_of
from pdrouter.engines.models import Card, context_tokens
from pdrouter.gateway.protocol.prompt import opening_of
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.tenant import Tenant


def ranked(models: Sequence[AliasModel], conversation: bytes) -> list[str]:
    """Weighted rendezvous hashing: a change to one weight moves conversations only to or from
    that model. A model of weight 0 is left out."""
    key = xxh3_64_intdigest(conversation)

    def arrival(model: AliasModel) -> float:
        uniform = (xxh3_64_intdigest(model.name.encode(), key) + 1) / 2**64
        return -math.log(uniform) / model.weight

    return [model.name for model in sorted((it for it in models if it.weight), key=arrival)]


def response_mark(model: str) -> str:
    """It ends the id of a response that was asked of an alias, so it must not change."""
    return f"_m{xxh32_hexdigest(model.encode())}"


class Aliases:
    def __init__(self, is_listed: Callable[[str], bool], can_serve: Callable[[str], bool]) -> None:
        self._is_listed, self._can_serve = is_listed, can_serve
        self.configure([])

    def configure(self, aliases: list[Alias]) -> None:
        self._models = {alias.name: models_of(alias) for alias in aliases}
        self._patterns = [(pattern_of(name), name) for name in self._models if "*" in name]
        # None if there is no alias, so that requests pay nothing.
        self.resolver = self._resolve if aliases else None

    def find(self, name: str, tenant: Tenant) -> str | None:
        """An alias of that very name comes first, then a real model, then the first pattern.

        A tenant must be allowed the alias as it is written. If the asked name were enough, any
        wildcard of its own would open every pattern's model to it.
        """
        if name in self._models:
            return name if tenant.allows(name) else None
        matched = (alias for pattern, alias in self._patterns if pattern.match(name))
        alias = next(filter(tenant.allows, matched), None)
        return None if alias is None or self._is_listed(name) else alias

    def cards(self, real: dict[str, Card], tenant: Tenant, *asked: str) -> dict[str, Card]:
        """For each alias that has a listed model, and each name `asked` that matches one."""
        cards = {}
        for name in (*self._models, *asked):
            if (alias := self.find(name, tenant)) is None:
                continue
            models = sorted(self._models[alias], key=lambda model: -model.weight)
            if own := [real[it.name] for it in models if it.weight and it.name in real]:
                contexts = list(filter(None, map(context_tokens, own)))
                shortest = {"max_model_len": min(contexts)} if contexts else {}
                cards[name] = own[0] | {"id": name} | shortest
        return cards

    def _resolve(self, request: ClientRequest, pieces: list[bytes]) -> None:
        if not (alias := request.model and self.find(request.model, request.envelope.tenant)):
            return
        models = self._models[alias]
        model = models[0].name if len(models) == 1 else self._choose(models, request, pieces)
        request.alias, request.model = alias, model
        request.body = request.body | {"model": model}
        if request.api is Api.RESPONSES:
            request.response_mark = response_mark(model)

    def _choose(self, models: list[AliasModel], request: ClientRequest, pieces: list[bytes]) -> str:
        if request.stored:  # Only the workers of the model that gave that response hold it.
            last = str(value_of(request.body, "previous_response_id"))
            marked = (model for model in models if last.endswith(response_mark(model.name)))
            return next(marked, models[0]).name
        envelope = request.envelope
        conversation = envelope.session.encode() or opening_of(pieces)
        choices = ranked(models, conversation or envelope.fingerprint.to_bytes(8))
        return next(filter(self._can_serve, choices), choices[0])
