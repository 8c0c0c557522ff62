# TLS on every link, and users. Goes with routing-secure.yaml; see docs/security.md.
admin_login: {username: ops, password_file: secrets/admin}
etcd:
  endpoints: [127.0.0.1:2379]
  username: cacheproxy
  password_file: secrets/etcd
  tls: {ca_file: tls/ca.pem, cert_file: tls/proxy.pem, key_file: tls/proxy.key}
  allow_files: [secrets/redis, tls] # all that the routing document may name
listeners:
  - protocol: redis
    address: 127.0.0.1:6380
    pool: main
    tls: {cert_file: tls/proxy.pem, key_file: tls/proxy.key}
    users:
      - {password_file: secrets/default} # for AUTH with only a password
      - {name: reports, password_env: REPORTS_PASSWORD, read_only: true}
      - {name: shop, password_file: secrets/shop, key_prefixes: ["shop:"]}
  - protocol: memcached
    address: 127.0.0.1:11212
    pool: pages
    tls: {cert_file: tls/proxy.pem, key_file: tls/proxy.key, client_ca_file: tls/ca.pem}
