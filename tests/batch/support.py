import json

import pytest

from pdrouter.cli.main import main
from tests.support.rig import CHAT, answer, chat


def request(number, **fields):
    body = chat(messages=[{"role": "user", "content": f"Question {number}"}], **fields)
    return {"custom_id": f"q{number}", "method": "POST", "url": CHAT, "body": body}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Batch:
    """The command, run in this process on files of its own."""

    def __init__(self, folder, capsys):
        self.source, self.out, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys

    def write(self, rows):
        self.source.write_text(jsonl(rows))

    def words(self, url, *flags):
        return ["batch", str(self.source), "--out", str(self.out), "--url", url, *flags]

    def run(self, url, *flags):
        with pytest.raises(SystemExit) as ended:
            main(self.words(url, *flags))
        self.said = self._capsys.readouterr().err
        return ended.value.code

    @property
    def rows(self):
        rows = [json.loads(line) for line in self.out.read_text().splitlines()]
        by_id = {row["custom_id"]: row for row in rows}
        assert len(by_id) == len(rows)
        return by_id

    def assert_each_answered_once(self):
        asked = map(json.loads, self.source.read_text().splitlines())
        got = {
            name: row["response"]["body"]["choices"][0]["message"]["content"]
            for name, row in self.rows.items()
        }
        assert got == {row["custom_id"]: answer(prompt=row["body"]["messages"]) for row in asked}
