"""The routes that workers answer, each with its handler.

Only these reach a worker. Its other routes can stop it, or change its weights.
"""

import re
from collections.abc import Mapping

from pdrouter.engines.base import Api
from pdrouter.gateway.frontend.inference import OK, InferenceHandler
from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol import passed
from pdrouter.gateway.protocol.request import ClientRequest, stored_key
from pdrouter.gateway.proxy.reply import Headers
from pdrouter.routing.events import Stored
from pdrouter.routing.types import DECODE, Leg, Phase

RESPONSE_ID = re.compile(rb'"id":\s*"(resp[\w.:-]{1,252})"')


class ResponsesHandler(InferenceHandler):
    """It tells the dispatcher which worker holds the response."""

    __slots__ = ("_may_be_stored",)

    def _read(self) -> Steps[ClientRequest]:
        request = yield from super()._read()
        self._may_be_stored = request.may_be_stored
        return request

    def respond(self, headers: Headers, body: bytes | bytearray) -> None:
        self._note_id(body)
        super().respond(headers, body)

    def write(self, events: bytes) -> None:
        self._note_id(events)
        super().write(events)

    def end(self, last: bytes) -> None:
        self._note_id(last)
        super().end(last)

    def _note_id(self, answer: bytes | bytearray) -> None:
        choice = self._record.choice
        if self._may_be_stored and choice and (found := RESPONSE_ID.search(answer)):
            self._may_be_stored = False
            phase = DECODE if choice.placement.prefill else Phase.WHOLE
            leg = Leg(choice.leg.job, choice.leg.attempt, phase, choice.placement.decode)
            self._frontend.context.dispatch.tell(Stored(leg, stored_key(found[1])))


class PassedHandler(InferenceHandler):
    """For a route that generates no text. The worker says what type its answer has."""

    __slots__ = ()

    def respond(self, headers: Headers, body: bytes | bytearray) -> None:
        self._response.send(200, headers, body)
        self._close(OK, 200)


class FormHandler(PassedHandler):
    __slots__ = ()

    def _read(self) -> Steps[ClientRequest]:
        yield from ()
        content_type = self._request.headers.get(b"content-type", b"")
        body, resolve = self._request.body, self._frontend.context.registry.aliases.resolver
        return passed.with_form(self._record.api, self._envelope, content_type, body, resolve)


class BodilessHandler(PassedHandler):
    """`find` has checked the method."""

    __slots__ = ()
    methods = (b"GET", b"HEAD", b"POST", b"DELETE")

    def _read(self) -> Steps[ClientRequest]:
        yield from ()
        api, request = self._record.api, self._request
        return passed.without_body(api, self._envelope, request.method, request.path, request.query)


Route = tuple[type[InferenceHandler], Api]


def _handler_of(api: Api) -> type[InferenceHandler]:
    if api.generates:
        return ResponsesHandler if api is Api.RESPONSES else InferenceHandler
    return FormHandler if api in passed.FORM_APIS else PassedHandler


WITH_BODY: Mapping[bytes, Route] = {
    api.encode() + end: (_handler_of(api), api)
    for api in set(Api) - {Api.STORED, Api.VERSION}
    for end in (b"", b"/")
}


def find(request: Request) -> Route | None:
    if (route := WITH_BODY.get(request.path)) is not None:
        return route
    if request.path == Api.VERSION.encode() and request.method in (b"GET", b"HEAD"):
        return BodilessHandler, Api.VERSION
    is_stored = passed.is_stored_route(request.method, request.path)
    return (BodilessHandler, Api.STORED) if is_stored else None
