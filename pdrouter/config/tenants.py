"""Who may call a gateway: its tenants, of which `api_keys` is one."""

import unicodedata

from msgspec.structs import asdict, replace

from pdrouter.config.access import check_key
from pdrouter.config.routing import check_targets, slo_of
from pdrouter.config.settings import (
    MAX_PRIORITY,
    BadSetting,
    Settings,
    Targets,
    TenantSettings,
    TenantTargets,
)
from pdrouter.routing.types import TenantSpec

DEFAULT_TENANT = "default"


def tenants_of(settings: Settings) -> list[TenantSettings]:
    """Empty if the gateway takes no key."""
    if not settings.api_keys:
        return settings.tenants
    default = TenantSettings(DEFAULT_TENANT, settings.api_keys)
    if not settings.tenants:  # There is nobody to keep it apart from, or behind.
        return [replace(default, priority=-MAX_PRIORITY, shared_cache=True)]
    return [*settings.tenants, default]


def specs_of(settings: Settings) -> tuple[TenantSpec, ...]:
    """For the dispatcher. The callers of a gateway that takes no key are one tenant too."""
    specs = []
    for tenant in tenants_of(settings):
        own = tenant.targets != TenantTargets()
        slo = slo_of(targets_of(tenant, settings.targets)) if own else None
        specs.append(TenantSpec(tenant.name, tenant.weight, slo, **asdict(tenant.limits)))
    return tuple(specs) or (TenantSpec(DEFAULT_TENANT),)


def targets_of(tenant: TenantSettings, fleet: Targets) -> Targets:
    own = {key: value for key, value in asdict(tenant.targets).items() if value is not None}
    return replace(fleet, **own)


def check_tenants(settings: Settings) -> None:
    for index, key in enumerate(settings.api_keys):
        check_key(key, "api_keys", index)
    owners = dict.fromkeys(settings.api_keys, DEFAULT_TENANT)
    names: set[str] = set()
    for index, tenant in enumerate(settings.tenants):
        at, name = ("tenants", index), tenant.name
        if any(unicodedata.category(char) in ("Cc", "Cs") for char in name):
            raise BadSetting((*at, "name"), "a name may hold no control character")
        if name in names:
            raise BadSetting((*at, "name"), f"two tenants are named {name!r}")
        if name == DEFAULT_TENANT and settings.api_keys:
            message = f"{name!r} is the tenant of `api_keys`, --api-key and PDROUTER_API_KEY"
            raise BadSetting((*at, "name"), message)
        names.add(name)
        for number, key in enumerate(tenant.keys):
            check_key(key, *at, "keys", number)
            if (owner := owners.setdefault(key, name)) != name:
                raise BadSetting((*at, "keys", number), f"the tenant {owner!r} has this key too")
        check_targets(targets_of(tenant, settings.targets), *at)
    check_key(settings.admin_key, "admin_key")
    if settings.admin_key in owners:
        raise BadSetting(("admin_key",), "the admin key must differ from every API key")
