"""The replicas and processes that a load needs, by the measured costs in docs/performance.md."""

from math import ceil

from pdrouter.planner.schema import Gateways

TOKEN_SECONDS = 22e-6  # Of a core, for each token relayed.
REQUEST_SECONDS = 400e-6
PROMPT_TOKEN_SECONDS = 15e-9
BUSIEST = 0.5  # Of its core. Beyond that, tokens wait in the process.
DISPATCH_SECONDS = 600e-6  # Of the leader's core, for each request.
MOST_PROCESSES = 8  # In a replica, so that it fits beside a node's workers.


def gateways_for(requests_per_s: float, input_tokens: float, output_tokens: float) -> Gateways:
    each = REQUEST_SECONDS + input_tokens * PROMPT_TOKEN_SECONDS + output_tokens * TOKEN_SECONDS
    cores = requests_per_s * each
    needed = ceil(cores / BUSIEST)
    # Two share the load if it can be shared, which halves the spare.
    replicas = max(min(needed, 2), ceil(needed / MOST_PROCESSES))
    each_has = ceil(needed / replicas)
    dispatchers = ceil(requests_per_s * DISPATCH_SECONDS / BUSIEST)
    return Gateways(cores, (replicas + 1) * each_has, each_has, dispatchers)
