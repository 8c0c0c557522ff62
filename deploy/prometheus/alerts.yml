# One Prometheus job is taken to be one fleet.
groups:
  - name: cacheproxy
    rules:
      - record: job_server:cacheproxy_server_requests:rate2m
        expr: sum by (job, pool, server) (rate(cacheproxy_server_requests_total[2m]))

      # Judged on the whole fleet's requests, and only once a server is busy.
      - alert: CacheproxyShardSkew
        expr: |
          max by (job, pool) (job_server:cacheproxy_server_requests:rate2m)
          / avg by (job, pool) (job_server:cacheproxy_server_requests:rate2m) > 3
          and max by (job, pool) (job_server:cacheproxy_server_requests:rate2m) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'One server of {{ $labels.pool }} takes {{ $value | printf "%.1f" }} times the mean load.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyshardskew

      # A server's own error replies and refused commands are the application's doing.
      - alert: CacheproxyErrors
        expr: |
          sum by (job, pool) (rate(cacheproxy_errors_total{reason!~"reply|rejected"}[2m]))
          / sum by (job, pool) (rate(cacheproxy_requests_total[2m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ $labels.pool }} fail.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyerrors

      - alert: CacheproxyLatency
        expr: histogram_quantile(0.99, sum by (job, pool, le) (rate(cacheproxy_request_duration_seconds_bucket[2m]))) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The 99th percentile latency of {{ $labels.pool }} is over 50 ms.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxylatency

      # A held server has its own alert, and so has a replica on its way back.
      - alert: CacheproxyServerDown
        expr: |
          (
            max by (job, pool, server) (cacheproxy_server_breaker_open) == 1
            or max by (job, pool, server) (cacheproxy_server_state{state!~"up|cleaning|refilling|refilled|joining"})
          ) unless max by (job, pool, server) (cacheproxy_server_state{state="held"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Server {{ $labels.server }} of {{ $labels.pool }} is out of service or unreachable.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyserverdown

      - alert: CacheproxyServerHeld
        expr: max by (job, pool, server) (cacheproxy_server_state{state="held"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Server {{ $labels.server }} of {{ $labels.pool }} waits for an operator to readmit it.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyserverheld

      - alert: CacheproxyRoutingRejected
        expr: max by (job) (cacheproxy_routing_rejected) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'The newest routing document is not in force.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyroutingrejected

      - alert: CacheproxyDiscoveryHeld
        expr: max by (job, pool) (cacheproxy_discovery_held) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'DNS would drop over half of {{ $labels.pool }}, which waits for an operator.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxydiscoveryheld

      - alert: CacheproxyDiscoveryFailing
        expr: max by (job, pool) (cacheproxy_discovery_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pool }} does not follow DNS.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxydiscoveryfailing

      # Any target that was a proxy within the hour.
      - alert: CacheproxyProxyDown
        expr: up == 0 and on (job, instance) last_over_time(cacheproxy_plan_number[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} does not answer scrapes.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyproxydown

      - alert: CacheproxyDetached
        expr: cacheproxy_detached == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} is cut off from its fleet.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxydetached

      # Plans can change between two scrapes, so it must also lack the plan of a minute
      # ago. Proxies on a routing file number their own plans, and have no etcd metric.
      - alert: CacheproxyBehind
        expr: |
          cacheproxy_plan_number
          < on (job) group_left max by (job) (cacheproxy_plan_number offset 1m)
          < on (job) group_left max by (job) (cacheproxy_plan_number)
          and cacheproxy_etcd_contact_age_seconds
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} routes by an older plan than its fleet.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxybehind

      - alert: CacheproxyReshardStuck
        expr: |
          max by (job) (cacheproxy_reshard_held_up) == 1
          or (
            max by (job) (cacheproxy_resharding) == 1
            unless sum by (job) (rate(cacheproxy_reshard_keys_scanned_total[2m])) > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'A reshard is making no progress.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyreshardstuck

      # A restarted server is usually refilled sooner.
      - alert: CacheproxyReplicasShort
        expr: max by (job, pool) (cacheproxy_replica_short_keys_ratio) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the keys of {{ $labels.pool }} are short of replicas.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyreplicasshort

      - alert: CacheproxyKeysWithoutServer
        expr: max by (job, pool) (cacheproxy_replica_lost_keys_ratio) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the keys of {{ $labels.pool }} have no server in service.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxykeyswithoutserver

      - alert: CacheproxyRefillStuck
        expr: max by (job) (cacheproxy_replica_refill_held_up) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A refill of replicas keeps failing.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyrefillstuck

      # One job is taken to be one invalidator and its standbys.
      - alert: CacheproxyInvalidatorDown
        expr: |
          max by (job) (last_over_time(cacheproxy_invalidator_following[1d]))
          unless max by (job) (cacheproxy_invalidator_following) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'No invalidator of {{ $labels.job }} follows the log.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyinvalidatordown

      - alert: CacheproxyInvalidatorLag
        expr: max by (job) (cacheproxy_invalidator_lag_seconds and cacheproxy_invalidator_following == 1) > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'The deletes of {{ $labels.job }} are {{ $value | humanizeDuration }} behind the database.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyinvalidatorlag

      - alert: CacheproxyInvalidatorRetainedLog
        expr: max by (job) (cacheproxy_invalidator_retained_log_bytes) > 4 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The database keeps {{ $value | humanize1024 }}B of log for {{ $labels.job }}.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyinvalidatorretainedlog

      - alert: CacheproxyInvalidatorGap
        expr: max by (job, table) (cacheproxy_invalidator_stale) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Cached keys of {{ $labels.table }} may be stale.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyinvalidatorgap

      - alert: CacheproxyInvalidatorProblems
        expr: max by (job) (cacheproxy_invalidator_problems) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The database of {{ $labels.job }} has changed so that some rows give no keys.'
          runbook_url: https://github.com/cacheproxy/cacheproxy/blob/main/docs/runbook.md#cacheproxyinvalidatorproblems
