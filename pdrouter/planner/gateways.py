"""How many gateway processes a load needs, by the measured costs in docs/performance.md."""

from math import ceil

from pdrouter.planner.schema import Gateways

TOKEN_SECONDS = 22e-6  # Of a core, for each token relayed.
REQUEST_SECONDS = 400e-6
PROMPT_TOKEN_SECONDS = 15e-9
BUSIEST = 0.5  # Of its core. Beyond that, tokens wait in the process.
SPARES = 1


def gateways_for(requests_per_s: float, input_tokens: float, output_tokens: float) -> Gateways:
    each = REQUEST_SECONDS + input_tokens * PROMPT_TOKEN_SECONDS + output_tokens * TOKEN_SECONDS
    cores = requests_per_s * each
    return Gateways(cores, ceil(cores / BUSIEST) + SPARES)
