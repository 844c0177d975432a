"""Who may call what."""

import hmac
from collections.abc import Mapping

from pdrouter.config.settings import Settings
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.tenant import ANYONE, Tenant, tenants_by_key


class Access:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        # A lookup compares bytes only once their keyed hashes match, so its time tells nothing.
        self._by_key = tenants_by_key(settings)
        self.has_api_keys = bool(self._by_key)
        self._by_name = {tenant.name: tenant for tenant in self._by_key.values()}
        self.has_one_tenant = len(self._by_name) <= 1
        self._admin_key = settings.admin_key.encode() if settings.admin_key else None

    def check_client(self, headers: Mapping[bytes, bytes]) -> Tenant:
        return self._tenant_of(headers) if self.has_api_keys else ANYONE

    def check_viewer(self, headers: Mapping[bytes, bytes]) -> str | None:
        """The tenant whose requests alone the viewer may see. None if it may see all."""
        if self._is_admin(headers) or not (self.has_api_keys or self._admin_key):
            return None
        return self._tenant_of(headers).name

    def models_shown(self, viewer: str | None, models: list[str]) -> list[str]:
        if viewer is None:
            return models
        tenant = self._by_name.get(viewer)  # A reload may just have removed it.
        return list(filter(tenant.allows, models)) if tenant else []

    def check_admin(self, headers: Mapping[bytes, bytes]) -> None:
        if self._admin_key is None:
            message = "This gateway has no admin key, so its fleet cannot be changed."
            raise ApiError(403, "admin_disabled", message)
        if not self._is_admin(headers):
            raise ApiError(401, "invalid_admin_key", "Changing the fleet takes the admin key.")

    def _tenant_of(self, headers: Mapping[bytes, bytes]) -> Tenant:
        bearer, other = _shown(headers)
        if (tenant := self._by_key.get(bearer) or self._by_key.get(other)) is None:
            raise wrong_key()
        return tenant

    def _is_admin(self, headers: Mapping[bytes, bytes]) -> bool:
        key = self._admin_key
        return key is not None and any(hmac.compare_digest(it, key) for it in _shown(headers))


def wrong_key() -> ApiError:
    message = "The API key is missing or wrong. Send `Authorization: Bearer <key>`."
    return ApiError(401, "invalid_api_key", message)


def _shown(headers: Mapping[bytes, bytes]) -> tuple[bytes, bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    # Anthropic's clients use the second header.
    return token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
