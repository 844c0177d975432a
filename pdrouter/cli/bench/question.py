"""What `plan` and a simulated `vs-sum` ask of a model when no flag says, so that they agree."""

from pdrouter.measure.scenarios.presets import P99, PRESETS, Preset, Scenario

USUAL_LIMITS = Preset(P99(2000, 80), P99(1000, 30))  # For a model that MLPerf has none for.


def default_workload(model: str) -> str:
    return model if model in PRESETS else "chat"


def default_limits(model: str, scenario: Scenario) -> P99:
    return PRESETS.get(model, USUAL_LIMITS).limits(scenario)
