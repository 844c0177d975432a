"""The 48 cases: 3 fleets, 2 models, 4 traces and 2 limits.

Eight more run generated workloads on other hardware.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from peer_rules import CHUNK_TOKENS, prefill_seconds

from bench.routing.attainment import Meets
from pdrouter.config.settings import Targets
from pdrouter.hardware.files import load_profile
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing
from pdrouter.workloads.shaping import at_rate, cut_to_context
from pdrouter.workloads.traces import read_trace

FLEETS = {
    "uniform": {"h200": 16},
    "two-vendor": {"h200": 8, "mi350x": 8},
    "three-generations": {"h100": 6, "h200": 6, "b200": 4},
}
OTHER_FLEETS = {"other": {"gb300": 3, "mi325x": 5}}
OTHER_MODELS = ("llama-3.1-70b",)
OTHER_WORKLOADS = ("deepseek-r1", "gpt-oss-120b", "long-context", "agentic")
GENERATED_REQUESTS = 4000
MODELS = ("gpt-oss-120b", "llama-3.1-70b")
TRACES = {
    "mooncake-conversation": "mooncake_conversation.jsonl",
    "mooncake-synthetic": "mooncake_synthetic.jsonl",
    "azure-conversation": "azure_conversation.csv",
    "azure-code": "azure_code.csv",
}
TPOT_SECONDS = {"server": 0.080, "interactive": 0.030}
TTFT_SECONDS = 2.0
TTFT_PREFILLS = 3
LINK_GBIT_PER_GPU = 400 * 0.8
MIN_SECONDS = 300.0
SESSIONS_STRETCH = 12  # A session lasts ten minutes, so a rate takes far longer to build up.

profile_of = cache(load_profile)


@cache
def _workload(name: str, traces: Path, context_tokens: int) -> list[Request]:
    if name in TRACES:
        return cut_to_context(read_trace(traces / TRACES[name]), context_tokens)
    return cut_to_context(generate(name, GENERATED_REQUESTS), context_tokens)


@dataclass(frozen=True)
class Arrangement:
    """How many workers prefill, and from which end of the speed order. None serve whole."""

    prefill: int = 0
    fastest: bool = True

    @classmethod
    def parse(cls, text: str) -> "Arrangement":
        return cls() if text == "whole" else cls(int(text.split()[0]), "fastest" in text)

    def __str__(self) -> str:
        end = "fastest" if self.fastest else "slowest"
        return f"{self.prefill} {end} prefill" if self.prefill else "whole"


@dataclass(frozen=True)
class Case:
    fleet: str
    model: str
    trace: str
    limits: str
    traces: Path

    @property
    def name(self) -> str:
        return f"{self.fleet}/{self.model}/{self.trace}/{self.limits}"

    @property
    def kind(self) -> str:
        return self.fleet if self.fleet in ("uniform", "other") else "mixed"

    def profile_name(self, accelerator: str) -> str:
        gpus = 2 if self.model == "llama-3.1-70b" or accelerator == "h100" else 1
        return f"{accelerator}:{self.model}:{gpus}"

    def requests(self, rate: float, min_seconds: float = MIN_SECONDS) -> list[Request]:
        context_tokens = profile_of(self.profile_name("h200")).context_tokens
        min_seconds *= SESSIONS_STRETCH if self.trace == "agentic" else 1
        return at_rate(_workload(self.trace, self.traces, context_tokens), rate, min_seconds)

    def meets(self) -> Meets:
        timer, tpot = profile_of(self.profile_name("h200")).timer(), TPOT_SECONDS[self.limits]

        def meets(timing: Timing) -> bool:
            ttft = timing.ttft
            if ttft is None or (timing.tpot or 0.0) > tpot:
                return False
            return ttft <= TTFT_SECONDS or ttft <= TTFT_SECONDS + TTFT_PREFILLS * prefill_seconds(
                timer, timing.input_tokens
            )

        return meets

    def targets(self) -> Targets:
        """The limits as a fleet file can state them: a line, which is stricter on long prompts."""
        timer = profile_of(self.profile_name("h200")).timer()
        per_1k = TTFT_PREFILLS * prefill_seconds(timer, CHUNK_TOKENS) * 1000 / CHUNK_TOKENS
        return Targets(TTFT_SECONDS, TPOT_SECONDS[self.limits], per_1k, refuse_late=True)

    def ours(self) -> Setup:
        """One configuration for every case: no roles, no tokenizer and no KV events."""
        machines = [self._machine(*worker, Role.BOTH, told=False) for worker in self.workers()]
        return Setup(machines, policy="least-time", targets=self.targets())

    def baseline(self, rule: str, arrangement: Arrangement) -> Setup:
        """A baseline is given exact token counts and cache contents."""
        workers = self.workers()[:: 1 if arrangement.fastest else -1]
        other = Role.DECODE if arrangement.prefill else Role.BOTH
        machines = [
            self._machine(*worker, Role.PREFILL if place < arrangement.prefill else other, True)
            for place, worker in enumerate(workers)
        ]
        mode = Mode.SPLIT if arrangement.prefill else Mode.WHOLE
        return Setup(machines, rule, placement=mode, targets=self.targets(), kv_events=True)

    def workers(self) -> list[tuple[str, str]]:
        """Names and profiles, fastest at prefill first."""
        workers = [
            (f"{accelerator}-{number}", self.profile_name(accelerator))
            for accelerator, count in (FLEETS | OTHER_FLEETS)[self.fleet].items()
            for number in range(count)
        ]
        return sorted(
            workers, key=lambda w: prefill_seconds(profile_of(w[1]).timer(), CHUNK_TOKENS)
        )

    def _machine(self, name: str, profile_name: str, role: Role, told: bool) -> Machine:
        profile = profile_of(profile_name)
        labels = {"profile": profile_name, "reference": self.profile_name("h200")} if told else {}
        return Machine(name, profile, role, LINK_GBIT_PER_GPU * profile.gpus, labels)


def cases(traces: Path, only: Sequence[str] = ()) -> Iterator[Case]:
    """Those whose names hold every word of `only`."""
    others = product(OTHER_FLEETS, OTHER_MODELS, OTHER_WORKLOADS, TPOT_SECONDS)
    for parts in (*product(FLEETS, MODELS, TRACES, TPOT_SECONDS), *others):
        case = Case(*parts, traces)
        if all(word in case.name for word in only):
            yield case
