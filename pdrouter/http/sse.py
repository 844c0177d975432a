"""The framing of server-sent events. No I/O."""

DONE = b"data: [DONE]\n\n"


def split_event(event: bytes) -> tuple[bytes, bytes | None]:
    """An event's lines other than data, and its data."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return b"", event[6:]
    lines = event.split(b"\n")
    data = [line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")]
    rest = b"".join(line + b"\n" for line in lines if line and not line.startswith(b"data:"))
    return rest, b"\n".join(data) if data else None
