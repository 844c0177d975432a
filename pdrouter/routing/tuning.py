"""Every number in routing that was tuned. `bench.routing.ablation` shows what each earns."""

# Late binding.
LOOKAHEAD_SECONDS = 0.1  # So much queued work keeps an engine fed.
BATCH_LOOKAHEAD_SECONDS = 2.0  # Under a backlog, so that each step is a full one.
ORDER_SLOWDOWN = 4.0  # With no TTFT target, a prompt is due after so many times its own time.

# The cost of a placement.
MISS_SECONDS = 20.0  # One answer that misses its pace is as bad as so long a wait.
RECOMPUTE_WEIGHT = 2.0  # What a cache miss takes from later requests, on a busy fleet.
MARGIN = 0.9  # Of a target, that may be planned for.
KV_SHARE = 0.95  # The same of KV memory.
KEPT_SHARE = 0.25  # Of the time to refill a cache, for which an idle session is expected back.

# The pace of answers, as a multiple of an idle worker's step.
IDLE_SLACK = 0.2
SLOWDOWN_GAIN = 12.0  # For each of their own times that prompts wait.
BATCH_SLOWDOWN = 100.0  # Beyond it, only throughput counts.

# Learning.
MEMORY_SECONDS = 10.0  # Of the traffic, and of what is not timed again.
NOISE = 0.2  # Of one timing.
DRIFT = 0.003  # The variance that a speed gains in a second, as a share of its square.
XCOME = 1.0
XBUSY = 2.0
XSTALL = 1.0
GROWTH_SHARE = 0.2
TURN_SHARE = 0.15
XDUTY = 1.0
XSKIP = 1.0
XLOST = 1.0
XSHORT = 60.0
