import gzip
import json

import pytest

from pdrouter.errors import UsageError
from pdrouter.workloads import prompts
from pdrouter.workloads.prompts import Prompt, read_prompts

TWO = [Prompt("Why, then?"), Prompt("Écris; vite")]
CODE = 'Mend "this":\n```\nx = 1  \n\n```'


def chat(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


SHAREGPT = [
    chat(("human", "One?"), ("gpt", "12345678"), ("human", "Two?"), ("gpt", "1234")),
    chat(("gpt", "So."), ("human", "Three?"), ("gpt", "x" * 13), ("human", "Unanswered?")),
    chat(),
]
ANSWERED = [Prompt("One?", 2), Prompt("One?\n\n12345678\n\nTwo?", 1), Prompt("So.\n\nThree?", 3)]
BATCH = [
    {"body": {"messages": [{"content": "A"}, {"content": "B"}], "max_completion_tokens": 6}},
    {"custom_id": "2", "body": {"prompt": "C", "max_tokens": 4}},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "want"),
    [
        ("p.txt", "Why, then?\r\n\r\n Écris; vite ", TWO),
        ("p.jsonl", '{"Prompt": "Why, then?"}\n\n{"text": "Écris; vite"}\n', TWO),
        ("p.jsonl", '"Why, then?"\n"Écris; vite"\n', TWO),
        ("p.json", '[\n "Why, then?",\n {"question": "Écris; vite"}\n]', TWO),
        ("p.csv", 'My prompts\n\nID;PROMPT\n1;Why, then?\n;\n2;"Écris; vite"', TWO),
        ("p.csv", 'prompt\n"Why, then?"\nÉcris; vite', TWO),
        ("p.csv", "prompt\nWhy, then?\nÉcris; vite", TWO),
        ("p.csv", "```csv\nprompt\nWhy, then?\nÉcris; vite\n```", TWO),
        ("p.csv", "prompt,max_tokens\nHello,12\nTotal,12", [Prompt("Hello", 12)]),
        ("p.csv", "prompt\nWhy, then?\nÉcris; vite\nTOTAL: 2 prompts", TWO),
        ("p.txt", "~~~ text\nWhy, then?\nÉcris; vite\n~~~\nTotal\t2", TWO),
        ("p.txt", '```json\n[\n"Why, then?",\n"Écris; vite"\n]\n```', TWO),
        ("p.csv", "prompt\nWhy, then?\n\ufeffPrompt\nÉcris; vite", TWO),
        ("p.txt", "Total these: 2, 3", [Prompt("Total these: 2, 3")]),
        ("p.jsonl", '"Why, then?"\n"Écris; vite"\n{"text": "cu', TWO),
        ("p.json", '["a \\ud83c"]', [Prompt("a ?")]),
        ("p.json", json.dumps(SHAREGPT, indent=1), ANSWERED),
        ("p.jsonl", "\n".join(map(json.dumps, SHAREGPT)), ANSWERED),
        ("p.jsonl", "\n".join(map(json.dumps, BATCH)), [Prompt("A\n\nB", 6), Prompt("C", 4)]),
        ("p.txt", "Prompt\tMax tokens\nHello\t12", [Prompt("Hello", 12)]),
        ("p.csv", 'prompt,max_tokens\n"{}",\n'.format(CODE.replace('"', '""')), [Prompt(CODE)]),
        ("p.txt", 'Read this:\n{"a": 1}', [Prompt("Read this:"), Prompt('{"a": 1}')]),
        ("p.csv", "instruction,input\nA,B\nC,", [Prompt("A\n\nB"), Prompt("C")]),
        ("p.txt", "Text, please\nMore", [Prompt("Text, please"), Prompt("More")]),
        (
            "p.jsonl",
            '{"messages": [{"content": "Be brief"}, {"content": [{"text": "Hi"}]}]}',
            [Prompt("Be brief\n\nHi")],
        ),
    ],
)
def test_forms(tmp_path, name, text, want, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == want


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.txt", " \n", "no prompts"),
        ("p.txt", "a\nsecret\0", "line 2: it is not text"),
        ("p.csv", "secret,1\n", "a header with a prompt column"),
        ("p.csv", "prompt,max_tokens\nmy, secret\n", "line 2: the output length"),
        ("p.jsonl", '{"prompt": "a"}\n{"body": "secret"}', "line 2: it has no text"),
        ("p.jsonl", '{"prompt": "secret', "line 1: each line must be"),
    ],
)
def test_a_fault_is_named_without_quoting_a_prompt(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=cause) as error:
        read_prompts(tmp_path / name)
    assert "secret" not in str(error.value)


def test_a_named_column_in_gzip_and_what_is_left_out(tmp_path):
    path, notes = tmp_path / "p.csv.gz", []
    path.write_bytes(gzip.compress(b"Ask,by,max_tokens\nA,x,1\nB,y,2\nmy,z,secret\nTotal,,3"))
    assert read_prompts(path, notes.append, {"prompt": "ask"}) == [Prompt("A", 1), Prompt("B", 2)]
    skipped, totals, ignored = notes
    assert "skipped: 1. The first is in line 4: the output length is not" in skipped
    assert ("totals" in totals, ignored[-4:]) == (True, " by.")


def test_histories_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_BYTES", 10_000)
    (tmp_path / "p.json").write_text(json.dumps(chat(*[("human", "a"), ("gpt", "b")] * 99)))
    with pytest.raises(UsageError, match="histories come to over 10,000 characters"):
        read_prompts(tmp_path / "p.json")
