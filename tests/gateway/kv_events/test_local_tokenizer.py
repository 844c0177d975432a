import asyncio
import json
from array import array

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pdrouter.gateway.kv_events.local_tokenizer import CHILD, LocalTokenizer
from tests.gateway.kv_events.support import until

WORDS = ["?", "<s>", "user", "assistant", "think", "a", "b"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.word }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {{ mood }}{% endif %}"
)
USER = {"role": "user", "content": "a"}
PARTS = {"role": "user", "content": [{"type": "text", "text": word} for word in "ab"]}
CALL = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"word": "b"}'}}]}
CASES = [
    ({"prompt": "a b"}, "<s> a b"),
    ({"prompt": "a b", "add_special_tokens": False}, "a b"),
    ({"messages": [USER]}, "user a assistant"),
    ({"messages": [PARTS, CALL], "add_generation_prompt": False}, "user a b assistant b"),
    ({"messages": [USER], "chat_template_kwargs": {"mood": "think"}}, "user a assistant think"),
    ({"messages": [USER], "chat_template_kwargs": {"chat_template": "b"}}, ""),
    ({"messages": 7}, ""),
    ({"prompt": "a " * 50_000}, "<s>" + " a" * 50_000),
]


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


async def test_a_child_tokenizes_as_engines_do_and_its_death_is_survived(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = LocalTokenizer(str(tmp_path), 1)

    async def words(body):
        tokens = array("I", await tokenizer.tokenize(json.dumps(body).encode()))
        return " ".join(WORDS[token] for token in tokens)

    running = asyncio.create_task(tokenizer.run())
    try:
        await until(lambda: tokenizer.has_room, 120)
        tokenizer.tokenize(b'{"prompt": "b"}').cancel()
        assert await asyncio.gather(*(words(body) for body, _ in CASES)) == [t for _, t in CASES]
        (child,) = [it for it in psutil.Process().children() if CHILD in it.cmdline()]
        assert not any("libtorch" in part.path for part in child.memory_maps())
        child.kill()
        assert await words({"prompt": "a"}) == ""
        assert not tokenizer.has_room
        assert not running.done()
    finally:
        running.cancel()
        await asyncio.wait([running])
