"""A checkpoint's template and grammar, with a real tokenizer and logits that are pure noise."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from jsonschema import validate
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pdrouter.worker.api.parser import Parser
from pdrouter.worker.engine.grammar import Form
from pdrouter.worker.engine.markup import TAGS
from pdrouter.worker.engine.model import Conversation
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.torch_runner.sampler import sample
from pdrouter.worker.torch_runner.tokenizer import CheckpointTokenizer

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
WITH_TOOLS = (
    "{% for t in tools or [] %}[tool]{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments.day }}{% endfor %}{% endfor %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"day": {"$ref": "#/$defs/day"}, "sky": {"type": "string", "pattern": "^[ab]$"}},
    "required": ["day", "sky"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
CLOSED = SCHEMA | {"additionalProperties": False}


def checkpoint(template=PLAIN, tags=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", *tags])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )
    model = SimpleNamespace(
        get_input_embeddings=lambda: SimpleNamespace(num_embeddings=288),
        generation_config=SimpleNamespace(eos_token_id=None),
    )
    return CheckpointTokenizer(tokenizer, model)


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        (WITH_TOOLS, ["[tool]find[user]Hi[assistant]Hm.3[tool]Rain"]),
        (
            PLAIN,
            [
                '{"name": "find", "description": "Finds."}\n\nHi',
                '[assistant]<tool_call>{"name": "find", "arguments": {"day": 3}}</tool_call>',
                "[user]<tool_response>Rain</tool_response>",
            ],
        ),
    ],
    ids=["its own", "as text"],
)
def test_tools_reach_the_prompt_whether_or_not_the_template_knows_them(template, parts):
    call = {"function": {"name": "find", "arguments": '{"day": 3}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
    ]
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds."}}]
    text = checkpoint(template).render(Conversation(messages, tools, True, False, {}))
    assert text.endswith("".join(parts))


@pytest.mark.parametrize(
    ("late", "text"),
    [
        ("{{ m.content }}", "a|b|c|"),
        ("", "a\n\nc|b|"),
        ("{{ raise_exception('first') }}", "a\n\nc|b|"),
    ],
)
def test_a_late_system_message_moves_up_if_the_template_drops_or_refuses_it(late, text):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}LATE"
        "{% else %}{{ m.content }}{% endif %}|{% endfor %}"
    )
    turns = ("system", "a"), ("user", "b"), ("system", "c")
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = checkpoint(template.replace("LATE", late))
    assert tokenizer.render(Conversation(messages, [], True, False, {})) == text


@pytest.mark.parametrize(
    ("text", "is_open"),
    [("a", False), ("<think>a", True), ("<think>a</think>", False), ("<think><end>a", False)],
)
def test_the_last_tag_of_the_turn_says_whether_it_reasons(text, is_open):
    tokenizer = checkpoint(tags=TAGS)
    assert tokenizer.in_reasoning(tokenizer.encode(text, False)) == is_open


@pytest.mark.parametrize(("tags", "in_reasoning"), [((), False), (TAGS, False), (TAGS, True)])
@pytest.mark.parametrize("form", [Form(CLOSED), Form(functions={"f": SCHEMA, "g": SCHEMA})])
def test_noise_is_held_to_the_form(tags, in_reasoning, form):
    tokenizer = checkpoint(tags=tags)
    grammar = tokenizer.compiler.compile(form, in_reasoning)
    for seed in range(3):
        sequence = Sequence([1], Sampling(temperature=1, seed=seed, grammar=grammar.fresh()))
        logits = torch.zeros(1, tokenizer.vocabulary_size)
        logits[0, 256:] = 4  # The end and the tags, so that reasoning is short.
        while sequence.tokens[-1] not in tokenizer.end_tokens:
            (drawn,) = sample(logits, [sequence])
            assert drawn.failure is None
            sequence.tokens.append(drawn.token)
        said = Parser(in_reasoning, 1).feed(tokenizer.decode(sequence.tokens[1:], True), True)
        if form.functions:
            (call,) = said["tool_calls"]
            assert call["function"]["name"] in form.functions
            said["content"] = call["function"]["arguments"]
        validate(json.loads(said["content"]), CLOSED)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "text"}, "text"), ({"$ref": "other.json"}, "other.json"), ({"not": {}}, "not")],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        checkpoint().compiler.compile(Form(schema), False)
