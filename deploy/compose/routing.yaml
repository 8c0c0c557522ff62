pools:
  main:
    protocol: redis
    servers:
      - {name: redis-1, address: redis-1:6379}
      - {name: redis-2, address: redis-2:6379}
      - {name: redis-3, address: redis-3:6379}
  pages:
    protocol: memcached
    servers:
      - {name: memcached-1, address: memcached-1:11211}
      - {name: memcached-2, address: memcached-2:11211}
