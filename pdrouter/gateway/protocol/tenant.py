"""Whose a request is, and what that lets it ask for."""

import fnmatch
import re

from msgspec import Struct

from pdrouter.config.settings import MAX_PRIORITY, TenantSettings


class Tenant(Struct, frozen=True):
    name: str
    weight: float = 1.0
    models: re.Pattern[str] | None = None  # None allows all.
    priority: int = -MAX_PRIORITY  # The most urgent that it may ask for.

    def allows(self, model: str) -> bool:
        return self.models is None or self.models.match(model) is not None


ANYONE = Tenant("")  # The caller of a gateway that takes no key, or one that has shown none yet.


def tenant_from(settings: TenantSettings) -> Tenant:
    # Only `*` is special in a model's name.
    patterns = (fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", each)) for each in settings.models)
    models = re.compile("|".join(patterns)) if settings.models else None
    return Tenant(settings.name, settings.weight, models, settings.priority)
