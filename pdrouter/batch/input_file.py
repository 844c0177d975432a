"""Reads a batch file. All of it is checked before any request is sent."""

import json
from pathlib import Path
from typing import NamedTuple, NoReturn

import xxhash

from pdrouter.engines.base import UNNAMED_APIS, Api
from pdrouter.workloads.lines import BadLine, reading

ID_PREFIX = "batch_req_"
MAX_CUSTOM_ID_CHARACTERS = 1024
URLS = frozenset(Api) - UNNAMED_APIS - {Api.TRANSCRIPTIONS, Api.TRANSLATIONS}
# Each would bring a reply that is not the whole answer.
DROPPED_FIELDS = ("stream", "stream_options", "background")


class Request(NamedTuple):
    line: int
    custom_id: str
    url: Api
    body: bytes
    id: str  # A digest of what was asked, by which a later run knows that an answer still fits.


def read(path: Path) -> dict[str, Request]:
    """By `custom_id`, in the file's order. Raises UsageError."""
    requests: dict[str, Request] = {}
    with reading("batch", path, _refuse_cut) as lines:
        for number, raw in lines:
            if text := raw.strip().lstrip("\ufeff"):  # Files that were joined have a mark each.
                request = _parse(number, text)
                first = requests.setdefault(request.custom_id, request)
                if first is not request:
                    cause = f"line {first.line} has the custom_id {{}} too. Each must be unique"
                    raise BadLine(number, cause, request.custom_id)
        if not requests:
            raise ValueError("it has no requests")
    return requests


def _refuse_cut(_: str) -> NoReturn:
    raise ValueError("it is cut off in its last line")


def _parse(line: int, text: str) -> Request:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too long")
        raise BadLine(line, f"each line must be one whole JSON object ({cause})") from None
    if not isinstance(row, dict):
        raise BadLine(line, "each line must be one JSON object, with custom_id, method, url, body")
    for key in ("custom_id", "url", "body"):
        if key not in row:
            raise BadLine(line, f"it has no {key}. A line has custom_id, method, url and body")
    custom_id, url, body = row["custom_id"], row["url"], row["body"]
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARACTERS):
        cause = f"the custom_id {{}} is not a string of 1 to {MAX_CUSTOM_ID_CHARACTERS} characters"
        raise BadLine(line, cause, custom_id)
    if (method := row.get("method", "POST")) not in ("POST", "post"):
        raise BadLine(line, "the method {} is not POST", method)
    if not (isinstance(url, str) and url in URLS):
        raise BadLine(line, f"the url {{}} is no route that takes JSON, such as {Api.CHAT}", url)
    if not isinstance(body, dict):
        raise BadLine(line, "the body is not a JSON object")
    fields = {name: value for name, value in body.items() if name not in DROPPED_FIELDS}
    sent = json.dumps(fields | {"service_tier": "flex"}, separators=(",", ":")).encode()
    digest = xxhash.xxh3_128_hexdigest(json.dumps([custom_id, url]).encode() + sent)
    return Request(line, custom_id, Api(url), sent, ID_PREFIX + digest)
