"""Whether requests are traced. Only then is the `otel` extra imported."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pdrouter.errors import UsageError

if TYPE_CHECKING:
    from pdrouter.gateway.telemetry.spans import Tracer

PROTOCOLS = ("http/protobuf", "grpc")

log = logging.getLogger(__name__)


def otlp_protocol(environment: Mapping[str, str]) -> str | None:
    """By OpenTelemetry's variables. None if they ask for no traces. Raises UsageError."""

    def value(name: str) -> str:
        return environment.get(f"OTEL_{name}", "").strip().lower()

    def otlp(name: str) -> str:
        return value(f"EXPORTER_OTLP_TRACES_{name}") or value(f"EXPORTER_OTLP_{name}")

    exporters = value("TRACES_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    if value("SDK_DISABLED") == "true" or "otlp" not in exporters:
        return None
    if (protocol := otlp("PROTOCOL") or PROTOCOLS[0]) not in PROTOCOLS:
        raise UsageError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(PROTOCOLS)}, not {protocol[:80]!r}."
        )
    return protocol


def start_tracing() -> "Tracer | None":
    if (protocol := otlp_protocol(os.environ)) is None:
        return None
    try:
        from pdrouter.gateway.telemetry.spans import Tracer

        return Tracer(protocol)
    except ImportError:  # A platform may set those variables for every program that it runs.
        log.warning("no traces are sent without the `otel` extra: pip install 'pdrouter[otel]'")
        return None
    except (ValueError, OSError) as error:
        raise UsageError(f"an OTEL_ variable is wrong: {error}") from None
