# Each case lists every alert that fires, beside series that must fire none.
rule_files: [alerts.yml]

tests:
  - name: skew, but not in an even or a quiet pool
    interval: 1m
    input_series:
      - {series: 'cacheproxy_server_requests_total{pool="hot",server="a"}', values: 0+60000x20}
      - {series: 'cacheproxy_server_requests_total{pool="hot",server="b"}', values: 0+600x20}
      - {series: 'cacheproxy_server_requests_total{pool="hot",server="c"}', values: 0+600x20}
      - {series: 'cacheproxy_server_requests_total{pool="hot",server="d"}', values: 0+600x20}
      - {series: 'cacheproxy_server_requests_total{pool="even",server="a"}', values: 0+60000x20}
      - {series: 'cacheproxy_server_requests_total{pool="even",server="b"}', values: 0+60000x20}
      - {series: 'cacheproxy_server_requests_total{pool="quiet",server="a"}', values: 0+600x20}
      - {series: 'cacheproxy_server_requests_total{pool="quiet",server="b"}', values: 0x20}
      - {series: 'cacheproxy_server_requests_total{pool="quiet",server="c"}', values: 0x20}
      - {series: 'cacheproxy_server_requests_total{pool="quiet",server="d"}', values: 0x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CacheproxyShardSkew",pool="hot"}', value: 1}

  - name: failures, but not a server's error replies
    interval: 1m
    input_series:
      - {series: 'cacheproxy_requests_total{pool="failing"}', values: 0+1000x20}
      - {series: 'cacheproxy_errors_total{pool="failing",reason="timeout"}', values: 0+20x20}
      - {series: 'cacheproxy_requests_total{pool="fine"}', values: 0+1000x20}
      - {series: 'cacheproxy_errors_total{pool="fine",reason="timeout"}', values: 0+5x20}
      - {series: 'cacheproxy_errors_total{pool="fine",reason="reply"}', values: 0+500x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CacheproxyErrors",pool="failing"}', value: 1}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="slow",le="0.032"}', values: 0+900x20}
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="slow",le="0.064"}', values: 0+1000x20}
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="slow",le="+Inf"}', values: 0+1000x20}
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="fast",le="0.032"}', values: 0+995x20}
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="fast",le="0.064"}', values: 0+1000x20}
      - {series: 'cacheproxy_request_duration_seconds_bucket{pool="fast",le="+Inf"}', values: 0+1000x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CacheproxyLatency",pool="slow"}', value: 1}

  - name: servers unreachable, diverted and held
    interval: 1m
    input_series:
      - {series: 'cacheproxy_server_breaker_open{server="unreachable"}', values: 1x10}
      - {series: 'cacheproxy_server_state{server="unreachable",state="up"}', values: 1x10}
      - {series: 'cacheproxy_server_breaker_open{server="diverted"}', values: 0x10}
      - {series: 'cacheproxy_server_state{server="diverted",state="diverted"}', values: 1x10}
      - {series: 'cacheproxy_server_breaker_open{server="held"}', values: 1x10}
      - {series: 'cacheproxy_server_state{server="held",state="held"}', values: 1x10}
      - {series: 'cacheproxy_server_breaker_open{server="fine"}', values: 0x10}
      - {series: 'cacheproxy_server_state{server="fine",state="up"}', values: 1x10}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="CacheproxyServerDown",server="unreachable"}', value: 1}
          - {labels: '{alertname="CacheproxyServerDown",server="diverted"}', value: 1}
          - {labels: '{alertname="CacheproxyServerHeld",server="held"}', value: 1}

  - name: a rejected document, until it is mended
    interval: 1m
    input_series:
      - {series: 'cacheproxy_routing_rejected{instance="a"}', values: 1x5 0x5}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="CacheproxyRoutingRejected"}', value: 1}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: []

  - name: pools that do not follow DNS, until they do
    interval: 1m
    input_series:
      - {series: 'cacheproxy_discovery_held{instance="a", pool="main"}', values: 1x7 0x5}
      - {series: 'cacheproxy_discovery_failing{instance="a", pool="pages"}', values: 1x7 0x5}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CacheproxyDiscoveryHeld", pool="main"}', value: 1}
          - {labels: '{alertname="CacheproxyDiscoveryFailing", pool="pages"}', value: 1}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: a detached proxy
    interval: 1m
    input_series:
      - {series: 'cacheproxy_detached{instance="a"}', values: 1x5}
      - {series: 'cacheproxy_detached{instance="b"}', values: 0x5}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="CacheproxyDetached",instance="a"}', value: 1}

  - name: a proxy down, but no other target
    interval: 1m
    input_series:
      - {series: 'up{instance="proxy"}', values: 1 0x20}
      - {series: 'cacheproxy_plan_number{instance="proxy"}', values: 1 stale}
      - {series: 'up{instance="other"}', values: 0x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CacheproxyProxyDown",instance="proxy"}', value: 1}

  - name: a proxy behind, but not one scraped a moment earlier or on a file
    interval: 1m
    input_series:
      - {series: 'cacheproxy_plan_number{instance="leader"}', values: 10+10x10}
      - {series: 'cacheproxy_plan_number{instance="earlier"}', values: 9+10x10}
      - {series: 'cacheproxy_plan_number{instance="stuck"}', values: 10x10}
      - {series: 'cacheproxy_plan_number{instance="file"}', values: 1x10}
      - {series: 'cacheproxy_etcd_contact_age_seconds{instance="leader"}', values: 1x10}
      - {series: 'cacheproxy_etcd_contact_age_seconds{instance="earlier"}', values: 1x10}
      - {series: 'cacheproxy_etcd_contact_age_seconds{instance="stuck"}', values: 1x10}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="CacheproxyBehind",instance="stuck"}', value: 1}

  - name: a reshard that stands still or retries, but not a long one
    interval: 1m
    input_series:
      - {series: 'cacheproxy_resharding{job="still"}', values: 1x20}
      - {series: 'cacheproxy_resharding{job="retrying"}', values: 1x20}
      - {series: 'cacheproxy_reshard_held_up{job="retrying"}', values: 1x20}
      - {series: 'cacheproxy_reshard_keys_scanned_total{job="retrying"}', values: 0+256x20}
      - {series: 'cacheproxy_resharding{job="long"}', values: 1x20}
      - {series: 'cacheproxy_reshard_keys_scanned_total{job="long"}', values: 0+256x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="CacheproxyReshardStuck",job="still"}', value: 1}
          - {labels: '{alertname="CacheproxyReshardStuck",job="retrying"}', value: 1}

  - name: keys short of replicas, but not through a quick refill
    interval: 1m
    input_series:
      - {series: 'cacheproxy_replica_short_keys_ratio{pool="short"}', values: 0.5x20}
      - {series: 'cacheproxy_replica_lost_keys_ratio{pool="short"}', values: 0x20}
      - {series: 'cacheproxy_server_state{pool="short",server="a1",zone="a",state="refilling"}', values: 1x20}
      - {series: 'cacheproxy_replica_short_keys_ratio{pool="healed"}', values: 0.5x8 0x12}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: []
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="CacheproxyReplicasShort",pool="short"}', value: 1}

  - name: keys with no server, which only one proxy may know
    interval: 1m
    input_series:
      - {series: 'cacheproxy_replica_lost_keys_ratio{pool="pages",instance="monitor"}', values: 0.25x5}
      - {series: 'cacheproxy_replica_lost_keys_ratio{pool="pages",instance="other"}', values: 0x5}
      - {series: 'cacheproxy_server_state{pool="pages",server="a1",zone="a",state="out"}', values: 1x5}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="CacheproxyKeysWithoutServer",pool="pages"}', value: 1}
          - {labels: '{alertname="CacheproxyServerDown",pool="pages",server="a1"}', value: 1}

  - name: a refill that keeps failing, but not one that gets past it
    interval: 1m
    input_series:
      - {series: 'cacheproxy_replica_refill_held_up{job="stuck"}', values: 1x10}
      - {series: 'cacheproxy_replica_refill_held_up{job="passing"}', values: 0x5 1x2 0x3}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="CacheproxyRefillStuck",job="stuck"}', value: 1}

  - name: invalidators, but not a healthy one or its standby
    interval: 1m
    input_series:
      - {series: 'cacheproxy_invalidator_following{job="fine",instance="a"}', values: 1x20}
      - {series: 'cacheproxy_invalidator_following{job="fine",instance="b"}', values: 0x20}
      - {series: 'cacheproxy_invalidator_lag_seconds{job="fine",instance="a"}', values: 0.01x20}
      - {series: 'cacheproxy_invalidator_lag_seconds{job="fine",instance="b"}', values: 100x20}
      - {series: 'cacheproxy_invalidator_retained_log_bytes{job="fine",instance="a"}', values: 1e8x20}
      - {series: 'cacheproxy_invalidator_stale{job="fine",instance="a",table="a.b"}', values: 0x20}
      - {series: 'cacheproxy_invalidator_problems{job="fine",instance="a"}', values: 0x20}
      - {series: 'cacheproxy_invalidator_following{job="cut off",instance="a"}', values: 0x20}
      - {series: 'cacheproxy_invalidator_following{job="gone",instance="a"}', values: 1 1 stale}
      - {series: 'cacheproxy_invalidator_following{job="ill",instance="a"}', values: 1x20}
      - {series: 'cacheproxy_invalidator_lag_seconds{job="ill",instance="a"}', values: 0+60x20}
      - {series: 'cacheproxy_invalidator_retained_log_bytes{job="ill",instance="a"}', values: 5e9x20}
      - {series: 'cacheproxy_invalidator_stale{job="ill",instance="a",table="a.b"}', values: 1x20}
      - {series: 'cacheproxy_invalidator_problems{job="ill",instance="a"}', values: 2x20}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CacheproxyInvalidatorDown",job="cut off"}', value: 1}
          - {labels: '{alertname="CacheproxyInvalidatorDown",job="gone"}', value: 1}
          - {labels: '{alertname="CacheproxyInvalidatorLag",job="ill"}', value: 1}
          - {labels: '{alertname="CacheproxyInvalidatorRetainedLog",job="ill"}', value: 1}
          - {labels: '{alertname="CacheproxyInvalidatorGap",job="ill",table="a.b"}', value: 1}
          - {labels: '{alertname="CacheproxyInvalidatorProblems",job="ill"}', value: 1}
