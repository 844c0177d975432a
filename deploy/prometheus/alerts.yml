# A fleet is one namespace and job. Each of its gateways reports the same workers, so the rules
# take the max or min of a worker's gauges and the sum of the gateways' own counts.
groups:
  - name: pdrouter
    rules:
      - alert: PdrouterAbsent
        expr: absent(pdrouter_requests_active)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus reaches no pdrouter gateway.

      # A gateway is known by its metrics, so the job can have any name.
      - alert: PdrouterGatewayDown
        expr: up == 0 and on (job, instance) count_over_time(pdrouter_requests_active[1d])
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} does not answer scrapes.

      # However replicas are parted, one side has at most half of them.
      - alert: PdrouterReplicaCutOff
        expr: 2 * pdrouter_replicas_joined <= pdrouter_replicas_listed
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} routes apart from half or more of its replicas.

      - alert: PdrouterPoolDown
        expr: max by (namespace, job, pool) (pdrouter_pool_workers_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker in pool {{ $labels.pool }} takes requests.

      # The wait is longer than a drain or a model load.
      - alert: PdrouterWorkerDown
        expr: min by (namespace, job, pool, worker) (pdrouter_worker_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} takes no requests.

      - alert: PdrouterWorkerFailing
        expr: max by (namespace, job, pool, worker) (pdrouter_worker_breaker_open) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} keeps failing its requests.

      - alert: PdrouterWorkerStalled
        expr: max by (namespace, job, pool, worker) (pdrouter_worker_stalled) == 1
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is frozen, or its engine takes no step.

      # Other metrics count a request only once it has ended.
      - alert: PdrouterRequestsWaiting
        expr: max by (namespace, job, step) (pdrouter_oldest_wait_seconds) > 30
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: A request in {{ $labels.step }} has had no output for {{ $value | humanizeDuration }}.

      - alert: PdrouterPairsBarred
        expr: max by (namespace, job) (pdrouter_pairs_barred) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A pair of workers fails its probe. The dashboard names it.

      - alert: PdrouterRequestsFailing
        expr: |
          sum by (namespace, job) (rate(pdrouter_requests_total{outcome="failed"}[5m]))
            / sum by (namespace, job) (rate(pdrouter_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: PdrouterRequestsRefused
        expr: |
          sum by (namespace, job) (rate(pdrouter_requests_total{outcome="refused"}[5m]))
            / sum by (namespace, job) (rate(pdrouter_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find no room or no worker."

      # A short queue is how routing works, and flex work, which may wait long, is not counted.
      - alert: PdrouterQueueStanding
        expr: |
          max by (namespace, job, pool) (pdrouter_pool_queued)
            > 4 * max by (namespace, job, pool) (pdrouter_pool_workers_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting for pool {{ $labels.pool }}. Add workers to it.

      - alert: PdrouterKvNearlyFull
        expr: max by (namespace, job, pool) (pdrouter_pool_kv_usage) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} uses {{ $value | humanizePercentage }} of its KV memory.

      - alert: PdrouterKvStranded
        expr: sum by (namespace, job) (rate(pdrouter_kv_unclaimed_total{result="held"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prefill workers keep holding KV that nobody reads.

      - alert: PdrouterTargetOutOfReach
        expr: max by (namespace, job, target) (pdrouter_target_out_of_reach) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The fleet cannot meet its {{ $labels.target }} target, so routing ignores it.

      # Set the next two thresholds to the fleet's own targets.
      - alert: PdrouterFirstTokenSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, le) (
            rate(pdrouter_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 time to first token is {{ $value | humanizeDuration }}.

      - alert: PdrouterTokensSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, le) (
            rate(pdrouter_time_per_output_token_seconds_bucket[5m]))) > 0.08
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 time per output token is {{ $value | humanizeDuration }}.

      # Each of a gateway's processes runs on one core.
      - alert: PdrouterGatewayBusy
        expr: rate(process_cpu_seconds_total[5m]) / pdrouter_processes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} is near the limit of its cores. Add processes.
