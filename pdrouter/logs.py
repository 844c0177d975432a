"""Log lines, as text or as JSON. A reader that falls behind loses lines, and stops nothing."""

import json
import logging
import os
import threading
from datetime import UTC, datetime

ACCESS_LOGGER = "pdrouter.access"
TEXT_FORMAT = "%(asctime)s %(levelname)s %(message)s"
MAX_UNWRITTEN_BYTES = 4 * 1024 * 1024
FLUSH_SECONDS = 1.0
STDERR = 2


class BackgroundHandler(logging.Handler):
    """A thread does the writing, since a full pipe or a slow disk blocks whoever writes."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if len(self._unwritten) + len(line) > MAX_UNWRITTEN_BYTES:
                self.dropped += 1
            else:
                self._unwritten += line
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, FLUSH_SECONDS)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                lines = bytes(self._unwritten)
            try:
                written = os.write(self._descriptor, lines)
            except OSError:
                written = len(lines)
                self.dropped += lines.count(b"\n")
            with self._changed:
                del self._unwritten[:written]
                self._changed.notify_all()


def flush() -> None:
    """Due before a line is printed that must follow those logged, which it would else overtake."""
    for handler in logging.root.handlers:
        handler.flush()


def dropped_lines() -> int:
    return sum(h.dropped for h in logging.root.handlers if isinstance(h, BackgroundHandler))


class JsonFormatter(logging.Formatter):
    """One object a line. A record's `extra={"fields": {...}}` become its keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(level: str = "info", as_json: bool = False, access_log: bool = False) -> None:
    handler = BackgroundHandler(STDERR)
    handler.setFormatter(JsonFormatter() if as_json else logging.Formatter(TEXT_FORMAT))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger(ACCESS_LOGGER).setLevel(logging.INFO if access_log else logging.WARNING)
    for chatty in ("httpx", "httpx2"):  # They would log every request that they make.
        logging.getLogger(chatty).setLevel(logging.WARNING)
