"""The files of one result."""

import os
from pathlib import Path

from pdrouter.files.write import check_target, write_whole
from pdrouter.measure.reports import content, page, sheet
from pdrouter.measure.results.file import FILE_NAME
from pdrouter.measure.results.schema import Result
from pdrouter.measure.scenarios.journal import Journal
from pdrouter.output.document import to_json

CSV_NAME = "result.csv"
PAGE_NAME = "report.html"


class ResultFolder:
    """Make it before the run: it refuses a folder that holds another run's files."""

    def __init__(self, path: Path, overwrite: bool, journal: Journal | None = None) -> None:
        self.page = path / PAGE_NAME
        # The JSON goes first: the others can be written again from it.
        self._paths = (path / FILE_NAME, path / CSV_NAME, self.page)
        self._overwrite = overwrite
        self._journal = journal or Journal()
        for each in self._paths:
            check_target(each, overwrite or self._journal.wrote(each))

    def write(self, result: Result) -> bool:
        """False for an interrupted result, if it would take the place of another run's."""
        others = [p for p in self._paths if os.path.lexists(p) and not self._journal.wrote(p)]
        if others and not result.complete:
            return False
        texts = f"{to_json(result)}\n", sheet.render(result), page.render(content.describe(result))
        self._journal.will_write(texts)
        for path, text in zip(self._paths, texts, strict=True):
            write_whole(path, text, self._overwrite or self._journal.wrote(path))
        return True
