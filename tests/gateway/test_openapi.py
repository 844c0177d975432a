"""`/openapi.json` lists the routes that workers answer, and only real ones."""

from types import SimpleNamespace

import jsonschema
from fastapi.openapi.models import OpenAPI

from pdrouter.engines.base import Api
from pdrouter.gateway.frontend import routes
from tests.support.rig import CHAT, chat, pool


def test_every_route_is_listed(rig):
    document = rig.gateway(pool("both", rig.engine())).http.get("/openapi.json").json()
    OpenAPI.model_validate(document)
    assert {*Api, "/v1/responses/{id}/cancel", "/v1/models", "/ready"} <= document["paths"].keys()
    operations = [
        (method, path, operation)
        for path, by_method in document["paths"].items()
        for method, operation in by_method.items()
    ]
    for method, path, operation in operations:
        sent = SimpleNamespace(method=method.upper().encode(), path=path.encode())
        sent.path = sent.path.replace(b"{id}", b"resp_1")
        assert (routes.find(sent) is not None) == (operation.get("tags") == ["inference"]), path
    assert len({operation["operationId"] for *_, operation in operations}) == len(operations)
    body = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
    jsonschema.validate(chat(stream=True, next_months_field=1), body["schema"])
