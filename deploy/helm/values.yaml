image:
  repository: cacheproxy
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # such as [{name: registry}]

replicas: 3

# The process file's etcd section. The chart does not run etcd. Each fleet needs
# its own prefix, which is /cacheproxy/NAMESPACE/RELEASE unless you set one.
etcd:
  endpoints: [etcd:2379]

# name, port and servicePort are the chart's. Other keys go to the process file,
# such as users, tls, cluster_mode and advertise.
listeners:
  - {name: redis, protocol: redis, port: 6380, servicePort: 6379, pool: main}

# The rest of the process file.
config:
  threads: 2 # with no CPU limit, the default is every CPU of the node
  limits:
    process_buffer: 256MiB

# The routing document, as a mapping or as text (--set-file routing=routing.yaml).
# A Job applies it whenever it changes. Leave it out to run apply yourself.
routing:

# Keys of existing Secrets, such as [{secret: redis, key: password, path: redis}].
# Both files then name that one as secrets/redis.
secrets: []
env:
  - {name: GOMEMLIMIT, value: 800MiB}

# No CPU limit: a throttled event loop stalls all of its clients.
resources:
  requests: {cpu: "2", memory: 1Gi}
  limits: {memory: 1Gi}
# For the 10 s before SIGTERM, drain_timeout and leaving etcd.
terminationGracePeriodSeconds: 30
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

service:
  type: ClusterIP
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. labels are those that it selects by.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap, for Grafana's sidecar to load.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

invalidator:
  enabled: false
  replicas: 2 # one follows the log, and the others stand by
  # Its file, but for admin. The target's address is the Service's first port
  # for the target's protocol, unless you set one.
  config:
    target: {protocol: redis}
  secrets: []
  env: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 512Mi}
