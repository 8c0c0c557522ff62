apiVersion: v2
name: cacheproxy
description: A shared tier of routing proxies for Redis and memcached
type: application
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.30.0-0"
