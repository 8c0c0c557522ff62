# etcd's own images have no shell, which the seed service needs. Debian's
# package is also the etcd that the tests run against.
FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/*
USER etcd
