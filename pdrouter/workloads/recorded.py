"""A line of the files that `serve --record` writes."""

from typing import Annotated

from msgspec import Meta, Struct

from pdrouter.workloads.request import MAX_PRIORITY, MAX_TOKENS

FORMAT_VERSION = 1
MAX_SEQUENCES = 1024

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class Recorded(Struct, gc=False, omit_defaults=True):
    pdrouter_trace: int  # The format's version. Each line has it, so files can be cut and joined.
    time: Seconds  # Of its arrival, since 1970.
    input_tokens: Tokens
    output_tokens: Tokens  # Of all its sequences.
    cached_tokens: Tokens = 0  # Also where the engine does not tell.
    ttft: Seconds | None = None
    seconds: Seconds = 0.0
    outcome: str = "ok"
    model: str = ""
    tenant: str = ""
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    flex: bool = False
    streamed: bool = True
    sequences: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    key: str = ""  # Lines with the same one have ids that compare.
    session: str = ""
    # Ever longer prefixes of the prompt, each as an id and the gateway's estimate of its tokens.
    # Where an earlier line has the first, those before it are left out.
    prefixes: list[tuple[str, Tokens]] = []
