"""Requests to the routes that generate no text. Workers' answers to them pass back as they are."""

import re

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.confine import check_owner
from pdrouter.gateway.protocol.form import read_form
from pdrouter.gateway.protocol.json_text import Buffer
from pdrouter.gateway.protocol.request import (
    ClientRequest,
    Envelope,
    Resolver,
    Verbatim,
    describe,
    stored_key,
)

FORM_APIS = frozenset({Api.TRANSCRIPTIONS, Api.TRANSLATIONS})
STORED_PATH = re.compile(rb"/v1/responses/(\w[\w.:-]{0,255})(/cancel|/input_items)?/?")
STORED_METHODS = {None: (b"GET", b"DELETE"), b"/cancel": (b"POST",), b"/input_items": (b"GET",)}


def is_stored_route(method: bytes, path: bytes) -> bool:
    found = STORED_PATH.fullmatch(path)
    return found is not None and method in STORED_METHODS[found[2]]


def without_body(
    api: Api, envelope: Envelope, method: bytes, path: bytes, query: bytes
) -> ClientRequest:
    request = describe(api, envelope, {})
    target = path.rstrip(b"/") + (b"?" + query if query and query.isascii() else b"")
    body = b"" if method == b"POST" else None
    request.verbatim = Verbatim(b"GET" if method == b"HEAD" else method, target.decode(), body)
    if found := STORED_PATH.fullmatch(path):
        check_owner(envelope.tenant, found[1].decode(), "response_id")
        request.stored = stored_key(found[1])
    return request


def with_form(
    api: Api, envelope: Envelope, content_type: bytes, raw: Buffer, resolve: Resolver | None
) -> ClientRequest:
    form = read_form(content_type, raw)
    request = describe(api, envelope, {"model": form.model.decode(errors="replace")}, None, resolve)
    if request.alias is not None:
        form = read_form(content_type, raw, request.model)
    request.verbatim = Verbatim(b"POST", api, form.body, form.content_type)
    return request
