"""The routes that workers answer, as OpenAPI paths. FastAPI never sees their requests.

Bodies pass through whole, so the schemas name only the usual fields, and allow any other.
"""

from pdrouter.engines.base import UNNAMED_APIS, Api
from pdrouter.gateway.protocol.passed import FORM_APIS, STORED_METHODS
from pdrouter.gateway.protocol.streams import Json

JSON = "application/json"
OBJECT: Json = {"type": "object", "additionalProperties": True}
OBJECTS: Json = {"type": "array", "items": OBJECT}
TEXT_OR_LIST: Json = {"anyOf": [{"type": "string"}, {"type": "array", "items": {}}]}
MODEL: Json = {"type": "string", "description": "A model or an alias from `GET /v1/models`."}
FILE: Json = {"type": "string", "format": "binary"}
PROMPTS: dict[Api, Json] = {
    Api.CHAT: {"messages": OBJECTS},
    Api.MESSAGES: {"messages": OBJECTS},
    Api.COUNT_TOKENS: {"messages": OBJECTS},
    Api.COMPLETIONS: {"prompt": TEXT_OR_LIST},
    Api.RESPONSES: {"input": TEXT_OR_LIST},
    Api.EMBEDDINGS: {"input": TEXT_OR_LIST},
    Api.TRANSCRIPTIONS: {"file": FILE},
    Api.TRANSLATIONS: {"file": FILE},
}


def inference_paths() -> Json:
    paths = {api.value: {"post": _with_body(api)} for api in Api if api not in UNNAMED_APIS}
    paths[Api.VERSION.value] = {"get": _operation("engine_version", "Any worker answers.")}
    named = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
    for suffix, methods in STORED_METHODS.items():
        end = (suffix or b"").decode()
        paths[Api.STORED + end] = {
            verb: _operation(f"{verb}_response{end}", "The worker that holds it answers.")
            | {"parameters": named}
            for verb in (method.decode().lower() for method in methods)
        }
    return paths


def _with_body(api: Api) -> Json:
    fields = {"model": MODEL} | PROMPTS.get(api, {})
    served = "Split between two workers, or served whole." if api.generates else "Served whole."
    operation = _operation(api.name.lower(), served)
    if api.generates:
        fields["stream"] = {"type": "boolean"}
        operation["responses"]["200"]["content"]["text/event-stream"] = {}
    kind = "multipart/form-data" if api in FORM_APIS else JSON
    content = {kind: {"schema": OBJECT | {"properties": fields}}}
    return operation | {"requestBody": {"required": True, "content": content}}


def _operation(name: str, description: str) -> Json:
    return {
        "tags": ["inference"],
        "operationId": name.replace("/", "_"),
        "description": description,
        "responses": {
            "200": {"description": "The worker's answer.", "content": {JSON: {}}},
            "default": {"description": "An error.", "content": {JSON: {"schema": OBJECT}}},
        },
    }
