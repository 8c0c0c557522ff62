# Every setting that twemproxy has.
sessions:
  listen: 127.0.0.1:22121
  redis: true
  redis_auth: "open: sesame"
  hash: murmur
  hash_tag: "{}"
  distribution: modula
  timeout: 400
  auto_eject_hosts: true
  server_retry_timeout: 2000
  server_failure_limit: 3
  servers:
    - 127.0.0.1:7001:2 one
    - /run/redis.sock:1

carts:
  listen: :22122
  redis: true
  redis_db: 3
  timeout: 1500
  servers:
    - ::1:7002:1
    - localhost:07003:1

pages:
  listen: /run/pages.sock 0660
  backlog: 1024
  client_connections: 100
  tcpkeepalive: true
  reuseport: true
  preconnect: true
  server_connections: 2
  servers:
    - 127.0.0.1:11211:1
