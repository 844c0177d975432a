import pytest

from pdrouter.routing.latency.model import LatencyModel
from pdrouter.routing.types import Job, Leg, Phase


@pytest.mark.parametrize("slowness", [1.0, 1.5])
def test_a_short_prompt_that_ends_with_a_long_one_pays_only_its_part(slowness):
    model, legs, work = LatencyModel(), [], []
    for number, tokens in enumerate([500, 30_000]):
        legs.append(leg := Leg(number, 1, Phase.PREFILL, "w"))
        model.add_prompt(leg, Job(number, "m", tokens, tenant="a"), 0, 0.0)
        work.append(model.meter.read(leg, 0.0).prompt)
    end, billed = slowness * sum(work), []
    for leg in legs:
        model.note_prefilled(leg, None, end)
        billed.append(model.meter.close(leg, end).prompt)
    assert sum(billed) == pytest.approx(end)
    assert billed[0] < 2 * slowness * work[0]
