"""The replicas and processes that a load needs, by the measured costs in docs/performance.md."""

from math import ceil

from pdrouter.planner.schema import Gateways

TOKEN_SECONDS = 35e-6  # Of a core, for each token relayed.
REQUEST_SECONDS = 1000e-6
PROMPT_TOKEN_SECONDS = 67e-9
BUSIEST = 0.5  # Of its core. Beyond that, tokens wait in the process.
# Of the leader's core, for each request: see docs/replicas.md.
DISPATCH_SECONDS = 250e-6
DISPATCH_SECONDS_A_WORKER = 2.4e-6
MOST_PROCESSES = 8  # In a replica, so that it fits beside a node's workers.


def gateways_for(
    requests_per_s: float, input_tokens: float, output_tokens: float, workers: int
) -> Gateways:
    each = REQUEST_SECONDS + input_tokens * PROMPT_TOKEN_SECONDS + output_tokens * TOKEN_SECONDS
    cores = requests_per_s * each
    needed = ceil(cores / BUSIEST)
    # Two share the load if it can be shared, which halves the spare.
    replicas = max(min(needed, 2), ceil(needed / MOST_PROCESSES))
    each_has = ceil(needed / replicas)
    dispatchers = 1
    while requests_per_s * _dispatch_seconds(workers / dispatchers) > BUSIEST * dispatchers:
        dispatchers += 1
    return Gateways(cores, (replicas + 1) * each_has, each_has, dispatchers)


def _dispatch_seconds(workers: float) -> float:
    return DISPATCH_SECONDS + DISPATCH_SECONDS_A_WORKER * workers
