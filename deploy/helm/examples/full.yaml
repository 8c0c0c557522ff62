# Every part of the chart. It needs the Secrets redis, cacheproxy-admin and database.
etcd:
  endpoints: [etcd-0.etcd:2379, etcd-1.etcd:2379, etcd-2.etcd:2379]

listeners:
  - {name: redis, protocol: redis, port: 6380, servicePort: 6379, pool: main}
  - {name: cluster, protocol: redis, port: 6381, pool: main, cluster_mode: true, advertise: "cache.example.com:6381"}
  - {name: memcached, protocol: memcached, port: 11212, servicePort: 11211, pool: pages}

config:
  admin_login: {password_file: secrets/admin}

secrets:
  - {secret: redis, key: password, path: redis}
  - {secret: cacheproxy-admin, key: password, path: admin}

routing:
  pools:
    main:
      protocol: redis
      auth: {password_file: secrets/redis}
      reshard_rate: 1000000
      discovery: {srv: _redis._tcp.redis.cache.svc.cluster.local.}
    pages:
      protocol: memcached
      replication: {factor: 2}
      discovery: {name: memcached.cache.svc.cluster.local., port: 11211}

serviceMonitor: {enabled: true}
alerts: {enabled: true}
dashboard: {enabled: true}

invalidator:
  enabled: true
  secrets:
    - {secret: database, key: url, path: database-url}
  config:
    source:
      postgres: {url_file: secrets/database-url}
    tables:
      public.products: {keys: ["product:${id}"]}
