groups:
  - name: poolserve
    rules:
      - alert: PoolserveDown
        expr: (sum(poolserve_workers_ready) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.

      - alert: PoolserveReplicaUnreachable
        expr: up{job="poolserve"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not respond to scrapes."

      # Client errors, such as INVALID_ARGUMENT, are excluded.
      - alert: PoolserveFailing
        expr: >-
          sum(rate(poolserve_requests_total{code=~"INTERNAL|DEADLINE_EXCEEDED"}[5m]))
          / sum(rate(poolserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail or miss their deadline.

      - alert: PoolserveOverloaded
        expr: >-
          sum(rate(poolserve_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum(rate(poolserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are rejected at a limit. Add replicas, or raise the limit.

      - alert: PoolserveSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(poolserve_request_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The server's p99 latency is above 250 ms.

      - alert: PoolserveWorkerRestarted
        expr: increase(poolserve_worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.instance }} exited and was restarted. The log has the exit code.

      - alert: PoolserveGpuFallback
        expr: increase(poolserve_gpu_fallbacks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reran GPU work on the CPU: {{ $labels.reason }}."
