"""A report as one HTML file, which has no script and fetches nothing."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pdrouter.measure.reports import svg
from pdrouter.measure.reports.svg import safe
from pdrouter.output.document import Chart, Document, Table

STYLE = Path(__file__).with_name("page.css")
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(document: Document) -> str:
    facts = "".join(f"<dt>{safe(k)}</dt><dd>{safe(v)}</dd>" for k, v in document.facts)
    charts = "\n".join(_figure(chart, document.basis) for chart in document.charts)
    tables = "\n".join(_table(table) for table in document.tables if table.rows)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{safe(document.title)} - pdrouter</title>
<style>
{STYLE.read_text(encoding="utf-8")}</style>
</head>
<body>
<header>
<h1>{safe(document.title)}</h1>
<p class="basis">{safe(document.basis)}</p>
</header>
<section>
{_paragraphs("finding", document.findings)}
{_paragraphs("warning", document.warnings)}
<dl>{facts}</dl>
{_paragraphs("note", document.notes)}
</section>
<div class="charts">
{charts}
</div>
{tables}
</body>
</html>
"""


def _paragraphs(kind: str, texts: Iterable[str]) -> str:
    return "\n".join(f'<p class="{kind}">{safe(text)}</p>' for text in texts)


def _figure(chart: Chart, basis: str) -> str:
    # Each names its basis, since a chart is often copied out alone.
    caption = f"<figcaption>{safe(chart.title)}<small>{safe(basis)}</small></figcaption>"
    drawing = svg.render(chart)
    return drawing and f"<figure>{caption}\n{drawing}</figure>"


def _table(table: Table) -> str:
    table = table.without_empty_columns()

    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = ("" if i < table.text_columns else ' class="number"' for i in range(len(cells)))
        parts = (f"<{tag}{k}>{safe(cell)}</{tag}>" for k, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>\n"

    head = f"<thead>{row('th', table.columns)}</thead>" if any(table.columns) else ""
    body = "".join(row("td", cells) for cells in table.rows)
    return (
        f'<section><h2>{safe(table.title)}</h2><div class="scroll" tabindex="0">'
        f'<table class="{"figures" if head else "facts"}" aria-label="{safe(table.title)}">'
        f"{head}<tbody>\n{body}</tbody></table></div></section>"
    )
