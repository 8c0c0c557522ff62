# One proxy alone, without etcd.
admin: 127.0.0.1:9150
routing_file: routing.yaml
listeners:
  - {protocol: redis, address: 127.0.0.1:6380, pool: main}
  - {protocol: memcached, address: 127.0.0.1:11212, pool: pages}
