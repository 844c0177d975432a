"""The numbers in routing that were tuned. `bench.routing.ablation` shows what they earn."""

# Late binding.
LOOKAHEAD_SECONDS = 0.1  # So much queued work keeps an engine fed.
BATCH_LOOKAHEAD_SECONDS = 2.0  # Under a backlog, so that each step is a full one.
ORDER_SLOWDOWN = 3.0  # With no TTFT target, a prompt is due after so many times its own time.

# The cost of a placement.
MISS_SECONDS = 20.0  # One answer that misses its pace is as bad as so long a wait.
RECOMPUTE_WEIGHT = 2.0  # What a cache miss takes from later requests, on a busy fleet.
TURN_SHARE = 0.15  # Costs this close take turns.
MARGIN = 0.9  # Of a target, that may be planned for.

# KV memory.
KV_SHARE = 0.95  # That may be planned for.
GROWTH_SHARE = 0.2  # That is left for sessions to grow into.
KEPT_SHARE = 0.25  # Of the time to fill it, for which an idle session is expected back.

# The pace of answers, as a multiple of an idle worker's step.
WAIT_GAIN = 20.0  # For each of their own times that prompts wait.
BUSY_GAIN = 2.0  # As workers fill with prompts, before any wait.
RISE_WEIGHT = 0.15  # Of each tick in which they do, so that a burst finds answers packed.
BATCH_SLOWDOWN = 100.0  # Beyond it, only throughput counts.

# Learning.
MEMORY_SECONDS = 10.0  # Of the traffic, and of what is not timed again.
NOISE = 0.2  # Of one timing. It is also the weight of one sample in a running mean.
DRIFT = 0.003  # The variance that a speed gains in a second, as a share of its square.
