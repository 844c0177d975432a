"""The framing of server-sent events. No I/O."""

DONE = b"data: [DONE]\n\n"
CARRIAGE_RETURN = 13


class EventSplitter:
    """Finds the events in a stream, in time linear in its length, wherever the reads are cut."""

    def __init__(self) -> None:
        self.partial = bytearray()  # Of the next event.
        self._after_return = False

    @property
    def between_events(self) -> bool:
        return not (self.partial or self._after_return)

    def feed(self, data: bytes) -> list[bytes]:
        """The events that this completes, with line feeds for line ends and none at their end."""
        if CARRIAGE_RETURN in data or (self._after_return and data):
            if self._after_return:
                data = data.removeprefix(b"\n")
            self._after_return = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        partial = self.partial
        if partial.endswith(b"\n"):
            del partial[-1]
            data = b"\n" + data
        events = data.split(b"\n\n")
        rest = events.pop()
        if partial and events:
            events[0] = b"".join((partial, events[0]))
            partial.clear()
        partial += rest
        return events


def split_event(event: bytes) -> tuple[bytes, bytes | None]:
    """An event's lines other than data, and its data."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return b"", event[6:]
    lines = event.split(b"\n")
    data = [line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")]
    rest = b"".join(line + b"\n" for line in lines if line and not line.startswith(b"data:"))
    return rest, b"\n".join(data) if data else None
