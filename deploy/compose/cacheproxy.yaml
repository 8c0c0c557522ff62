admin: 0.0.0.0:9150
hide_keys: false # compose.yaml publishes the admin port on loopback only
threads: 2
etcd:
  endpoints: [etcd:2379]
listeners:
  - {protocol: redis, address: 0.0.0.0:6380, pool: main}
  - {protocol: memcached, address: 0.0.0.0:11212, pool: pages}
