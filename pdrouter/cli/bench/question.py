"""What `plan` and a simulated `vs-sum` ask of a model when no flag says, so that they agree."""

from collections.abc import Sequence

from pdrouter.measure.scenarios.presets import P99, PRESETS, Preset, Scenario
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import Request

USUAL_LIMITS = Preset(P99(2000, 80), P99(1000, 30))  # For a model that MLPerf has none for.
LONGEST_USUAL_PROMPT = 16_000  # The data sets that MLPerf set those limits for have none longer.


def default_workload(model: str) -> str:
    return model if model in PRESETS else "chat"


def default_limits(model: str, scenario: Scenario) -> P99:
    return PRESETS.get(model, USUAL_LIMITS).limits(scenario)


def default_allowance(limits: P99, requests: Sequence[Request]) -> float:
    """The ms of TTFT for each 1,000 tokens: the limit's own pace, where prompts are longer."""
    longest = percentile(sorted(request.input_tokens for request in requests), 0.99)
    return 1000 * limits.ttft_ms / LONGEST_USUAL_PROMPT if longest > LONGEST_USUAL_PROMPT else 0.0
