# What the fleet shares. Validate with: cacheproxy check configs/routing.yaml
pools:
  main:
    protocol: redis
    servers:
      - {name: a, address: 127.0.0.1:7001, weight: 2}
      - {name: b, address: 127.0.0.1:7002}
    prefixes: {"session:": sessions}
  sessions:
    protocol: redis
    placement: slots
    timeout: 250ms
    servers:
      - {name: sessions-1, address: 127.0.0.1:7003}
  pages:
    protocol: memcached
    servers:
      - {name: pages-1, address: 127.0.0.1:11211}
