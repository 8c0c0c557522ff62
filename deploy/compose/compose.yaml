# A whole deployment to try on one machine:
#   docker compose -f deploy/compose/compose.yaml up --build
# Nothing in it asks for a password, so ports are published on loopback only.
name: cacheproxy

x-redis: &redis
  image: redis:7
  command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, allkeys-lru]

x-memcached: &memcached
  image: memcached:1.6
  command: [memcached, --memory-limit=128]

services:
  proxy:
    image: cacheproxy:dev
    build: ../..
    read_only: true
    tmpfs: [/tmp] # a memcached reshard lists keys there
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 20s # longer than drain_timeout
    volumes:
      - ./cacheproxy.yaml:/etc/cacheproxy/cacheproxy.yaml:ro
    ports:
      - 127.0.0.1:6380:6380
      - 127.0.0.1:11212:11212
      - 127.0.0.1:9150:9150
    depends_on:
      seed: {condition: service_completed_successfully}
      redis-1: {condition: service_started}
      redis-2: {condition: service_started}
      redis-3: {condition: service_started}
      memcached-1: {condition: service_started}
      memcached-2: {condition: service_started}

  etcd:
    build: {dockerfile: etcd.Dockerfile}
    command:
      - etcd
      - --data-dir=/var/lib/etcd/default
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes:
      - etcd:/var/lib/etcd
    ports:
      - 127.0.0.1:2379:2379
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      retries: 30

  # Writes the first routing document, and leaves later edits alone.
  seed:
    build: {dockerfile: etcd.Dockerfile}
    environment:
      ETCDCTL_ENDPOINTS: etcd:2379
    command:
      - sh
      - -ec
      - |
        found=$$(etcdctl get --keys-only /cacheproxy/routing)
        [ -n "$$found" ] || etcdctl put /cacheproxy/routing < /routing.yaml
    volumes:
      - ./routing.yaml:/routing.yaml:ro
    depends_on:
      etcd: {condition: service_healthy}

  redis-1: *redis
  redis-2: *redis
  redis-3: *redis
  redis-4: *redis # outside the pool, for you to add
  memcached-1: *memcached
  memcached-2: *memcached

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/cacheproxy.json
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/cacheproxy.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  etcd:
