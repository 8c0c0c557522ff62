# One proxy of a fleet. The routing document is in etcd, at /cacheproxy/routing.
admin: 127.0.0.1:9150
etcd:
  endpoints: [127.0.0.1:2379]
  prefix: /cacheproxy
listeners:
  - {protocol: redis, address: 127.0.0.1:6380, pool: main}
  - {protocol: memcached, address: 127.0.0.1:11212, pool: pages}
