"""Whether what a gateway has billed is what its answers used."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.harness.command import table
from bench.harness.questions import Question, reading_of

COUNTS = ("prompt_tokens", "completion_tokens")
CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)":(\d+)')


def compare(
    answers: Iterable[tuple[Question, bytes, bytes]], usage: dict[str, Any], log: Path
) -> dict[str, Any]:
    """Each answer is a question, its stream, and an undisturbed worker's. A cache hit depends on
    where a request went, so it is held to what its client was told."""
    lines = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    logged = {line["request_id"]: line for line in lines if "route" in line}
    wanted: dict[str, Counter[str]] = defaultdict(Counter)
    wrong = []
    for question, stream, undisturbed in answers:
        used = dict(zip(COUNTS, reading_of(question.api, undisturbed).usage or (), strict=True))
        line = logged.get(question.name, {})
        told = CACHED.findall(stream)
        used["cached_tokens"] = int(told[-1]) if told else line.get("cached_tokens") or 0
        wanted[question.tenant].update(used, requests=1)
        if (got := {name: line.get(name) for name in used}) != used:
            wrong.append(f"{question.name} ({question.kind}) was billed {got}, not {used}")
    billed = {row["name"]: row for row in usage["tenants"]}
    return {
        "undisturbed": {tenant: dict(counts) for tenant, counts in wanted.items()},
        "billed": {it: {name: billed[it][name] for name in own} for it, own in wanted.items()},
        "wrong_lines": wrong,
    }


def render(bills: dict[str, Any], examples: int) -> Iterator[str]:
    names = ("requests", *COUNTS, "cached_tokens")
    rows = [
        [tenant, *(f"{own[name]:,} / {bills['undisturbed'][tenant][name]:,}" for name in names)]
        for tenant, own in bills["billed"].items()
    ]
    yield from table([["billed / undisturbed", *names], *rows])
    yield from bills["wrong_lines"][:examples]


def is_right(bills: dict[str, Any]) -> bool:
    return bills["billed"] == bills["undisturbed"] and not bills["wrong_lines"]
