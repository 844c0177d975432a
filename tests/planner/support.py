import shlex
from dataclasses import replace

from pdrouter.config.settings import Targets
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.inventory import Entry, resolve_inventory
from pdrouter.planner.launch import TOKEN_IDS_FLAG, launch_lines
from pdrouter.planner.serving import Engine, serving_of
from pdrouter.planner.trials import PlanInput
from pdrouter.routing.types import Mode, Role
from pdrouter.workloads.request import Request

INPUTS = PlanInput([Request(0.0, 1000, 100)], Targets(2.0, 0.03))
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
FAMILIES = {  # vLLM's tool and reasoning parsers.
    "openai/gpt-oss-20b": ("openai", "openai_gptoss"),
    "/models/Qwen3-32B-FP8/": ("hermes", "qwen3"),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("hermes", "none"),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("qwen3_coder", "none"),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_coder", "qwen3"),
    "Qwen/Qwen3-8B-Base": ("none", "none"),
    "Qwen/Qwen3-Embedding-8B": ("none", "none"),
    "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B": ("none", "deepseek_r1"),
    "deepseek-ai/DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3"),
    "NousResearch/Hermes-3-Llama-3.1-8B": ("hermes", "none"),
    "meta-llama/Llama-3.3-70B-Instruct": ("llama3_json", "none"),
    "meta-llama/Llama-2-70b-chat-hf": ("none", "none"),
    "mistralai/Devstral-Small-2507": ("mistral", "none"),
    "mistralai/Mistral-7B-Instruct-v0.2": ("none", "none"),  # It has no token for a call.
    "moonshotai/Kimi-K2-Instruct-0905": ("kimi_k2", "none"),
    "zai-org/GLM-4.7-Flash": ("glm47", "glm47"),
}


def arranged(model, layout, placement=Mode.SPLIT, engine=Engine.VLLM, converts=False):
    """From a layout such as "h200 prefill TP1 + mi350x decode EP8", with one worker in each."""
    parts = [part.split() for part in layout.split(" + ")]
    names = list(dict.fromkeys(name for name, _, _ in parts))
    inventory, _ = resolve_inventory([Entry(16, name) for name in names], model, engine)
    kinds = {n: replace(it, converts=converts) for n, it in zip(names, inventory, strict=True)}
    groups = (
        WorkerGroup(kinds[name], Role(role), int(shape[2:]), 1, shape.startswith("EP"))
        for name, role, shape in parts
    )
    return Arrangement(tuple(groups), placement)


def served(model, layout, placement=Mode.SPLIT, engine=Engine.VLLM, converts=False, **more):
    return serving_of(arranged(model, layout, placement, engine, converts), engine, **more)


def commands(serving):
    """Each launch line's variables, and its words, as for vLLM 0.35."""
    for lines in launch_lines(serving).values():
        for words in (shlex.split(line.removesuffix(TOKEN_IDS_FLAG)) for line in lines):
            first = next(place for place, word in enumerate(words) if "=" not in word)
            yield dict(word.split("=", 1) for word in words[:first]), words[first:]


def flags_of(words):
    return {word.partition("=")[0]: word.partition("=")[2] for word in words if word[:2] == "--"}
