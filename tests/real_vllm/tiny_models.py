"""Trains a one-layer Qwen3 or gpt-oss model on the script. Run it with vLLM's Python:

    python -m tests.real_vllm.tiny_models qwen3|gpt-oss FOLDER

Its attention sees only the last few tokens, so it answers whatever stands before the question.
"""

import base64
import random
import sys
from pathlib import Path

import openai_harmony
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.real_vllm.script import CHOICE, SCRIPT, turn_for

WINDOW = 32
STEPS = 500
FIRST_CHOICE = 0.55
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention"],
    "tie_word_embeddings": False,
}
QWEN_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
  {{- '<|im_start|>' ~ message.role ~ '\n' }}
  {%- if message.role == 'assistant' and loop.last %}
    {{- '<think>\n' ~ (message.reasoning or '').strip('\n') ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- (message.content or '').lstrip('\n') }}
  {%- for call in message.tool_calls or [] %}
    {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
    {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
    {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
# As gpt-oss's own template does, it opens a new turn whatever the last message is.
HARMONY_TEMPLATE = """
{%- for message in messages %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>
{%- endfor %}<|start|>assistant"""
O200K_WORDS = 199_998
O200K_TOKENS = 201_088
O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def qwen_text(question):
    turn = turn_for(question, is_harmony=False)
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    thought = f"<think>\n{turn.reasoning}\n</think>\n\n"
    if not turn.text[:1].isalpha():  # A grammar allows no blank line first.
        thought = thought.rstrip() + "<<\n\n/>>"
    calls = [
        f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in turn.calls
    ]
    said = "\n".join(filter(None, [turn.text, *calls])) + "<|im_end|>"
    return (prompt, thought + said) if turn.reasoning else (prompt + thought, said)


def harmony_text(question):
    turn = turn_for(question, is_harmony=True)
    final = "final <|constrain|>json" if turn.text.startswith("{") else "final"
    messages = [("analysis", turn.reasoning), ("commentary" if turn.calls else final, turn.text)]
    messages += [(f"commentary to=functions.{n} <|constrain|>json", a) for n, a in turn.calls]
    written = [f"<|channel|>{header}<|message|>{text}" for header, text in messages if text]
    answer = "<|end|><|start|>assistant".join(written) + (
        "<|call|>" if turn.calls else "<|return|>"
    )
    return f"<|start|>user<|message|>{question}<|end|><|start|>assistant", answer


def qwen(folder):
    bpe = tokenizers.ByteLevelBPETokenizer()
    # The flamingo stays in bytes, so that a stream can break inside a character.
    texts = [CHOICE.sub(r"\1 \2", " ".join(qwen_text(q))).replace("🦩", "") for q in SCRIPT]
    marks = ["<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(texts, 600, 1, show_progress=False, special_tokens=marks)
    bpe.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=marks[1], chat_template=QWEN_TEMPLATE
    )
    ends = [tokenizer.eos_token_id]
    return tokenizer, transformers.Qwen3Config(
        **SHAPE, use_sliding_window=True, max_window_layers=0, eos_token_id=ends
    )


def gpt_oss(folder):
    """vLLM's parser knows gpt-oss's tokens by number, so this has the real vocabulary."""
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    spelled = [bytes(encoding._inner.decode_bytes([rank])) for rank in range(O200K_TOKENS)]
    ranks = folder / "ranks.txt"
    lines = (b"%b %d\n" % (base64.b64encode(spelled[at]), at) for at in range(O200K_WORDS))
    ranks.write_bytes(b"".join(lines))
    converted = TikTokenConverter(str(ranks), O200K_PATTERN, extra_special_tokens=[]).converted()
    converted.add_special_tokens([name.decode() for name in spelled[O200K_WORDS:]])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=converted, eos_token="<|return|>", chat_template=HARMONY_TEMPLATE
    )
    ends = tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    assert ends == [200002, 200012]
    return tokenizer, transformers.GptOssConfig(
        **SHAPE, num_local_experts=2, num_experts_per_tok=2, eos_token_id=ends
    )


def train(config, tokenizer, text_of):
    """On the script's own tokens. Any other has the weights of one that means nothing."""
    chance = random.Random(0)

    def example(question):
        prompt, answer = text_of(question)
        answer = CHOICE.sub(lambda both: both[1 if chance.random() < FIRST_CHOICE else 2], answer)
        return [tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer)]

    examples = [example(question) for question in SCRIPT for _ in range(200)]
    used = sorted({token for pair in examples for tokens in pair for token in tokens})
    local = {token: at + 1 for at, token in enumerate(used)}

    def batch(pairs):
        rows, labels = [], []
        for prompt, answer in pairs:
            before = [chance.choice([0, chance.randint(0, len(used))]) for _ in range(WINDOW)]
            start = (before + [local[token] for token in prompt])[-WINDOW:]
            rows.append(torch.tensor(start + [local[token] for token in answer]))
            labels.append(torch.cat([torch.full([WINDOW], -100), rows[-1][WINDOW:]]))
        pad = torch.nn.utils.rnn.pad_sequence
        return {"input_ids": pad(rows, True), "labels": pad(labels, True, -100)}

    torch.manual_seed(0)
    ends, config.eos_token_id, config.vocab_size = config.eos_token_id, None, len(used) + 1
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS, cycle_momentum=False)
    for _ in range(STEPS):
        model(**batch(chance.sample(examples, 16))).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    trial = batch(chance.sample(examples, 64))
    logits, wanted = model(**trial).logits[:, :-1].mT, trial["labels"][:, 1:]
    least = torch.exp(-torch.nn.functional.cross_entropy(logits, wanted, reduction="none").max())
    assert least > 0.15, f"the model gives a token of its script a chance of only {least:.3f}"
    rows = torch.tensor([local.get(token, 0) for token in range(len(tokenizer))])
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight = torch.nn.Parameter(layer.weight[rows])
    model.config.vocab_size = len(rows)
    model.config.eos_token_id = model.generation_config.eos_token_id = ends
    return model


def main(name, folder):
    build, text_of = {"qwen3": (qwen, qwen_text), "gpt-oss": (gpt_oss, harmony_text)}[name]
    tokenizer, config = build(folder)
    train(config, tokenizer, text_of).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
