"""The doctor's findings, as text for a terminal and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from pdrouter.doctor.checks import Check, Level
from pdrouter.doctor.fleet import PairResult
from pdrouter.output.columns import printable, table
from pdrouter.pair_probe.findings import ProbeTimes

FORMAT_VERSION = 1
LEVEL_WIDTH = max(map(len, Level))
LINE_WIDTH = 100
MAX_PAIRS_SHOWN = 8  # For each pair of pools. The JSON has them all.


@dataclass(frozen=True)
class Report:
    host: Sequence[Check]
    workers: Sequence[Check]
    pairs: Sequence[PairResult]

    @property
    def counts(self) -> Counter[Level]:
        checks = Counter(check.level for check in (*self.host, *self.workers))
        return checks + Counter(result.level for result in self.pairs)

    @property
    def status(self) -> Level:
        counts = self.counts
        return next((level for level in (Level.FAULT, Level.UNCHECKED) if counts[level]), Level.OK)

    def to_json(self) -> dict[str, object]:
        return {
            "version": FORMAT_VERSION,
            "ok": self.status is Level.OK,
            "status": self.status,
            "host": [asdict(check) for check in self.host],
            "workers": [asdict(check) for check in self.workers],
            "pairs": [_pair_json(result) for result in self.pairs],
        }

    def to_text(self) -> str:
        cells: dict[tuple[str, str], list[PairResult]] = {}
        for result in sorted(self.pairs, key=_worst_first):
            cells.setdefault(result.pair.pools, []).append(result)
        cells = dict(sorted(cells.items()))
        pairs = [check for results in cells.values() for check in _pair_checks(results)]
        lines = [*_section("This host", self.host), *_section("Workers", self.workers)]
        if cells:
            lines += [*_matrix(cells), "", *_section("Pairs", pairs)]
        elif self.workers and self.status is Level.OK:
            lines += ["No request would be split, so no pair was probed.", ""]
        counts = self.counts
        lines.append(
            f"Faults: {counts[Level.FAULT]}. Not checked: {counts[Level.UNCHECKED]}. "
            f"Warnings: {counts[Level.WARNING]}."
        )
        return "\n".join(map(printable, lines))


def _pair_json(result: PairResult) -> dict[str, object]:
    prefill, decode = result.pair
    return {
        "prefill": prefill.name,
        "decode": decode.name,
        "prefill_pool": prefill.pool,
        "decode_pool": decode.pool,
        "format": result.pair.fit,
        "probed": result.probed,
        "level": result.level,
        **asdict(result.finding),
    }


def _worst_first(result: PairResult) -> tuple[int, int, bool]:
    return -list(Level).index(result.level), -result.finding.verdict.severity, not result.probed


def _matrix(cells: dict[tuple[str, str], list[PairResult]]) -> list[str]:
    prefill, decode = (sorted({pools[side] for pools in cells}) for side in (0, 1))
    rows = ([p, *(_cell(cells.get((p, d), [])) for d in decode)] for p in prefill)
    return table(["prefill \\ decode", *decode], rows)


def _cell(results: list[PairResult]) -> str:
    if not results:
        return "-"
    worst = results[0].finding.verdict
    alike = sum(result.finding.verdict is worst for result in results)
    return worst if alike == len(results) else f"{worst} ({alike} of {len(results)} pairs)"


def _pair_checks(results: list[PairResult]) -> Iterator[Check]:
    """Pairs that were only inferred to be well are left to the matrix."""
    telling = [result for result in results if result.probed or result.level is not Level.OK]
    for result in telling[:MAX_PAIRS_SHOWN]:
        finding = result.finding
        detail = f"{finding.verdict}: {finding.detail}"
        if finding.timing:
            detail += f"; format {result.pair.fit}; {_timing(finding.timing)}"
        yield Check(" > ".join(result.pair.names), result.level, detail, finding.remedy)
    if hidden := telling[MAX_PAIRS_SHOWN:]:
        pools = " > ".join(results[0].pair.pools)
        yield Check(pools, hidden[0].level, f"{len(hidden)} more pairs; --json lists them")


def _timing(timing: ProbeTimes) -> str:
    text = f"{timing.split_seconds * 1e3:.0f} ms split"
    if timing.whole_seconds is not None:
        text += f", {timing.whole_seconds * 1e3:.0f} ms whole"
    if timing.transfer_seconds is None or timing.transfer_bytes is None:
        return text
    size, milliseconds = timing.transfer_bytes / 1024, timing.transfer_seconds * 1e3
    return f"handoff of {size:.0f} KiB in {milliseconds:.1f} ms; {text}"


def _section(title: str, checks: Sequence[Check]) -> Iterator[str]:
    if not checks:
        return
    yield title
    width = max(len(check.subject) for check in checks)
    for check, following in zip(checks, [*checks[1:], None], strict=True):
        yield f"  {check.level:<{LEVEL_WIDTH}}  {check.subject:<{width}}  {check.detail}"
        # Neighbours that share a remedy have it once, after the last of them.
        if (remedy := _remedy(check)) and remedy != _remedy(following):
            indent = " " * (LEVEL_WIDTH + 4)
            yield from textwrap.wrap(
                f"Remedy: {remedy}.",
                LINE_WIDTH,
                initial_indent=indent,
                subsequent_indent=indent,
                break_on_hyphens=False,
            )
    yield ""


def _remedy(check: Check | None) -> str | None:
    return check.remedy if check and check.level not in (Level.OK, Level.INFO) else None
