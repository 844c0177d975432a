"""A report for a terminal."""

from pdrouter.output import columns
from pdrouter.output.document import Document, Table


def render(document: Document) -> str:
    """The findings come last, where a long report leaves them on the screen."""
    sections = [
        [f"{document.title} ({document.basis})", *(f"{k}: {v}" for k, v in document.facts)],
        *(_table(table) for table in document.tables if table.rows and not table.detail),
        [f"Note: {note}" for note in document.notes],
        [f"Warning: {warning}" for warning in document.warnings],
        [f"Result ({document.basis})", *document.findings] if document.findings else [],
    ]
    return "\n\n".join("\n".join(map(columns.printable, lines)) for lines in sections if lines)


def _table(table: Table) -> list[str]:
    table = table.without_empty_columns()
    lines = columns.table(table.columns, table.rows, table.text_columns)
    return [table.title, *(f"  {line}" for line in lines if line)]
