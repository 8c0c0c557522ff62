# Hot keys, the near cache and leases. See docs/hot-keys.md and docs/stampedes.md.
pools:
  main:
    protocol: redis
    servers:
      - {name: a, address: 127.0.0.1:7001}
      - {name: b, address: 127.0.0.1:7002}
      - {name: c, address: 127.0.0.1:7003}
    hot_keys:
      mode: copy
      min_rate: 500
      copy_ttl: 2s
      pinned: ["home:feed"] # copied ahead of a known spike
  pages:
    protocol: memcached
    servers:
      - {name: pages-1, address: 127.0.0.1:11211}
    # A write through another proxy may go unseen for this long.
    near_cache: {ttl: 1s, max_size: 64MiB}
    stampede: {lease: 200ms, ttl_jitter: 10%}
