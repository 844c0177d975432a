"""Tables in Markdown, as docs/routing-results.md holds them."""

from collections.abc import Iterable, Sequence


def print_table(caption: str, titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (titles, *rows)]
    if len(lines) > 1:
        print(caption, "", lines[0], "|---" * len(titles) + "|", *lines[1:], "", sep="\n")
