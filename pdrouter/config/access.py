"""Checks that the keys and certificates which were asked for will be enforced."""

import re

from pdrouter import net
from pdrouter.config.settings import BadSetting, Settings

MAX_KEY_CHARACTERS = 4096
KEY = re.compile(r"[!-~]+")
# What a shell, the kubelet, cmd.exe or a template engine would have replaced.
UNEXPANDED = re.compile(r"^\$[A-Za-z_]\w*$|\$[A-Z_]{3,}$|\$\{.*\}|\$\(.*\)|^%\w+%$|\{\{.*\}\}")


def check_key(key: str | None, *path: str | int) -> None:
    if key is None:
        return
    if not KEY.fullmatch(key):
        raise BadSetting(path, "a key must be printable ASCII with no spaces, and not empty")
    if len(key) > MAX_KEY_CHARACTERS:
        raise BadSetting(path, f"a key may have {MAX_KEY_CHARACTERS} characters at most")
    if UNEXPANDED.search(key):
        raise BadSetting(
            path, "a key looks like a variable that was not expanded. In a file, write ${NAME}"
        )


def checks_clients(settings: Settings) -> bool:
    return bool(settings.api_keys or settings.tenants or settings.tls.ca_file)


def check_exposure(settings: Settings) -> None:
    """A gateway that checks no client lends the workers' credentials to whoever reaches it."""
    if checks_clients(settings) or settings.allow_anonymous:
        return
    has_credentials = any(pool.api_key or pool.tls.cert_file for pool in settings.pools)
    if has_credentials and not net.is_loopback(settings.host):
        raise BadSetting(
            ("host",),
            f"anyone who can reach {settings.host} could use the workers' key or certificate. "
            "Give clients a key with PDROUTER_API_KEY, or pass --allow-anonymous",
        )
