# Servers with mutual TLS and a login. Each proxy reads these files on its own host,
# if its process file allows them.
pools:
  main:
    protocol: redis
    database: 2
    auth: {username: cacheproxy, password_file: secrets/redis}
    tls: &tls {ca_file: tls/ca.pem, cert_file: tls/proxy.pem, key_file: tls/proxy.key, server_name: cache.internal}
    servers:
      - {name: a, address: 127.0.0.1:7001}
      - {name: b, address: 127.0.0.1:7002}
  pages:
    protocol: memcached
    tls: *tls
    servers:
      - {name: a, address: 127.0.0.1:11211}
