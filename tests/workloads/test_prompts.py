import pytest

from pdrouter.errors import UsageError
from pdrouter.workloads.prompts import Prompt, read_prompts

TWO = [Prompt("Why, then?"), Prompt("Écris; vite")]
CODE = 'Mend "this":\n```\nx = 1  \n\n```'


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
        ("p.txt", "Prompt\tMax tokens\nHello\t12", [Prompt("Hello", 12)]),
        ("p.csv", 'prompt,max_tokens\n"{}",\n'.format(CODE.replace('"', '""')), [Prompt(CODE)]),
        ("p.txt", 'Read this:\n{"a": 1}', [Prompt("Read this:"), Prompt('{"a": 1}')]),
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
