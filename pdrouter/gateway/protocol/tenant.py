"""Whose a request is, and the marks that keep its traces in an engine apart from others'."""

import hashlib
import re

import msgspec

from pdrouter.config.aliases import pattern_of
from pdrouter.config.settings import MAX_PRIORITY, Settings, TenantSettings
from pdrouter.config.tenants import DEFAULT_TENANT, tenants_of

TAG_DIGITS = 12
TAGGED_RESPONSE = re.compile(rf"resp_(t[0-9a-f]{{{TAG_DIGITS}}}_)")


class Tenant(msgspec.Struct, frozen=True):
    name: str
    weight: float = 1.0
    models: re.Pattern[str] | None = None  # None allows all.
    priority: int = -MAX_PRIORITY  # The most urgent that it may ask for.
    concurrency: int | None = None
    salt: str = ""  # Empty if no tenant has a cache of its own.
    tag: str = ""  # In its responses' ids. The default tenant has the ids that engines choose.
    has_neighbours: bool = False  # Whether the fleet has other tenants.
    shares_cache: bool = True

    @property
    def is_capped(self) -> bool:
        return self.priority > -MAX_PRIORITY

    def allows(self, model: str) -> bool:
        return self.models is None or self.models.match(model) is not None

    def salt_with(self, clients: str) -> str:
        return _digest(self.salt, clients)

    def media_id(self, clients: str) -> str:
        return _digest(self.salt, "media", clients)

    def response_id(self, nonce: int) -> str:
        return f"resp_{self.tag}{nonce:016x}"

    def owns(self, response_id: str) -> bool:
        """No client chooses an id, so one with this tag was made for this tenant or not at all."""
        found = TAGGED_RESPONSE.match(response_id)
        return self.tag == (found[1] if found else "")


NOBODY = Tenant("")  # A caller that has shown no key yet.
ANYONE = Tenant(DEFAULT_TENANT)  # The caller of a gateway that takes no key.


def tenants_by_key(settings: Settings) -> dict[bytes, Tenant]:
    listed = tenants_of(settings)
    # Those that share a cache are salted too, or they could send another's salt as their own.
    is_salted = not all(each.shared_cache for each in listed)
    tenants = [(each.keys, _tenant(each, is_salted, len(listed) > 1)) for each in listed]
    return {key.encode(): tenant for keys, tenant in tenants for key in keys}


def _tenant(settings: TenantSettings, is_salted: bool, has_neighbours: bool) -> Tenant:
    name = settings.name
    return Tenant(
        name,
        settings.weight,
        pattern_of(*settings.models) if settings.models else None,
        settings.priority,
        settings.limits.concurrency,
        salt=_digest("salt", "" if settings.shared_cache else name) if is_salted else "",
        tag="" if name == DEFAULT_TENANT else f"t{_digest('tag', name)[:TAG_DIGITS]}_",
        has_neighbours=has_neighbours,
        shares_cache=settings.shared_cache,
    )


def _digest(*parts: str) -> str:
    """It needs no secret: a client's salt reaches an engine only through it. Stored responses
    outlive a gateway's release, so it must not change."""
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]
