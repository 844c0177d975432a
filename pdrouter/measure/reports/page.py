"""A report as one HTML file, which has no script and fetches nothing."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pdrouter.measure.reports import svg
from pdrouter.measure.reports.svg import safe
from pdrouter.output.document import Brief, Chart, Document, Section, Table

STYLE = Path(__file__).with_name("page.css")
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(report: Document | Brief) -> str:
    kind, body = ("brief", _brief(report)) if isinstance(report, Brief) else ("", _document(report))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{safe(report.title)} - pdrouter</title>
<style>
{STYLE.read_text(encoding="utf-8")}</style>
</head>
<body class="{kind}">
<header>
<h1>{safe(report.title)}</h1>
<p class="basis">{safe(report.basis)}</p>
</header>
{body}
</body>
</html>
"""


def _document(document: Document) -> str:
    charts = "\n".join(_figure(chart, document.basis) for chart in document.charts)
    tables = (
        f"<section>{_table(table, 'h2')}</section>" for table in document.tables if table.rows
    )
    return f"""<section>
{_paragraphs("finding", document.findings)}
{_paragraphs("warning", document.warnings)}
{_facts(document.facts)}
{_paragraphs("note", document.notes)}
</section>
<div class="charts">
{charts}
</div>
{"".join(tables)}"""


def _brief(brief: Brief) -> str:
    figures = "".join(
        f"<li>{safe(each.label)}<b>{safe(each.value)}</b><small>{safe(each.note)}</small></li>"
        for each in brief.answer.figures
    )
    parts = [
        f'<section class="answer">{_paragraphs("sentence", [brief.answer.sentence])}'
        f"{_paragraphs('grounds', [brief.answer.grounds])}<ul>{figures}</ul>"
        f"{_paragraphs('warning', brief.warnings)}</section>",
        *(_section(section, brief.basis) for section in brief.sections),
    ]
    if brief.notes:
        parts.append(f"<section><h2>Notes</h2>{_paragraphs('note', brief.notes)}</section>")
    if details := _tables(brief.details):
        parts.append(f"<details><summary>Details for engineers</summary>{details}</details>")
    return "\n".join(parts)


def _section(section: Section, basis: str) -> str:
    chart = _figure(section.chart, basis) if section.chart else ""
    return (
        f'<section><h2>{safe(section.title)}</h2><div class="beside">'
        f"<div>{_paragraphs('prose', section.paragraphs)}{_facts(section.facts)}</div>{chart}</div>"
        f"{_tables(section.tables)}</section>"
    )


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    rows = "".join(f"<dt>{safe(name)}</dt><dd>{safe(value)}</dd>" for name, value in facts)
    return rows and f"<dl>{rows}</dl>"


def _tables(tables: Iterable[Table]) -> str:
    return "\n".join(_table(table, "h3") for table in tables if table.rows)


def _paragraphs(kind: str, texts: Iterable[str]) -> str:
    return "\n".join(f'<p class="{kind}">{safe(text)}</p>' for text in texts)


def _figure(chart: Chart, basis: str) -> str:
    # Each names its basis, since a chart is often copied out alone.
    caption = f"<figcaption>{safe(chart.title)}<small>{safe(basis)}</small></figcaption>"
    drawing = svg.render(chart)
    return drawing and f"<figure>{caption}\n{drawing}</figure>"


def _table(table: Table, heading: str) -> str:
    table = table.without_empty_columns()

    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = ("" if i < table.text_columns else ' class="number"' for i in range(len(cells)))
        parts = (f"<{tag}{k}>{safe(cell)}</{tag}>" for k, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>\n"

    head = f"<thead>{row('th', table.columns)}</thead>" if any(table.columns) else ""
    body = "".join(row("td", cells) for cells in table.rows)
    return (
        f'<{heading}>{safe(table.title)}</{heading}><div class="scroll" tabindex="0">'
        f'<table class="{"figures" if head else "facts"}" aria-label="{safe(table.title)}">'
        f"{head}<tbody>\n{body}</tbody></table></div>"
    )
