"""The files of one result."""

from pathlib import Path

from pdrouter.measure.reports import content, page, sheet
from pdrouter.measure.results.file import FILE_NAME, write_result, write_whole
from pdrouter.measure.results.schema import Result

CSV_NAME = "result.csv"
PAGE_NAME = "report.html"


def write_folder(folder: Path, result: Result) -> None:
    """The JSON goes first: the others can be written again from it."""
    write_result(folder / FILE_NAME, result)
    write_whole(folder / CSV_NAME, sheet.render(result))
    write_whole(folder / PAGE_NAME, page.render(content.describe(result)))
