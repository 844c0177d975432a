"""Profile files of version 1, as an earlier release shipped them."""

from pathlib import Path

import pytest

from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import StepLoad

SAMPLES = Path(__file__).with_name("samples")
# KV tokens, a decode step and a mixed step, as release 0.1.0 computed them.
RELEASED = {
    "h100": (976104, 0.006380633490831556, 0.1553290208016825),
    "h200": (1813812, 0.004755233790476191, 0.1553290208016825),
    "mi300x": (2514190, 0.004400966451752022, 0.11773529757006806),
    "mi350x": (3832550, 0.0032531402742857142, 0.06716012205152319),
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_profiles_give_exactly_the_same_times(name):
    profile = load_profile(str(SAMPLES / f"{name}.yaml"))
    decode = profile.step_seconds(StepLoad(0, 33, 70_001, 70_001))
    mixed = profile.step_seconds(StepLoad(8191, 7, 20_011, 40_000_003))
    assert (profile.kv_tokens, decode, mixed) == RELEASED[name]
