# Pools whose servers Redis decides, a replica for reads, and a mirror.
pools:
  orders:
    protocol: redis
    cluster: [127.0.0.1:7101, 127.0.0.1:7102]
  carts:
    protocol: redis
    sentinel: [127.0.0.1:26379]
    servers: [{name: carts-1}, {name: carts-2}]
    replica_reads: {mode: primary, on_primary_down: replica}
  main:
    protocol: redis
    servers:
      - {name: a, address: 127.0.0.1:7001, replicas: [127.0.0.1:7011]}
    replica_reads: {mode: prefer_replica, max_lag: 2s}
    mirror: {to: orders, share: 10%, commands: writes}
