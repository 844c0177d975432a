"""What each tenant has used of each model, as plain text."""

from msgspec import Struct

from pdrouter.cli.request_text import joined
from pdrouter.output.columns import table

TITLES = ("TENANT", "MODEL", "REQUESTS", "REFUSED", "PROMPT", "CACHED", "OUTPUT", "GPU-SECONDS")


class _Model(Struct):
    name: str
    requests: int
    refused: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    gpu_seconds: float


class _Tenant(Struct):
    name: str
    models: list[_Model]


class FleetUsage(Struct):
    silent_processes: int
    tenants: list[_Tenant]


def render_usage(usage: FleetUsage) -> str:
    rows = (
        (
            tenant.name,
            it.name,
            *(f"{count:,}" for count in (it.requests, it.refused)),
            *(f"{count:,}" for count in (it.prompt_tokens, it.cached_tokens, it.completion_tokens)),
            f"{it.gpu_seconds:,.1f}",
        )
        for tenant in usage.tenants
        for it in tenant.models
    )
    notes = ["Each process counts from its start. The access log is the lasting record."]
    if usage.silent_processes:
        notes.append(f"Processes that did not answer, and are left out: {usage.silent_processes}.")
    return joined((table(TITLES, rows, text_columns=2) or ["Nothing has been used."], notes))
