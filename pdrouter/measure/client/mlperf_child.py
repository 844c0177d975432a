"""`python -m pdrouter.measure.client.mlperf_child PLAN`: MLCommons LoadGen, behind two pipes.

LoadGen cannot be interrupted, and its threads would compete with the token path for the
interpreter, so it has a process of its own. It writes `QUERY TIME` for each query that it
issues. It reads `QUERY 0` at a first token and `QUERY TOKENS` at an end. It exits with its parent.
"""

import json
import os
import sys
import threading
from time import monotonic
from typing import Any

import mlperf_loadgen as lg  # type: ignore[import-not-found]

NO_AUDIT_FILE = ""
NO_LIMIT_MS = 1e9


def _settings(plan: dict[str, Any]) -> Any:
    settings = lg.TestSettings()
    settings.mode = lg.TestMode.PerformanceOnly
    settings.use_token_latencies = True
    settings.schedule_rng_seed = plan["seed"]
    settings.min_query_count = plan["queries"]
    settings.min_duration_ms = round(plan["seconds"] * 1000)
    if plan["rate"] is None:
        settings.scenario = lg.TestScenario.Offline
    else:
        settings.scenario = lg.TestScenario.Server
        settings.server_target_qps = plan["rate"]
        settings.ttft_latency = round(min(plan["ttft_ms"] or NO_LIMIT_MS, NO_LIMIT_MS) * 1e6)
        settings.tpot_latency = round(min(plan["tpot_ms"] or NO_LIMIT_MS, NO_LIMIT_MS) * 1e6)
    return settings


def _hear(sample_ids: list[int]) -> None:
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        rest = b""
        while data := pipe.read(1 << 16):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                query, tokens = map(int, line.split())
                response = [lg.QuerySampleResponse(sample_ids[query], 0, 0, tokens)]
                (lg.QuerySamplesComplete if tokens else lg.FirstTokenComplete)(response)
    os._exit(1)


def main(plan: dict[str, Any]) -> None:
    sample_ids: list[int] = []
    # LoadGen prints some complaints, which must not mix with the queries.
    queries = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def issue(samples: list[Any]) -> None:
        now = monotonic()
        for sample in samples:
            sample_ids.append(sample.id)
            queries.write(f"{len(sample_ids) - 1} {now}\n")
        queries.flush()

    threading.Thread(target=_hear, args=(sample_ids,), daemon=True).start()
    logs = lg.LogSettings()
    logs.log_output.outdir = plan["folder"]
    logs.log_output.copy_summary_to_stdout = False
    logs.enable_trace = True  # It alone says when each query was scheduled.
    system = lg.ConstructSUT(issue, lambda: None)
    library = lg.ConstructQSL(plan["queries"], plan["queries"], lambda _: None, lambda _: None)
    lg.StartTestWithLogSettings(system, library, _settings(plan), logs, NO_AUDIT_FILE)
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
