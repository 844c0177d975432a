"""The 60 cases: 3 fleets, 2 models, 5 traces and 2 limits. Each runs in three set-ups."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from random import Random

from msgspec.structs import replace

from bench.peer_rules.peer_rules import CHUNK_TOKENS, prefill_seconds
from bench.routing.attainment import Meets
from bench.routing.peers import RULES, PeerGateway
from bench.routing.thunderagent import ThunderAgent
from pdrouter.config.settings import Targets
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.routing.types import Role, Slo
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import with_poisson_arrivals
from pdrouter.workloads.request import Request, Timing, sessions_of
from pdrouter.workloads.shaping import at_rate, cut_to_context
from pdrouter.workloads.traces import read_trace

FLEETS = {
    "uniform": {"h200": 16},
    "two-vendor": {"h200": 8, "mi350x": 8},
    "three-generations": {"h100": 6, "h200": 6, "b200": 4},
}
MODELS = ("gpt-oss-120b", "llama-3.1-70b")
SESSIONS = "weka-sessions"
TRACES = {
    "mooncake-conversation": "mooncake_conversation.jsonl",
    "mooncake-synthetic": "mooncake_synthetic.jsonl",
    "azure-conversation": "azure_conversation.csv",
    "azure-code": "azure_code.csv",
    SESSIONS: "weka_claude_code_sessions.csv",
}
TPOT_SECONDS = {"server": 0.080, "interactive": 0.030}
TTFT_SECONDS = 2.0
TTFT_PREFILLS = 3
LINK_GBIT_PER_GPU = 400 * 0.8
MIN_SECONDS = 300.0
MIN_SECONDS_OF_SESSIONS = 900.0
MAX_PAUSE_SECONDS = 30.0
THUNDERAGENT = "thunderagent"

profile_of = cache(load_profile)


class Given(StrEnum):
    """The set-ups: what pdrouter is given beside its workers' URLs."""

    URLS = "urls"
    TARGETS = "targets"
    REFUSAL = "refusal"


@cache
def workload(trace: str, traces: Path, context_tokens: int) -> list[Request]:
    requests = cut_to_context(read_trace(traces / TRACES[trace]), context_tokens)
    return started_at_random(requests) if trace == SESSIONS else requests


def started_at_random(requests: Sequence[Request]) -> list[Request]:
    """Session by session, in the order of their starts."""
    openers, followers = sessions_of(requests)
    Random(0).shuffle(openers)
    placed: list[Request] = []
    for index in openers:
        placed.append(requests[index])
        while index in followers:
            (index,) = followers[index]
            pause = min(requests[index].at, MAX_PAUSE_SECONDS)
            placed.append(replace(requests[index], at=pause, follows=len(placed) - 1))
    return with_poisson_arrivals(placed, 1.0, seed=0)


@lru_cache(maxsize=3)  # A search tries many contenders at one rate.
def _at_rate(trace: str, traces: Path, context: int, rate: float, seconds: float) -> list[Request]:
    return at_rate(workload(trace, traces, context), rate, seconds)


def with_memory(profile: Profile, kv_tokens: int) -> Profile:
    return replace(profile, stated=replace(profile.stated, kv_tokens=kv_tokens))


def under_peer(rule: str, setup: Setup, slo: Slo | None = None) -> Setup:
    """A baseline is given exact token counts and cache contents."""

    def router(requests: Sequence[Request]) -> PeerGateway:
        if rule == THUNDERAGENT:
            return ThunderAgent(requests)
        return PeerGateway(RULES[rule](slo or Slo()))

    return dataclasses.replace(setup, router=router, kv_events=True)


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


ALL_WHOLE = Arrangement()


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
        return "uniform" if self.fleet == "uniform" else "mixed"

    @property
    def tuning(self) -> bool:
        """Whether a policy may be tuned on it. The other 50 are untouched."""
        return self.fleet == "two-vendor" and self.limits == "server"

    def profile_name(self, accelerator: str) -> str:
        gpus = 2 if self.model == "llama-3.1-70b" or accelerator == "h100" else 1
        return f"{accelerator}:{self.model}:{gpus}"

    def requests(self, rate: float, min_seconds: float | None = None) -> list[Request]:
        """The list is shared with other callers."""
        if min_seconds is None:
            min_seconds = MIN_SECONDS_OF_SESSIONS if self.trace == SESSIONS else MIN_SECONDS
        return _at_rate(self.trace, self.traces, self._context_tokens, rate, min_seconds)

    def workload(self) -> list[Request]:
        return workload(self.trace, self.traces, self._context_tokens)

    @property
    def _context_tokens(self) -> int:
        return profile_of(self.profile_name("h200")).context_tokens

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

    def targets(self, given: Given) -> Targets:
        """The limits as a fleet file can state them: a line, which is stricter on long prompts."""
        if given is Given.URLS:
            return Targets()
        timer = profile_of(self.profile_name("h200")).timer()
        per_1k = TTFT_PREFILLS * prefill_seconds(timer, CHUNK_TOKENS) * 1000 / CHUNK_TOKENS
        return Targets(TTFT_SECONDS, TPOT_SECONDS[self.limits], per_1k, given is Given.REFUSAL)

    def ours(self, given: Given) -> Setup:
        """The default policy, with no roles, no tokenizer and no KV events."""
        machines = [self._machine(*worker, Role.BOTH, told=False) for worker in self.workers()]
        return Setup(machines, targets=self.targets(given))

    def baseline(self, rule: str, arrangement: Arrangement) -> Setup:
        workers = self.workers()[:: 1 if arrangement.fastest else -1]
        other = Role.DECODE if arrangement.prefill else Role.BOTH
        machines = [
            self._machine(*worker, Role.PREFILL if place < arrangement.prefill else other, True)
            for place, worker in enumerate(workers)
        ]
        return under_peer(rule, Setup(machines), Slo(TTFT_SECONDS))

    def workers(self) -> list[tuple[str, str]]:
        """Names and profiles, fastest at prefill first."""
        workers = [
            (f"{accelerator}-{number}", self.profile_name(accelerator))
            for accelerator, count in FLEETS[self.fleet].items()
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
    """Those whose names hold every word of `only`. It may also be `tuning` or `untouched`."""
    for parts in product(FLEETS, MODELS, TRACES, TPOT_SECONDS):
        case = Case(*parts, traces)
        words = f"{case.name} {'tuning' if case.tuning else 'untouched'}"
        if all(word in words for word in only):
            yield case
