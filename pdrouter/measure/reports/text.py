"""A report for a terminal."""

import textwrap
from collections.abc import Iterable

from pdrouter.output import columns
from pdrouter.output.document import Brief, Document, Section, Table

WIDTH = 100


def render(report: Document | Brief) -> str:
    blocks = _brief(report) if isinstance(report, Brief) else _document(report)
    return "\n\n".join("\n".join(map(columns.printable, lines)) for lines in blocks if lines)


def _document(document: Document) -> list[list[str]]:
    """The findings come last, where a long report leaves them on the screen."""
    return [
        [f"{document.title} ({document.basis})", *(f"{k}: {v}" for k, v in document.facts)],
        *_tables(document.tables),
        [f"Note: {note}" for note in document.notes],
        [f"Warning: {warning}" for warning in document.warnings],
        [f"Result ({document.basis})", *document.findings] if document.findings else [],
    ]


def _brief(brief: Brief) -> list[list[str]]:
    return [
        _wrapped(brief.answer.sentence),
        _wrapped(brief.answer.grounds),
        [f"Warning: {warning}" for warning in brief.warnings],
        *map(_section, brief.sections),
        *_tables(brief.details),
        [f"Note: {note}" for note in brief.notes],
    ]


def _section(section: Section) -> list[str]:
    lines = [line for paragraph in section.paragraphs for line in _wrapped(paragraph)]
    lines += [f"{name}: {value}" for name, value in section.facts]
    lines += [line for table in _tables(section.tables) for line in table]
    return [section.title, *(f"  {line}" for line in lines)]


def _wrapped(paragraph: str) -> list[str]:
    return textwrap.wrap(paragraph, WIDTH, break_long_words=False, break_on_hyphens=False)


def _tables(tables: Iterable[Table]) -> list[list[str]]:
    return [_table(table) for table in tables if table.rows and not table.detail]


def _table(table: Table) -> list[str]:
    table = table.without_empty_columns()
    lines = columns.table(table.columns, table.rows, table.text_columns)
    return [table.title, *(f"  {line}" for line in lines if line)]
