"""Holds a request to what its tenant may ask of an engine."""

from pdrouter.engines.base import LOOKUP_APIS, Api, Body, value_of
from pdrouter.gateway.protocol.errors import ApiError, unknown_model
from pdrouter.gateway.protocol.tenant import Tenant

UNSALTED_APIS = {Api.COHERE_CHAT: Api.CHAT, Api.COHERE_EMBED: Api.EMBEDDINGS}  # And what to use.


def confine(api: Api, tenant: Tenant, body: Body) -> Body:
    """Edits make a copy. Raises ApiError."""
    if "previous_response_id" in body:
        last = value_of(body, "previous_response_id")
        if api is Api.RESPONSES and last and isinstance(last, str):
            check_owner(tenant, last, "previous_response_id")
    if "background" in body and tenant.has_neighbours and api is Api.RESPONSES:
        _check_foreground(body)
    if tenant.models is not None and "lora_path" in body:
        _check_adapters(tenant, value_of(body, "lora_path"))
    if "priority" in body and tenant.is_capped:
        body = _with_capped_priority(tenant, body)
    if tenant.salt and api not in LOOKUP_APIS:
        body = body | {"cache_salt": _salt(api, tenant, body)}
    return body


def check_owner(tenant: Tenant, response_id: str, param: str) -> None:
    if not tenant.owns(response_id):
        message = f"Response with id {response_id[:200]!r} not found."
        raise ApiError(404, "response_not_found", message, param)


def _check_foreground(body: Body) -> None:
    """Streamed too, since vLLM goes on with such a stream when its client has left."""
    if value_of(body, "background") not in (None, False):  # An engine makes true of "yes".
        message = (
            "Tenants share this fleet, and a `background` response would run outside their limits "
            "and usage. Leave it out and stream the response, or use `pdrouter batch`."
        )
        raise ApiError(400, "background_not_allowed", message, "background")


def _check_adapters(tenant: Tenant, given: object) -> None:
    """SGLang runs these, whatever the `model`."""
    for name in filter(None, given if isinstance(given, list) else [given]):
        if not (isinstance(name, str) and tenant.allows(name)):
            raise unknown_model(name if isinstance(name, str) else None)


def _with_capped_priority(tenant: Tenant, body: Body) -> Body:
    priority = value_of(body, "priority")
    if priority is None:
        return {name: value for name, value in body.items() if name != "priority"}
    if type(priority) is not int:  # An engine would make a number of "-5" or -5.0.
        raise ApiError(400, "invalid_priority", "`priority` must be a whole number.", "priority")
    return body | {"priority": max(priority, tenant.priority)}


def _salt(api: Api, tenant: Tenant, body: Body) -> str:
    if api in UNSALTED_APIS:
        message = (
            f"Engines take no cache salt on {api}, so it cannot keep tenants' prompts apart. "
            f"Use {UNSALTED_APIS[api]}."
        )
        raise ApiError(403, "route_not_isolated", message)
    if (given := value_of(body, "cache_salt")) is None:
        return tenant.salt
    if not (given and isinstance(given, str)):
        raise ApiError(
            400, "invalid_type", "`cache_salt` must be text, and not empty.", "cache_salt"
        )
    return tenant.salt_with(given)
