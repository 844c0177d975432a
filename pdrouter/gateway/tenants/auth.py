"""Who may call what."""

import hmac
from collections.abc import Mapping, Sequence

from pdrouter.config.settings import Settings
from pdrouter.gateway.protocol.errors import ApiError


class Access:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        api_keys, admin_key = settings.api_keys, settings.admin_key
        self.has_api_keys = bool(api_keys)
        self._api_keys = [key.encode() for key in api_keys]
        self._admin_keys = [admin_key.encode()] if admin_key else []

    def check_client(self, headers: Mapping[bytes, bytes]) -> None:
        if self._api_keys:
            _require(headers, self._api_keys)

    def check_viewer(self, headers: Mapping[bytes, bytes]) -> None:
        if keys := self._admin_keys + self._api_keys:
            _require(headers, keys)

    def check_admin(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._admin_keys:
            message = "This gateway has no admin key, so its fleet cannot be changed."
            raise ApiError(403, "admin_disabled", message)
        if not _shows(headers, self._admin_keys):
            raise ApiError(401, "invalid_admin_key", "Changing the fleet takes the admin key.")


def wrong_key() -> ApiError:
    message = "The API key is missing or wrong. Send `Authorization: Bearer <key>`."
    return ApiError(401, "invalid_api_key", message)


def _require(headers: Mapping[bytes, bytes], keys: Sequence[bytes]) -> None:
    if not _shows(headers, keys):
        raise wrong_key()


def _shows(headers: Mapping[bytes, bytes], keys: Sequence[bytes]) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    # Anthropic's clients use the second header.
    shown = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return any(hmac.compare_digest(given, key) for given in shown for key in keys)
