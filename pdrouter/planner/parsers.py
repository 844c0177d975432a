"""The parsers with which an engine finds a model's tool calls and reasoning in its text."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

VLLM_FAMILIES = Path(__file__).with_name("vllm_parsers.yaml")
AUTO = "auto"  # SGLang reads the chat template. vLLM must be told a name.
NONE = "none"


class Parsers(NamedTuple):
    tools: str = AUTO
    reasoning: str = AUTO

    def for_vllm(self, *model_names: str) -> "Parsers":
        """Each `auto` becomes the parser of the first name's family that is known."""
        families = yaml.safe_load(VLLM_FAMILIES.read_text(encoding="utf-8"))
        known = (f for name in model_names for f in families if re.search(f["name"], name.lower()))
        family: dict[str, str] = next(known, {})
        kinds = self._asdict().items()
        return Parsers(*(family.get(kind, NONE) if it == AUTO else it for kind, it in kinds))

    def flags(self) -> list[str]:
        named = {"tool-call-parser": self.tools, "reasoning-parser": self.reasoning}
        return [f"--{flag}={name}" for flag, name in named.items() if name != NONE]


BY_FAMILY = Parsers()
